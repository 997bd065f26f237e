"""The hosts of a pasted mpirun line. They must all be this machine."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from pathlib import Path

from emu.job.settings import parse_count


def slots_in_list(text: str) -> int:
    """``text`` is as after -H: ``localhost:4``, or a host once for each slot."""
    return _slots(text.split(","))


def slots_in_file(path: str) -> int:
    """Open MPI writes a host as ``localhost slots=4``, and MPICH as ``localhost:4``."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    return _slots(line.partition("#")[0] for line in lines)


def _slots(entries: Iterable[str]) -> int:
    total = 0
    for entry in filter(None, map(str.strip, entries)):
        host, _, count = entry.split()[0].partition(":")
        if not _is_this_machine(host.rpartition("@")[2]):
            raise ValueError(
                f"{host!r} is not this machine, and all ranks run here. Leave the hosts out, and emulate several "
                "servers with --servers N"
            )
        slots = re.search(r"\sslots\s*=\s*(\S+)", entry)
        total += parse_count(slots[1] if slots else count or "1")
    if not total:
        raise ValueError("it names no host")
    return total


def _is_this_machine(host: str) -> bool:
    """No name is looked up, since that could take seconds."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().partition(".")[0] in ("localhost", socket.gethostname().lower().partition(".")[0])
    import psutil  # only now, since few lines give an address

    return address.is_loopback or any(each.address == host for nic in psutil.net_if_addrs().values() for each in nic)
