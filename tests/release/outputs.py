"""What the installed commands print and write, in the form in which it is pinned."""

import json
import re
from pathlib import Path

from support import EMU, EMURUN, run, started, until

PINNED = Path(__file__).parent / "pinned"
PROGRAMS = Path(__file__).parent / "programs"
COMMANDS = ("emurun", "emu", "emu bench", "emu clean", "emu sdk", "emu status", "emu topo")
REPORTS = ("deadlock", "rank-failed", "collective-mismatch", "race")


def pinned(name):
    return json.loads((PINNED / f"{name}.json").read_text())


def flags(command):
    """Each flag in a command's help: how many values it takes, and its choices if the help lists any."""
    program, *subcommand = command.split()
    done = run({"emu": EMU, "emurun": EMURUN}[program], *subcommand, "--help", env={"COLUMNS": "200", "NO_COLOR": "1"})
    assert done.returncode == 0, done.stderr
    found = {}
    for heading in re.findall(r"^  (-\S+(?: \S+)*)", done.stdout, re.MULTILINE):
        spellings = [spelling.split() for spelling in heading.split(", ")]
        values = spellings[-1][1:]  # from Python 3.13, only the last spelling shows them
        choices = [choice for value in values if value.startswith("{") for choice in value.strip("{}").split(",")]
        for spelling in spellings:
            found[spelling[0]] = {"values": len(values), "choices": choices}
    return found


def load_with_neutral_paths(text):
    return json.loads(text.replace(str(PROGRAMS), "/home/me"))


def report(kind, scratch):
    path = scratch / "report.json"
    options = ["--check"] if kind == "race" else []
    done = run(EMURUN, "-n", 2, *options, "--report", path, PROGRAMS / "faulty.py", kind)
    assert path.exists(), done.stderr
    return load_with_neutral_paths(path.read_text())


def trace(scratch):
    path = scratch / "trace.json"
    done = run(EMURUN, "-n", 2, "--trace", path, PROGRAMS / "traced.py")
    assert done.returncode == 3, done.stderr  # the status for a finding
    return load_with_neutral_paths(path.read_text())


def status():
    """The status of a job whose stream waits on a notify, while its host thread waits for that stream."""
    with started(EMURUN, PROGRAMS / "waiting.py") as launcher:
        job = launcher.stdout.readline().strip()

        def status_once_blocked():
            done = run(EMU, "status", job, "--json")
            assert done.returncode == 0, done.stderr
            seen = load_with_neutral_paths(done.stdout)
            (rank,) = seen["jobs"][0]["ranks"]
            if all(any(each["waited"] is not None for each in rank[part]) for part in ("host", "streams")):
                return seen
            return None

        seen = until(status_once_blocked, "the job to block")
        launcher.communicate("\n")
    return seen


def topology():
    return json.loads(run(EMU, "topo", "-n", 2, "--json").stdout)
