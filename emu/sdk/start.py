"""What the C library runs first. It must load before NumPy does."""

import os
import sys


def start(bridge: int, embeds: int) -> None:
    """``bridge`` is the address of the library's struct. ``embeds`` says that the library started this Python."""
    # NumPy's BLAS would start a thread for each core, in every rank.
    limits_threads = embeds and "numpy" not in sys.modules and "OPENBLAS_NUM_THREADS" not in os.environ
    if limits_threads:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        from emu.sdk.bridge import connect
    finally:
        if limits_threads:
            del os.environ["OPENBLAS_NUM_THREADS"]
    connect(bridge, embeds_python=bool(embeds))
