"""The finding for calls of one collective that do not agree."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from emu.report.findings import Finding, Site, name_ranks

MISMATCH_CODE = "EI0005"
_HARDWARE = "Hardware compares only the first call by default; after that it hangs, or gives wrong data."


class Party(NamedTuple):
    site: Site  # its ``what`` is the whole call
    parameters: dict[str, str]  # those that must be the same for all, most telling first


def explain_mismatch(comm: str, number: int, parties: Sequence[Party], agreed: str = "") -> Finding | None:
    """Blames all but the largest group that agrees; in a tie, everybody."""
    keys = dict.fromkeys(key for party in parties for key in party.parameters)
    parameter = next((key for key in keys if len({party.parameters.get(key) for party in parties}) > 1), None)
    if parameter is None:
        return None
    sides: dict[str, list[Site]] = {}
    for party in parties:
        sides.setdefault(party.parameters.get(parameter, "none"), []).append(party.site)
    ranked = sorted(sides.items(), key=lambda side: len(side[1]))
    by_device = len({party.site.rank for party in parties}) < len(parties)  # a process drives several
    values = ", but ".join(f"{value} on {_name(sites, by_device=by_device)}" for value, sites in ranked[-3:])
    votes = collections.Counter(tuple(party.parameters.items()) for party in parties).most_common(2)
    majority = dict(votes[0][0]) if votes[0][1] > votes[1][1] else None
    culprits = [party.site for party in parties if party.parameters != majority]
    message = f"call {number} on communicator {comm!r} differs between ranks: {parameter} is {values}"
    return mismatch_finding(
        message, culprits, [party.site for party in parties if party.parameters == majority], agreed
    )


def _name(sites: Sequence[Site], *, by_device: bool) -> str:
    devices = name_ranks(site.device or 0 for site in sites).replace("rank", "device")
    return f"{devices} of " * by_device + name_ranks(site.rank for site in sites)


def mismatch_finding(message: str, culprits: list[Site], others: list[Site], agreed: str = "") -> Finding:
    ranks = {site.rank for site in culprits}
    fix = f"{f'The last call that all agreed on was {agreed}. ' if agreed else ''}{_HARDWARE}"
    victims = sorted({site.rank for site in others} - ranks)
    return Finding(
        "collective-mismatch", "error", MISMATCH_CODE, message, sorted(ranks), victims, culprits + others, fix
    )
