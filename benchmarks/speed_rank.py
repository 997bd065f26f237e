"""A rank of ``speed.py``: times each case of its command line, and rank 0 prints the slowest rank's seconds a call."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np

Prepared = tuple[Callable[[], object], Callable[[], np.ndarray]]  # a call, and what gives its result


class Emu:
    def __init__(self) -> None:
        import emu

        self._comm, self._dev = emu.world(), emu.device()
        self._stream = self._dev.stream()
        self.rank, self.size, self.gather = self._comm.rank, self._comm.size, emu.exchange

    def prepare(self, operation: str, sent: np.ndarray, count: int) -> Prepared:
        stream, send, recv = self._stream, self._dev.array(sent), self._dev.zeros(count, sent.dtype)
        buffers, enqueue = (send,) if operation == "broadcast" else (send, recv), getattr(self._comm, operation)

        def call() -> None:
            enqueue(*buffers, stream=stream)
            stream.synchronize()

        return call, buffers[-1].numpy


class Mpi:
    def __init__(self) -> None:
        from mpi4py import MPI

        self._comm = MPI.COMM_WORLD
        self.rank, self.size, self.gather = self._comm.rank, self._comm.size, self._comm.allgather

    def prepare(self, operation: str, sent: np.ndarray, count: int) -> Prepared:
        names = {"broadcast": "Bcast", "reduce_scatter": "Reduce_scatter_block"}
        buffers = (sent,) if operation == "broadcast" else (sent, np.zeros(count, sent.dtype))
        method = getattr(self._comm, names.get(operation, operation.replace("_", "").capitalize()))
        return functools.partial(method, *buffers), buffers[-1].copy


class Gloo:
    """Its all-reduce is in place, so the input is copied first."""

    def __init__(self) -> None:
        import torch.distributed

        self._torch, self._dist = torch, torch.distributed
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._dist.init_process_group("gloo", os.environ["GLOO_STORE"], rank=self.rank, world_size=self.size)

    def gather(self, value: object) -> list[object]:
        values = [None] * self.size
        self._dist.all_gather_object(values, value)
        return values

    def prepare(self, operation: str, sent: np.ndarray, count: int) -> Prepared:
        dist, send = self._dist, self._torch.from_numpy(sent)
        recv = send if operation == "broadcast" else send.new_zeros(count)
        return {
            "all_reduce": lambda: dist.all_reduce(recv.copy_(send)),
            "broadcast": lambda: dist.broadcast(send, 0),
            "all_gather": lambda: dist.all_gather(list(recv.chunk(self.size)), send),
            "reduce_scatter": lambda: dist.reduce_scatter_tensor(recv, send),
            "all_to_all": lambda: dist.all_to_all_single(recv, send),
        }[operation], recv.numpy


def measure(library: Emu | Mpi | Gloo, operation: str, nbytes: int, dtype: str, calls: int) -> float:
    """``nbytes`` are those of the larger buffer. Each rank sends 1 + its rank % 2."""
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401
    size, count = library.size, nbytes // np.dtype(dtype).itemsize
    sent = np.full(count // size if operation == "all_gather" else count, 1 + library.rank % 2, dtype)
    call, result = library.prepare(operation, sent, count // size if operation == "reduce_scatter" else count)
    for repeats in (max(3, calls // 10), calls):
        library.gather(None)
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        seconds = (time.perf_counter() - started) / repeats
    slowest, everyones = max(library.gather(seconds)), 1 + np.arange(size) % 2
    expected = everyones.sum() if "reduce" in operation else 1 if operation == "broadcast" else everyones[:, None]
    assert (result().reshape(size, -1) == expected).all()
    return slowest


chosen = {"emu": Emu, "mpi": Mpi, "gloo": Gloo}[sys.argv[1]]()
times = [measure(chosen, *case) for case in json.loads(sys.argv[2])]
if chosen.rank == 0:
    print(json.dumps(times))
