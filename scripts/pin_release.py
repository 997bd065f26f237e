"""Rewrite tests/release/pinned from a release. Run it with the Python of an environment that has that release.

    RELEASE/.venv/bin/python scripts/pin_release.py RELEASE/docs

The tests in tests/release hold later commits to this data, so rewrite it only for a release that passes them.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from release import c_interface, outputs, python_names
from support import EMU


def as_lines(value, depth):
    """JSON with a line for each item down to ``depth``, so that a difference shows what changed."""
    if depth == 0 or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, list):
        return "[\n" + ",\n".join(as_lines(item, depth - 1) for item in value) + "\n]"
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {as_lines(item, depth - 1)}" for key, item in value.items()) + "\n}"


def write(name, value, depth):
    (outputs.PINNED / f"{name}.json").write_text(as_lines(value, depth) + "\n")


def pin_sdk(sdk):
    c_interface.output_of(EMU, "sdk", sdk)
    shutil.rmtree(outputs.PINNED / "include", ignore_errors=True)
    shutil.copytree(sdk / "include", outputs.PINNED / "include")
    internal = {".hccl-emu", "lib64/libhccl_emu.so"}
    described = {
        "files": [name for name in c_interface.files(sdk) if name not in internal],
        "variables": c_interface.variables(sdk / "set_env.sh"),
        "symbols": {library: c_interface.symbols(sdk / "lib64" / library) for library in c_interface.LIBRARIES},
    }
    write("sdk", described, depth=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("docs", type=Path, help="the release's manual")
    docs = parser.parse_args().docs
    write("python", python_names.describe(), depth=1)
    write("pyacl", python_names.pyacl_forms((docs / "calls.md").read_text()), depth=1)
    write("flags", {command: outputs.flags(command) for command in outputs.COMMANDS}, depth=2)
    write("status", outputs.status(), depth=5)
    write("topology", outputs.topology(), depth=1)
    with tempfile.TemporaryDirectory() as scratch:
        pin_sdk(Path(scratch, "sdk"))
        write("trace", outputs.trace(Path(scratch)), depth=2)
        for kind in outputs.REPORTS:
            write(f"report-{kind}", outputs.report(kind, Path(scratch)), depth=4)


if __name__ == "__main__":
    main()
