"""What an injected fault does to the task that it hits."""

import os
import signal

from emu.errors import AclCode, EmuError
from emu.job.faults import FailedTask
from emu.stream.task import Task


def strike(task: Task) -> bool:
    """On the worker, just before the task would run. Returns whether it is still to run."""
    executor = task.executor
    for fault in reversed(task.faults):
        executor.rank_context.faults.fire(fault)
        if fault.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault.kind == "delay":
            executor.pause(fault.values["seconds"])
        elif fault.kind == "drop":
            return False
        else:
            if fault.on_failure:
                fault.on_failure(FailedTask(task.id, executor.id, executor.device))
            raise EmuError(f"the fault {fault.spec!r} was injected", AclCode.RT_TS_ERROR)
    return True
