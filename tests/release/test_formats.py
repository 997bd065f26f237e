"""JSON that the release wrote still opens, and today's JSON for the same programs has all of its fields."""

import pytest
from release import outputs
from release.outputs import pinned

from emu.report.findings import Finding
from emu.report.text import render

WORDING = {"message", "fix", "what", "details"}
OF_ONE_RUN = {"pid", "launcher_pid", "id", "seconds", "waited"}


def losses(old, new, free=(), path="", compare_values=True):
    """A line for each part of ``old`` that ``new`` lacks or has changed. The ``free`` fields only keep their types."""
    if old is None or (old == [] and path.endswith(".stack")):  # it stood for "unknown", and a later release may know
        return []
    if type(old) is not type(new):
        return [f"{path} was {old!r}, and is {new!r}"]
    if isinstance(old, dict):
        found = [f"{path}.{key} is gone" for key in old if key not in new]
        for key in old.keys() & new.keys():
            found += losses(old[key], new[key], free, f"{path}.{key}", compare_values and key not in free)
        return found
    if isinstance(old, list) and old and isinstance(old[0], dict):
        found = []
        for index, item in enumerate(old):
            candidates = [losses(item, each, free, f"{path}[{index}]", compare_values) for each in new]
            found += min(candidates, key=len, default=[f"{path} is empty"])
        return found
    if compare_values and old != new:
        return [f"{path} was {old!r}, and is {new!r}"]
    return []


def causes_in(finding):
    return [site for site in finding["sites"] if site["role"] == "cause"]


@pytest.mark.parametrize("kind", outputs.REPORTS)
def test_a_released_report_opens_whole(kind):
    (stored,) = pinned(f"report-{kind}")["findings"]
    finding = Finding.from_json(stored)
    assert losses(stored, finding.to_json()) == []
    text = render([finding])
    assert stored["message"] in text
    for site in causes_in(stored):
        assert f"faulty.py:{site['line']}" in text


@pytest.mark.parametrize("kind", outputs.REPORTS)
def test_report(kind, tmp_path):
    stored = pinned(f"report-{kind}")
    for finding in stored["findings"]:
        finding["sites"] = causes_in(finding)  # which other waits have begun by then depends on timing
    assert losses(stored, outputs.report(kind, tmp_path), WORDING | {"pid"}) == []


def test_status():
    assert losses(pinned("status"), outputs.status(), WORDING | OF_ONE_RUN) == []


def test_topology():
    assert losses(pinned("topology"), outputs.topology()) == []


def tasks_of(trace):
    return [event for event in trace["traceEvents"] if event["ph"] == "X"]


def arrows_of(trace):
    """Each arrow as the rank and line of the task in which it starts, and of the task in which it ends."""
    ends = {}
    for event in trace["traceEvents"]:
        if event["ph"] in ("s", "f"):
            (task,) = [
                task
                for task in tasks_of(trace)
                if task["tid"] == event["tid"] and task["ts"] <= event["ts"] <= task["ts"] + task["dur"]
            ]
            ends[event["id"], event["ph"]] = (task["pid"], task["args"]["line"])
    return {(ends[arrow, "s"], ends[arrow, "f"]) for arrow, _ in ends}


def test_trace(tmp_path):
    stored = pinned("trace")
    today = outputs.trace(tmp_path)
    for event in stored["traceEvents"] + today["traceEvents"]:
        if event["name"] == "thread_name":  # a label for people, whose wording may change
            event["args"]["name"] = bool(event["args"]["name"])
    assert losses(stored, today, {"ts", "dur", "tid", "id", "task"}) == []
    assert len(arrows_of(stored)) == 2
    assert arrows_of(stored) <= arrows_of(today)
    (sleep,) = [task for task in tasks_of(today) if task["cat"] == "usleep"]
    assert 10_000 <= sleep["dur"] < 10_000_000  # 0.01 s, in microseconds and not nanoseconds
