"""Where a job's devices are: their chip, servers and super pods, and the links between them."""

from __future__ import annotations

import collections
import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from emu.errors import EmuError

MAX_RANKS = 1024
DEVICES_PER_SERVER = 64
DEFAULT_SOC = "910B"
DEV_TYPES = {"910": 0, "310P3": 1, "910B": 2, "910_93": 4, "950": 6}
_SOC_PREFIXES = {"910B": "910B", "910_93": "910_93", "310P": "310P3", "950": "950"}
_SOC_ALIASES = {"A1": "910", "A2": "910B", "A3": "910_93", "A5": "950", "910": "910", "910A": "910"}


def parse_soc(text: str) -> str:
    name = text.strip().upper().removeprefix("ASCEND")
    found = _SOC_ALIASES.get(name) or next(
        (soc for prefix, soc in _SOC_PREFIXES.items() if name.startswith(prefix)), None
    )
    if found is None:
        raise ValueError(f"expected {', '.join(DEV_TYPES)} or a name such as Ascend910B3, not {text!r}")
    return found


class Placement(NamedTuple):
    """One rank's device. Servers and pods are numbered from 0."""

    server: int
    device: int
    pod: int = 0


@dataclass(frozen=True)
class Topology:
    soc: str
    placements: Sequence[Placement]
    has_pods: bool = False
    label: str = field(default="", compare=False)  # tells apart two rank tables of the same shape

    @classmethod
    def even(cls, size: int, servers: int | None = None, pods: int | None = None, soc: str | None = None) -> Topology:
        """Consecutive ranks, spread as evenly as they go."""
        servers = servers or max(pods or 1, -(-size // DEVICES_PER_SERVER))
        if not size / DEVICES_PER_SERVER <= servers <= size:
            raise EmuError(f"{size} ranks cannot be on {servers} servers: each has 1 to {DEVICES_PER_SERVER} devices")
        if (pods or 1) > servers:
            raise EmuError(f"{servers} servers cannot fill {pods} pods")
        pod_of = [pod for pod, count in enumerate(_shares(servers, pods or 1)) for _ in range(count)]
        placements = [
            Placement(server, device, pod_of[server])
            for server, count in enumerate(_shares(size, servers))
            for device in range(count)
        ]
        return cls(soc or DEFAULT_SOC, placements, pods is not None)

    @functools.cached_property
    def devices_per_server(self) -> int:
        return 1 + max(placement.device for placement in self.placements)

    def dumps(self) -> bytes:
        return json.dumps([self.soc, self.placements, self.has_pods]).encode()

    @classmethod
    def loads(cls, data: bytes) -> Topology:
        if not data:
            raise EmuError("the job has ended")
        soc, placements, has_pods = json.loads(data)
        return cls(soc, [Placement(*placement) for placement in placements], has_pods)

    def link(self, a: int, b: int) -> str:
        """The kind of link between two ranks. Within a server it is inferred from the chip and the device ids."""
        first, second = self.placements[a], self.placements[b]
        if first.server != second.server:
            return "ROCE"
        if self.soc == "910_93":
            return "SIO" if first.device // 2 == second.device // 2 else "HCCS_SW"
        mesh = {"910": 4, "910B": 8, "310P3": 1, "950": DEVICES_PER_SERVER}[self.soc]
        return "HCCS" if first.device // mesh == second.device // mesh else "PXI"

    def attributes(self, rank: int) -> dict[str, Any]:
        """The fields of ``HcclTopoAttr`` that follow from the topology, as ``rank`` sees them."""
        placements, me, soc = self.placements, self.placements[rank], self.soc
        local = [each for each, placement in enumerate(placements) if placement.server == me.server]
        pairs = [
            (placements[a].device, placements[b].device, self.link(a, b)) for a, b in itertools.permutations(local, 2)
        ]
        links = collections.Counter(kind for _, _, kind in pairs)
        peers: dict[str, dict[int, list[int]]] = {}
        for device, peer, kind in pairs:
            peers.setdefault(kind, {}).setdefault(device, []).append(peer)
        two_modules = soc == "910B" and len({placement.device >= 8 for placement in placements}) == 2
        modules = collections.Counter(
            (placement.server, two_modules and placement.device >= 8) for placement in placements
        )
        servers = collections.Counter(placement.server for placement in placements)
        pod_ranks = collections.Counter(placement.pod for placement in placements)
        pod_servers = collections.Counter(
            pod for pod, _ in {(placement.pod, placement.server) for placement in placements}
        )
        mesh = servers[placements[0].server]
        if soc == "910" or two_modules:
            low = collections.Counter(
                placement.server for placement in placements if placement.device < (4 if soc == "910" else 8)
            )
            mesh = min(low[server] or count for server, count in servers.items()) if links["HCCS"] or two_modules else 1
        return {
            "serverNum": len(servers),
            "superPodNum": len(pod_ranks) * self.has_pods,
            "moduleNum": len(modules),
            "deviceNumPerServer": len(local),
            "deviceNumPerAggregation": len(local) // 2 if soc == "910B" and links["PXI"] else len(local),
            "multiModuleDiffDeviceNumMode": len(set(modules.values())) > 1,
            "multiSuperPodDiffServerNumMode": len(set(pod_servers.values())) > 1,
            "multiSuperPodDiffDeviceNumMode": len(set(pod_ranks.values())) > 1,
            "isDiffDeviceType": False,
            "gcdDeviceNumPerAggregation": 0,
            "meshAggregationRankSize": mesh,
            "isDiffDeviceModule": two_modules,
            "isSingleMeshAggregation": len(servers) == 1 and not links["PXI"],
            "isAllRankSamePlane": len(
                {placement.device % 8 if soc == "910B" else placement.device for placement in placements}
            )
            == 1,
            "userRank": rank,
            "realUserRank": rank,
            "userRankSize": len(placements),
            "rankInfoList": [placement._asdict() for placement in placements],
            "devicePhyId": me.device,
            "deviceLogicId": me.device,
            "deviceType": DEV_TYPES[soc],
            "useSuperPodMode": self.has_pods and soc == "910_93",
            "isStandardCard": soc == "310P3" or set(links) <= {"PXI"},
            "nicList": sorted(placements[each].device for each in local),
            "localNicPort": 16666,
            "pairLinkCounter": dict(links),
            "pairLinkInfo": peers,
            "isARSDoubleRing": self.has_double_ring(),
        }

    def has_double_ring(self) -> bool:
        """Whether every server's devices are whole two-die packages of an A3."""
        dies = collections.Counter((placement.server, placement.device // 2) for placement in self.placements)
        return self.soc == "910_93" and set(dies.values()) == {2}


def _shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]
