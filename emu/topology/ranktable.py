"""Rank tables, versions 1.0, 1.2 and 2.0. Their addresses are labels: they are checked, and never contacted."""

from __future__ import annotations

import collections
import ipaddress
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from emu.errors import EmuError, HcclCode
from emu.topology.model import DEFAULT_SOC, DEVICES_PER_SERVER, MAX_RANKS, Placement, Topology

VERSIONS = {"1.0": DEFAULT_SOC, "1.2": "910_93", "2.0": "950"}  # and the chip that each implies
MAX_BYTES = 16 << 20
_PROBLEMS_SHOWN = 100

Json = dict[str, Any]


class _Entry(NamedTuple):
    """What a table says about one rank."""

    server: str
    device: int
    address: str


def load_table(path: str, soc: str | None = None) -> Topology:
    """``soc`` overrides the chip that the table's version implies. The error for a bad table lists all its problems."""
    reader = _Reader()
    topology = reader.read(_load_json(path), soc)
    if problems := reader.problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        lines = [f"the rank table {path} has {count}:", *problems[:_PROBLEMS_SHOWN]]
        if len(problems) > _PROBLEMS_SHOWN:
            lines.append(f"and {len(problems) - _PROBLEMS_SHOWN} more")
        raise EmuError("\n  ".join(lines), HcclCode.PARA)
    return topology


def _load_json(path: str) -> object:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            return json.loads(data)
        reason = f"it is larger than {MAX_BYTES >> 20} MiB"
    except OSError as error:
        reason = str(error.strerror)
    except RecursionError:
        reason = "it is nested too deeply"
    except ValueError as error:
        reason = str(error)
    raise EmuError(f"cannot read the rank table {path} as JSON (EI0004): {reason}", HcclCode.PARA)


