"""Rank tables, versions 1.0, 1.2 and 2.0. Their addresses are labels: they are checked, and never contacted."""

from __future__ import annotations

import ipaddress
import json
import re
from collections.abc import Iterator
from typing import Any

from emu.errors import EmuError, HcclCode
from emu.topology.model import DEFAULT_SOC, DEVICES_PER_SERVER, MAX_RANKS, Placement, Topology

VERSIONS = {"1.0": DEFAULT_SOC, "1.2": "910_93", "2.0": "950"}  # and the chip that each implies
MAX_BYTES = 16 << 20
_PROBLEMS_SHOWN = 100

Json = dict[str, Any]


def load_table(path: str, soc: str | None = None) -> Topology:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        table = json.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        reason = (
            error.strerror
            if isinstance(error, OSError)
            else "it is nested too deeply"
            if isinstance(error, RecursionError)
            else error
        )
        raise EmuError(f"cannot read the rank table {path} as JSON (EI0004): {reason}", HcclCode.PARA) from None
    reader = _Reader()
    topology = reader.read(table, soc)
    if problems := reader.problems:
        lines = problems[:_PROBLEMS_SHOWN] + [f"and {len(problems) - _PROBLEMS_SHOWN} more"] * (
            len(problems) > _PROBLEMS_SHOWN
        )
        heading = f"the rank table {path} has {len(problems)} problem{'s' * (len(problems) > 1)}:"
        raise EmuError("\n  ".join([heading, *lines]), HcclCode.PARA)
    return topology


