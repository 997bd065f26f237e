"""Prints, writes and cleans up in many ways, in the current folder, and leaves the end of each to the interpreter."""

import atexit
import concurrent.futures
import csv
import ctypes
import gzip
import io
import logging
import logging.handlers
import os
import signal
import sqlite3
import sys
import tempfile
import weakref
import zipfile

import emu

kept = {}


class Summary:
    def __init__(self):
        self.file = open("summary.txt", "w")  # noqa: SIM115

    def __del__(self):
        self.file.write("from __del__")


def print_under_signals():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    for _ in range(5):
        print("x" * 1_000_000)
    signal.setitimer(signal.ITIMER_REAL, 0)
    print("to stderr", file=sys.stderr)


def open_files():
    kept["csv"] = csv.writer(open("metrics.csv", "w"))  # noqa: SIM115
    kept["csv"].writerow([1, 0.5])
    if sys.version_info < (3, 13):  # Python 3.14 itself loses the end of an unclosed one
        kept["gzip"] = io.TextIOWrapper(gzip.GzipFile("log.gz", "wb", mtime=0))
        kept["gzip"].write("step 1")
    kept["zip"] = zipfile.ZipFile("all.zip", "w")
    kept["zip"].writestr(zipfile.ZipInfo("a"), "text")
    kept["summary"] = Summary()
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(b"stdio.txt", b"w")))


def open_database():
    kept["database"] = sqlite3.connect("loss.db")
    kept["database"].executescript("pragma journal_mode=wal; create table loss(value); insert into loss values (0.5)")


def register_cleanups():
    kept["folder"] = tempfile.TemporaryDirectory(dir=".")
    kept["temporary"] = tempfile.NamedTemporaryFile(dir=".")  # noqa: SIM115
    kept["pool"] = concurrent.futures.ProcessPoolExecutor(1)
    kept["pool"].submit(os.getpid).result()
    weakref.finalize(open_files, os.mkdir, "by finalize")
    atexit.register(lambda: os.mkdir(f"by atexit {emu.device().array([7]).numpy()}"))
    kept["log"] = logging.Logger("log")
    kept["log"].addHandler(logging.handlers.MemoryHandler(100, target=logging.FileHandler("log.txt")))
    kept["log"].warning("held in memory")


def replace_stdout():
    sys.stdout = open("stdout.txt", "w")  # noqa: SIM115
    print("to a file")


def main(part):
    emu.device()
    globals()[part]()


if __name__ == "__main__":
    import leaves_things_open  # as a library's, its variables outlive those of __main__

    leaves_things_open.main(sys.argv[1])