class _Reader:
    """Checks one table, and goes on after a problem, to find them all.

    A ``path`` says where a value is in the JSON, as in ``$.server_list[0]``. ``pods`` gives each server's super pod.
    """

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._first_seen: dict[object, str] = {}  # the path of each value that must be unique
        self._entries: dict[int, _Entry] = {}  # by rank
        self._server_paths: dict[str, str] = {}
        self._entry_count = 0  # with those whose rank_id is bad
        self._ip_version = 0  # of the first device's address

    def read(self, table: object, soc: str | None) -> Topology:
        if not isinstance(table, dict):
            self._bad("$", table, "an object")
            return Topology(DEFAULT_SOC, [])
        version = str(table.get("version")).strip()
        if version.isdigit():
            version += ".0"
        if version not in VERSIONS:
            self._bad("$.version", table.get("version"), " or ".join(VERSIONS))
            version = "2.0" if "rank_list" in table else "1.0"
        status = table.get("status", "completed" if version == "2.0" else "")  # version 2.0 may leave it out
        if str(status).strip().lower() != "completed":
            self._bad("$.status", table.get("status"), '"completed"')
        pods: dict[str, str] = {}
        if version == "2.0":
            self._read_ranks(table)
        else:
            pods = self._read_pods(table)
            self._read_servers(table, pods, needs_count=version == "1.0")
        self._check_ranks("$.rank_list" if version == "2.0" else "$.server_list", pods)
        return self._topology(soc or VERSIONS[version], pods)

    def _topology(self, soc: str, pods: dict[str, str]) -> Topology:
        """Servers and pods are numbered in the order of their lowest ranks."""
        entries = sorted(self._entries.items())
        server_numbers: dict[str, int] = {}
        pod_numbers: dict[str | None, int] = {}
        placements = []
        for _, entry in entries:
            server = server_numbers.setdefault(entry.server, len(server_numbers))
            pod = pod_numbers.setdefault(pods.get(entry.server), len(pod_numbers))
            placements.append(Placement(server, entry.device, pod))
        label = repr([(rank, entry.server, entry.address) for rank, entry in entries])
        return Topology(soc, placements, has_pods=bool(pods), label=label)

    def _read_servers(self, table: Json, pods: dict[str, str], *, needs_count: bool) -> None:
        servers = list(self._objects(table, "$", "server_list"))
        self._check_count(table, "server_count", len(servers), required=needs_count)
        networked = len(set(pods.values()) if pods else servers) > 1
        for path, server in servers:
            name = self._name(server, path, "server_id")
            self._unique(("server", name), f"{path}.server_id", name)
            self._server_paths.setdefault(name, path)
            self._address(server, path, "host_ip", is_device=False)
            if pods and name not in pods:
                self._bad(f"{path}.server_id", name, "a server that super_pod_list has")
            for at, device in self._objects(server, path, "device"):
                self._add_entry(device, at, name)
                if networked and device.get("device_ip") in (None, ""):
                    self._bad(
                        f"{at}.device_ip", device.get("device_ip"), "an IP address, as the table has several servers"
                    )
                self._address(device, at, "device_ip", is_device=True)
                self._address(device, at, "backup_device_ip", is_device=False)
                if (sdid := self._number(device, at, "super_device_id", 0, 2**32 - 1, required=False)) is not None:
                    self._unique(("sdid", pods.get(name), sdid), f"{at}.super_device_id", sdid)
        for name in pods:
            if name not in self._server_paths:
                self._bad(self._first_seen["in a pod", name], name, "a server that server_list has")

    def _read_pods(self, table: Json) -> dict[str, str]:
        """The pod of each server."""
        pods = {}
        for path, pod in self._objects(table, "$", "super_pod_list", required=False):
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
        # A layer-0 instance can be a rack of several servers, in which device ids repeat and local ids do not.
        device_ids = {str(rank.get("device_id")) for _, rank in ranks}
        local_ids = {str(rank.get("local_id")) for _, rank in ranks}
        is_rack = len(device_ids) < len(local_ids)
        for path, rank in ranks:
            local_id = self._number(rank, path, "local_id", 0, 64)
            instance = self._read_levels(rank, path)
            self._unique(("local", instance, local_id), f"{path}.local_id", local_id)
            self._server_paths.setdefault(instance, path)
            self._add_entry(rank, path, instance, as_device=local_id if is_rack else None)

    def _read_levels(self, rank: Json, path: str) -> str:
        """Returns the rank's instance of network layer 0, which stands for its server."""
        instances = {}
        for at, level in self._objects(rank, path, "level_list"):
            layer = self._number(level, at, "net_layer", 0, 7)
            self._unique(("layer", path, layer), f"{at}.net_layer", layer)
            instances[layer] = self._name(level, at, "net_instance_id", longest=1024)
            if level.get("net_type") not in ("TOPO_FILE_DESC", "CLOS"):
                self._bad(f"{at}.net_type", level.get("net_type"), '"TOPO_FILE_DESC" or "CLOS"')
            for where, address in self._objects(level, at, "rank_addr_list", required=False):
                if address.get("addr_type") not in ("EID", "IPV4", "IPV6"):
                    self._bad(f"{where}.addr_type", address.get("addr_type"), '"EID", "IPV4" or "IPV6"')
                elif address["addr_type"] != "EID":
                    self._address(address, where, "addr", is_device=False)
        if instances and 0 not in instances:
            self._bad(f"{path}.level_list", sorted(map(str, instances)), "a level with net_layer 0")
        return instances.get(0, "")

    def _add_entry(self, entry: Json, path: str, server: str, as_device: int | None = None) -> None:
        """``as_device`` replaces the entry's device id, if it is a possible one."""
        self._entry_count += 1
        rank = self._number(entry, path, "rank_id", 0, MAX_RANKS - 1)
        device = self._number(entry, path, "device_id", 0, DEVICES_PER_SERVER - 1)
        if as_device is not None and as_device < DEVICES_PER_SERVER:
            device = as_device
        for key in ("device_port", "host_port", "backup_device_port"):
            self._number(entry, path, key, 1, 65535, required=False)
        self._unique(("device", self._server_paths.get(server), device), f"{path}.device_id", device)
        if rank is not None and self._unique(("rank", rank), f"{path}.rank_id", rank):
            self._entries[rank] = _Entry(server, device or 0, str(entry.get("device_ip")))

    def _check_ranks(self, path: str, pods: dict[str, str]) -> None:
        """The ranks must count from 0, and those of each server and each pod must be consecutive."""
        count = self._entry_count
        if missing := sorted(set(range(min(count, MAX_RANKS))) - self._entries.keys()):
            listed = ", ".join(map(str, missing[:10]))
            if len(missing) > 10:
                listed += ", ..."
            self.problems.append(f"{path}: rank_id {listed} missing (EI0014); expected each of 0 to {count - 1}")
        servers = [self._entries[rank].server for rank in sorted(self._entries)]
        gap = "has ranks with a gap (EI0014); expected consecutive ones"
        for server in _scattered(servers):
            self.problems.append(f"{self._server_paths[server]}: server {server!r} {gap}")
        for pod in _scattered([pods.get(server, "") for server in servers]):
            self.problems.append(f"$.super_pod_list: super pod {pod!r} {gap}")

    def _check_count(self, table: Json, key: str, actual: int, *, required: bool) -> None:
        count = self._number(table, "$", key, 1, 2**32, required=required)
        if actual and count not in (None, actual):
            self._bad(f"$.{key}", table[key], f"{actual}, the length of the list")

    def _objects(self, parent: Json, path: str, key: str, *, required: bool = True) -> Iterator[tuple[str, Json]]:
        """The objects in a list, each with its path."""
        items = parent.get(key)
        if not required and not items:
            return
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
        """A bad name is replaced by its path, which is unique and so causes no further problem."""
        value = parent.get(key)
        if isinstance(value, str | int) and 0 < len(name := str(value).strip()) <= longest:
            return name
        self._bad(f"{path}.{key}", value, f"a name of 1 to {longest} characters")
        return path

    def _address(self, parent: Json, path: str, key: str, *, is_device: bool) -> None:
        """An optional address. Those of devices must be unique, and of one IP version."""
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
        """Whether ``path`` is the first to have ``key``. If not, its ``value`` is a problem."""
        first = self._first_seen.setdefault(key, path)
        if first != path and value is not None:
            self._bad(path, value, f"a value other than that of {first}")
        return first == path

    def _bad(self, path: str, value: object, expected: str) -> None:
        state = "missing (EI0017)" if value is None else f"{_show(value)} (EI0014)"
        self.problems.append(f"{path} is {state}; expected {expected}")


