"""What ``scripts/test_coverage`` adds to coverage.py. Each Python imports this as it starts, once it is measured."""

import functools
import importlib.machinery
import os
import sys

import coverage

measurer = coverage.Coverage.current()


@functools.cache
def save_before_first_fork():
    """Saving empties the data. Otherwise each forked rank would write out its parent's imports again."""
    measurer.save()


class SaveAtNativeExit:
    """An import hook. A C program never ends the Python that it embeds, so no exit function saves its data."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "emu.runtime.api":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(api):
            execute(api)
            leave = api.at_native_exit

            def leave_and_save():
                leave()
                measurer.save()

            api.at_native_exit = leave_and_save

        spec.loader.exec_module = execute_and_wrap
        return spec


os.register_at_fork(before=save_before_first_fork)
if not sys.orig_argv:  # only an embedded Python has no command line
    sys.meta_path.insert(0, SaveAtNativeExit)
