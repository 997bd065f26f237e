"""What the C library runs first. It must load before NumPy does."""

import os
import sys


def start(bridge: int, embeds: int) -> None:
    """``bridge`` is the address of the library's struct, and ``embeds`` says that it has started this Python."""
    # NumPy's BLAS would start a thread for each core, in every rank.
    limited = "numpy" not in sys.modules and "OPENBLAS_NUM_THREADS" not in os.environ
    if embeds and limited:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        from emu.sdk.bridge import connect
    finally:
        if embeds and limited:
            del os.environ["OPENBLAS_NUM_THREADS"]
    connect(bridge, embeds_python=bool(embeds))
