"""The fork server of ``emu.run``."""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading

import cloudpickle

from emu.runtime import api
from emu.testing import functions
from emu.testing.server import Ended, Report, Server, live_as_rank


def main() -> None:
    Server().serve(
        lambda request, results: lambda: live_as_rank(functools.partial(_call, request.work), request, results)
    )


def _call(work: bytes, report: Report) -> None:
    try:
        functions.importing = True
        function, args = pickle.loads(work)
        functions.importing = False
        try:
            result = function(*args)
        except SystemExit as request:
            if request.code:
                raise
            result = None
        threading._shutdown()  # type: ignore[attr-defined]  # as at the end of a program
        api.current().drain()
        report(cloudpickle.dumps(result))
    except Ended:
        raise
    except BaseException as error:
        with contextlib.suppress(Exception):
            report(cloudpickle.dumps(error))
        api.fail(error)
