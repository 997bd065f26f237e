"""A site leads with the user's own line, and has its callers."""

import json
from pathlib import Path

import pytest
from support import EMURUN, run

import emu

LIBRARY = "def wait(stream, notify):\n    really_wait(stream, notify)\ndef really_wait(stream, notify):\n    stream.wait(notify)\n"
HEADER = """#include <acl/acl.h>
#include <hccl_emu.h>
static inline int wait_on(aclrtNotify notify, aclrtStream stream) {
    return aclrtWaitAndResetNotify(notify, stream, 0) + 1;
}
"""
MAIN = """#include "辅助.h"
int main() {
    aclrtStream stream; aclrtNotify notify;
    aclInit(0); aclrtSetDevice(0);
    emuNameNext("主流"); aclrtCreateStream(&stream);
    emuNameNext("ready"); aclrtCreateNotify(&notify, 0);
    wait_on(notify, stream); // 等待
    return aclrtSynchronizeStream(stream) != 0;
}
"""


@pytest.mark.parametrize(("folder", "options"), [("site-packages", []), ("wrappers", ["--fold", "wrappers/"])])
def test_library_frames_are_folded(program, tmp_path, folder, options):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "library.py").write_text(LIBRARY)
    path = program(f"""
        sys.path.append({str(tmp_path / folder)!r}); import library
        def step():
            library.wait(emu.device().default_stream, emu.device().notify())
        step()
    """)
    done = run(EMURUN, *options, "--report", tmp_path / "r.json", path)
    site = json.loads((tmp_path / "r.json").read_text())["findings"][0]["sites"][0]
    assert (site["file"], site["line"]) == (str(path), 4)
    assert [frame["function"] for frame in site["stack"]] == ["<module>", "step", "wait", "really_wait"]
    assert "from prog.py:5" in done.stderr and "through library code: wait and 1 more frame" in done.stderr


def test_one_line_that_is_reached_by_two_paths_is_two_sites(emu_device):
    def launch():
        emu_device.default_stream.launch(lambda: 1 / 0)

    def first():
        launch()

    def second():
        launch()

    for function in (first, second, first):
        function()
        with pytest.raises(emu.EmuError) as caught:
            emu_device.synchronize()
        assert [frame[2] for frame in caught.value.failed_task.stack[-2:]] == [function.__name__, "launch"]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_a_headers_function_has_its_own_file_and_objects_have_their_names(compiled, emu_exec, tmp_path, level):
    (tmp_path / "辅助.h").write_text(HEADER)
    (tmp_path / "主.cpp").write_text(MAIN)
    site = emu_exec(1, compiled(tmp_path / "主.cpp", "-g", level), expect="deadlock").findings[0]["sites"][0]
    assert [(Path(frame["file"]).name, frame["line"]) for frame in site["stack"] if frame["line"]] == [
        ("主.cpp", 7),
        ("辅助.h", 4),
    ]
    assert site["what"] == "waits on notify 'ready'" and "the stream is named '主流'" in site["details"]


def test_a_crash_in_a_file_with_a_chinese_name_has_its_source(program):
    done = run(EMURUN, program("emu.device(); os.abort()  # 崩溃", "训练.py"))
    assert "训练.py:2   emu.device(); os.abort()  # 崩溃" in done.stderr


def test_a_future_is_parked_and_a_handler_may_have_a_stack_of_its_own(compiled, emu_exec):
    source = Path(__file__).parent / "programs/future_and_handler.cpp"
    assert emu_exec(1, compiled(source), expect="deadlock").stdout == ["handled 0\n"]