class _Reader:
    """Goes on after a problem, to find them all."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._first_seen: dict[object, str] = {}
        self._places: dict[int, tuple[str, int]] = {}  # server and device, by rank
        self._paths: dict[str, str] = {}  # of each server
        self._labels: list[tuple[int, str, str]] = []
        self._count = 0
        self._ip_version = 0

    def read(self, table: object, soc: str | None) -> Topology:
        if not isinstance(table, dict):
            self._bad("$", table, "an object")
            return Topology(DEFAULT_SOC, [])
        version = str(table.get("version")).strip()
        version += ".0" * version.isdigit()
        if version not in VERSIONS:
            self._bad("$.version", table.get("version"), " or ".join(VERSIONS))
            version = "2.0" if "rank_list" in table else "1.0"
        if str(table.get("status", "completed" if version == "2.0" else "")).strip().lower() != "completed":
            self._bad("$.status", table.get("status"), '"completed"')
        pods: dict[str, str] = {}
        if version == "2.0":
            self._read_ranks(table)
        else:
            pods = self._read_pods(table)
            self._read_servers(table, pods, needs_count=version == "1.0")
        self._check_ranks("$.rank_list" if version == "2.0" else "$.server_list", pods)
        places = [self._places[rank] for rank in sorted(self._places)]
        servers = {name: index for index, name in enumerate(dict.fromkeys(server for server, _ in places))}
        pod_numbers = {name: index for index, name in enumerate(dict.fromkeys(map(pods.get, servers)))}
        placements = [Placement(servers[server], device, pod_numbers[pods.get(server)]) for server, device in places]
        return Topology(soc or VERSIONS[version], placements, bool(pods), repr(sorted(self._labels)))

    def _read_servers(self, table: Json, pods: dict[str, str], *, needs_count: bool) -> None:
        servers = list(self._objects(table, "$", "server_list"))
        self._check_count(table, "server_count", len(servers), required=needs_count)
        networked = len(set(pods.values()) if pods else servers) > 1
        for path, server in servers:
            name = self._name(server, path, "server_id")
            self._unique(("server", name), f"{path}.server_id", name)
            self._paths.setdefault(name, path)
            self._address(server, path, "host_ip", is_device=False)
            if pods and name not in pods:
                self._bad(f"{path}.server_id", name, "a server that super_pod_list has")
            for at, device in self._objects(server, path, "device"):
                self._place(device, at, name)
                if networked and device.get("device_ip") in (None, ""):
                    self._bad(
                        f"{at}.device_ip", device.get("device_ip"), "an IP address, as the table has several servers"
                    )
                self._address(device, at, "device_ip", is_device=True)
                self._address(device, at, "backup_device_ip", is_device=False)
                if (sdid := self._number(device, at, "super_device_id", 0, 2**32 - 1, required=False)) is not None:
                    self._unique(("sdid", pods.get(name), sdid), f"{at}.super_device_id", sdid)
        for name in pods.keys() - self._paths.keys():
            self._bad(self._first_seen["in a pod", name], name, "a server that server_list has")

    def _read_pods(self, table: Json) -> dict[str, str]:
        """The pod of each server."""
        pods = {}
        for path, pod in self._objects(table, "$", "super_pod_list") if table.get("super_pod_list") else ():
            name = self._name(pod, path, "super_pod_id")
            self._unique(("pod", name), f"{path}.super_pod_id", name)
            for at, server in self._objects(pod, path, "server_list"):
                server_name = self._name(server, at, "server_id")
                self._unique(("in a pod", server_name), f"{at}.server_id", server_name)
                pods[server_name] = name
        return pods

    def _read_ranks(self, table: Json) -> None:
        ranks = list(self._objects(table, "$", "rank_list"))
        self._check_count(table, "rank_count", len(ranks), required=True)
        repeats = len({str(rank.get("device_id")) for _, rank in ranks}) < len(
            {str(rank.get("local_id")) for _, rank in ranks}
        )
        for path, rank in ranks:
            local = self._number(rank, path, "local_id", 0, 64)
            instances = {}
            for at, level in self._objects(rank, path, "level_list"):
                layer = self._number(level, at, "net_layer", 0, 7)
                self._unique(("layer", path, layer), f"{at}.net_layer", layer)
                instances[layer] = self._name(level, at, "net_instance_id", longest=1024)
                if level.get("net_type") not in ("TOPO_FILE_DESC", "CLOS"):
                    self._bad(f"{at}.net_type", level.get("net_type"), '"TOPO_FILE_DESC" or "CLOS"')
                for where, address in self._objects(level, at, "rank_addr_list") if level.get("rank_addr_list") else ():
                    if address.get("addr_type") not in ("EID", "IPV4", "IPV6"):
                        self._bad(f"{where}.addr_type", address.get("addr_type"), '"EID", "IPV4" or "IPV6"')
                    elif address["addr_type"] != "EID":
                        self._address(address, where, "addr", is_device=False)
            if instances and 0 not in instances:
                self._bad(f"{path}.level_list", sorted(map(str, instances)), "a level with net_layer 0")
            # A layer-0 instance can be a rack of several servers, in which device ids repeat and local ids do not.
            instance = instances.get(0, "")
            self._unique(("local", instance, local), f"{path}.local_id", local)
            self._paths.setdefault(instance, path)
            self._place(rank, path, instance, as_device=local if repeats else None)

    def _place(self, entry: Json, path: str, server: str, as_device: int | None = None) -> None:
        self._count += 1
        rank = self._number(entry, path, "rank_id", 0, MAX_RANKS - 1)
        device = self._number(entry, path, "device_id", 0, DEVICES_PER_SERVER - 1)
        device = device if as_device is None or as_device == DEVICES_PER_SERVER else as_device
        for key in ("device_port", "host_port", "backup_device_port"):
            self._number(entry, path, key, 1, 65535, required=False)
        self._unique(("device", self._paths.get(server), device), f"{path}.device_id", device)
        if rank is not None and self._unique(("rank", rank), f"{path}.rank_id", rank):
            self._places[rank] = (server, device or 0)
            self._labels.append((rank, server, str(entry.get("device_ip"))))

    def _check_ranks(self, path: str, pods: dict[str, str]) -> None:
        if missing := sorted(set(range(min(self._count, MAX_RANKS))) - self._places.keys()):
            listed = ", ".join(map(str, missing[:10])) + ", ..." * (len(missing) > 10)
            self.problems.append(f"{path}: rank_id {listed} missing (EI0014); expected each of 0 to {self._count - 1}")
        servers = [self._places[rank][0] for rank in sorted(self._places)]
        for what, owners in (("server", servers), ("super pod", [pods.get(server, "") for server in servers])):
            runs = [owner for index, owner in enumerate(owners) if index == 0 or owner != owners[index - 1]]
            for owner in dict.fromkeys(owner for owner in runs if runs.count(owner) > 1):
                where = self._paths[owner] if what == "server" else "$.super_pod_list"
                self.problems.append(
                    f"{where}: {what} {owner!r} has ranks with a gap (EI0014); expected consecutive ones"
                )

    def _check_count(self, table: Json, key: str, actual: int, *, required: bool) -> None:
        count = self._number(table, "$", key, 1, 2**32, required=required)
        if actual and count not in (None, actual):
            self._bad(f"$.{key}", table[key], f"{actual}, the length of the list")

    def _objects(self, parent: Json, path: str, key: str) -> Iterator[tuple[str, Json]]:
        items = parent.get(key)
        if not (isinstance(items, list) and 0 < len(items) <= MAX_RANKS):
            self._bad(f"{path}.{key}", items, f"a list of 1 to {MAX_RANKS} objects")
            return
        for index, item in enumerate(items):
            if isinstance(item, dict):
                yield f"{path}.{key}[{index}]", item
            else:
                self._bad(f"{path}.{key}[{index}]", item, "an object")

    def _number(self, parent: Json, path: str, key: str, low: int, high: int, *, required: bool = True) -> int | None:
        value = parent.get(key)
        if not required and value in (None, "", "reserve"):
            return None
        match = re.fullmatch(r"([0-9]{1,12})(\.0*)?", str(value).strip())
        if match and low <= int(match[1]) <= high:
            return int(match[1])
        self._bad(f"{path}.{key}", value, f"a whole number from {low} to {high}")
        return None

    def _name(self, parent: Json, path: str, key: str, longest: int = 64) -> str:
        value = parent.get(key)
        if isinstance(value, str | int) and 0 < len(name := str(value).strip()) <= longest:
            return name
        self._bad(f"{path}.{key}", value, f"a name of 1 to {longest} characters")
        return path

    def _address(self, parent: Json, path: str, key: str, *, is_device: bool) -> None:
        value = parent.get(key)
        if value in (None, "", "reserve"):
            return
        try:
            address = ipaddress.ip_address(str(value).strip())
        except ValueError:
            self._bad(f"{path}.{key}", value, "an IPv4 or IPv6 address")
            return
        if is_device:
            self._unique(address, f"{path}.{key}", value)
            self._ip_version = self._ip_version or address.version
            if address.version != self._ip_version:
                self._bad(f"{path}.{key}", value, f"an IPv{self._ip_version} address, like the first device's")

    def _unique(self, key: object, path: str, value: object) -> bool:
        first = self._first_seen.setdefault(key, path)
        if first != path and value is not None:
            self._bad(path, value, f"a value other than that of {first}")
        return first == path

    def _bad(self, path: str, value: object, expected: str) -> None:
        shown = value and ("a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else "")
        state = "missing (EI0017)" if value is None else f"{shown or json.dumps(value)[:70]} (EI0014)"
        self.problems.append(f"{path} is {state}; expected {expected}")


def table_for(topology: Topology, version: str) -> Json:
    """A table that loads as ``topology``, with made-up addresses."""
    placements = list(enumerate(topology.placements))
    if topology.has_pods and version != "1.2":
        raise EmuError(f"a rank table of version {version} cannot hold super pods; use 1.2")
    if version == "2.0":
        ranks = []
        for rank, placement in placements:
            address = {"addr_type": "IPV4", "addr": _made_up_address(rank), "ports": ["0/0"]}
            level = {"net_layer": 0, "net_instance_id": f"server{placement.server}", "net_type": "TOPO_FILE_DESC"}
            ids = {"rank_id": rank, "local_id": placement.device, "device_id": placement.device}
            ranks.append({**ids, "level_list": [{**level, "rank_addr_list": [address]}]})
        return {"version": version, "status": "completed", "rank_count": len(ranks), "rank_list": ranks}
    servers: dict[str, list[Json]] = {}
    pods: dict[int, dict[str, None]] = {}
    for rank, placement in placements:
        device = {"device_id": str(placement.device), "device_ip": _made_up_address(rank), "rank_id": str(rank)}
        servers.setdefault(f"server{placement.server}", []).append(
            {**device, **({"super_device_id": str(rank)} if topology.has_pods else {})}
        )
        pods.setdefault(placement.pod, {})[f"server{placement.server}"] = None
    table: Json = {"status": "completed", "version": version, "server_count": str(len(servers))}
    table["server_list"] = [{"server_id": name, "device": devices} for name, devices in servers.items()]
    if topology.has_pods:
        table["super_pod_list"] = [
            {"super_pod_id": str(pod), "server_list": [{"server_id": name} for name in names]}
            for pod, names in pods.items()
        ]
    return table


def _made_up_address(rank: int) -> str:
    return f"198.18.{rank // 250}.{rank % 250 + 1}"  # a range that is reserved for tests