def _show(value: object) -> str:
    if value and isinstance(value, list):
        return "a list"
    if value and isinstance(value, dict):
        return "an object"
    return json.dumps(value)[:70]


def _scattered(names: list[str]) -> list[str]:
    """The names that occur in more than one run."""
    runs = collections.Counter(name for name, _ in itertools.groupby(names))
    return [name for name, count in runs.items() if count > 1]


def table_for(topology: Topology, version: str) -> Json:
    """A table that loads as ``topology``, with made-up addresses."""
    if topology.has_pods and version != "1.2":
        raise EmuError(f"a rank table of version {version} cannot hold super pods; use 1.2")
    return _table_of_ranks(topology) if version == "2.0" else _table_of_servers(topology, version)


def _table_of_ranks(topology: Topology) -> Json:
    ranks = []
    for rank, placement in enumerate(topology.placements):
        level = {
            "net_layer": 0,
            "net_instance_id": f"server{placement.server}",
            "net_type": "TOPO_FILE_DESC",
            "rank_addr_list": [{"addr_type": "IPV4", "addr": _made_up_address(rank), "ports": ["0/0"]}],
        }
        ranks.append(
            {"rank_id": rank, "local_id": placement.device, "device_id": placement.device, "level_list": [level]}
        )
    return {"version": "2.0", "status": "completed", "rank_count": len(ranks), "rank_list": ranks}


def _table_of_servers(topology: Topology, version: str) -> Json:
    servers: dict[str, list[Json]] = {}
    pods: dict[int, list[str]] = {}
    for rank, placement in enumerate(topology.placements):
        server = f"server{placement.server}"
        if server not in servers:
            servers[server] = []
            pods.setdefault(placement.pod, []).append(server)
        device = {"device_id": str(placement.device), "device_ip": _made_up_address(rank), "rank_id": str(rank)}
        if topology.has_pods:
            device["super_device_id"] = str(rank)
        servers[server].append(device)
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
