"""Our own destructors, which any thread may run."""

import threading

from emu.ipc import lifetime


def test_running_the_cleanups_waits_for_one_that_another_thread_has_begun(monkeypatch):
    monkeypatch.setattr(lifetime, "is_deferring", True)
    begun, may_end, order = threading.Event(), threading.Event(), []

    def cleanup():
        begun.set()
        may_end.wait()
        order.append("the cleanup ended")

    def run_and_record():
        lifetime.run_cleanups()
        order.append("the second thread returned")

    lifetime.token_for(cleanup)  # the token dies at once
    first, second = threading.Thread(target=lifetime.run_cleanups), threading.Thread(target=run_and_record)
    first.start()
    begun.wait()
    second.start()
    second.join(0.1)  # its chance to return too early
    may_end.set()
    first.join()
    second.join()
    assert order == ["the cleanup ended", "the second thread returned"]
