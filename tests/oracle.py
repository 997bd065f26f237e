"""What each collective must give, in plain NumPy, and random cases to hold the emulator to it."""

import functools
from dataclasses import dataclass

import ml_dtypes  # noqa: F401
import numpy as np
from hypothesis import strategies as st

import emu

OPERATIONS = (
    "all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "scatter", "all_to_all",
    "all_gather_v", "reduce_scatter_v", "all_to_all_v", "all_to_all_vc",
)  # fmt: skip
UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
UNTOUCHED = 77


@dataclass
class Case:
    operation: str
    size: int
    dtype: str
    op: str
    root: int
    count: int
    in_place: bool
    seed: int

    def __post_init__(self):
        rng, size, count = np.random.default_rng(self.seed), self.size, self.count
        self.matrix = rng.integers(0, count + 1, (size, size)) * rng.integers(0, 4, (size, size)).clip(0, 1)
        self.counts = self.matrix[0]
        order = rng.permutation(size)  # blocks out of order, with gaps
        self.displs = (np.cumsum(self.counts[order] + 1) - self.counts[order])[np.argsort(order)]

    def lengths(self, rank):
        """Of the rank's send and recv buffers."""
        count, whole, spread = self.count, self.count * self.size, self.counts.sum() + self.size + 1
        return {
            "all_gather": (count, whole),
            "reduce_scatter": (whole, count),
            "scatter": (whole, count),
            "all_to_all": (whole, whole),
            "all_gather_v": (self.counts[rank], spread),
            "reduce_scatter_v": (spread, self.counts[rank]),
            "all_to_all_v": (self.matrix[rank].sum(), self.matrix[:, rank].sum()),
            "all_to_all_vc": (self.matrix[rank].sum(), self.matrix[:, rank].sum()),
        }.get(self.operation, (count, count))

    def input(self, rank):
        """Floats are such that every order of reduction is exact; integers wrap."""
        rng, length = np.random.default_rng([self.seed, rank]), self.lengths(rank)[0]
        if "int" in self.dtype:
            return rng.integers(-(2**62), 2**62, length).astype(self.dtype)
        return rng.choice(
            [-1, 1, 1, 2, 0.5]
            if self.op == "prod" and self.size < 10
            else [-1, 1]
            if self.op == "prod"
            else range(-8, 8),
            length,
        ).astype(self.dtype)

    def expected(self, rank):
        inputs, operation = [self.input(each) for each in range(self.size)], self.operation
        out = np.full(self.lengths(rank)[1], UNTOUCHED).astype(self.dtype)
        mine = slice(rank * self.count, (rank + 1) * self.count)
        if "reduce" in operation:
            total = functools.reduce(UFUNCS[self.op], inputs)
            if operation == "reduce_scatter_v":
                return total[self.displs[rank] :][: self.counts[rank]]
            return (
                total[mine]
                if operation == "reduce_scatter"
                else out
                if operation == "reduce" and rank != self.root
                else total
            )
        if operation == "all_gather_v":
            for start, values in zip(self.displs, inputs, strict=True):
                out[start : start + len(values)] = values
            return out
        if operation in ("all_to_all_v", "all_to_all_vc"):
            return np.concatenate(
                [np.split(values, np.cumsum(row))[rank] for values, row in zip(inputs, self.matrix, strict=True)]
            )
        if operation in ("broadcast", "scatter"):
            return inputs[self.root][mine if operation == "scatter" else slice(None)]
        return np.concatenate([values[mine] if operation == "all_to_all" else values for values in inputs])


@st.composite
def cases(draw, size, operations=OPERATIONS, counts=()):
    operation = draw(st.sampled_from(operations))
    dtypes = ["int8", "int16", "int32", "float16", "bfloat16", "float32"] + ["int64"] * (
        operation != "reduce_scatter_v"
    )
    dtype = draw(st.sampled_from(dtypes + ["uint8", "uint64", "float64"] * ("reduce" not in operation)))
    no_prod = dtype in ("int16", "bfloat16") or operation == "reduce_scatter_v"
    op = draw(st.sampled_from([name for name in UFUNCS if not (name == "prod" and no_prod)]))
    count = draw(st.sampled_from([7 * size + 3, 0, 1, max(1, size - 1), 4 * size, *counts]))
    in_place = operation in OPERATIONS[:6] and draw(st.booleans())
    return Case(operation, size, dtype, op, draw(st.integers(0, size - 1)), count, in_place, draw(st.integers(0, 999)))


def perform(comm, case):
    """One rank's part: call the operation, and compare with the oracle."""
    dev, rank, operation = emu.device(), comm.rank, case.operation
    values, expected = case.input(rank), case.expected(rank)
    padded = dev.array(np.full(len(expected) + 1, UNTOUCHED).astype(case.dtype))
    send, recv = dev.array(values), padded[:-1]
    if operation == "broadcast" or (case.in_place and (operation != "reduce" or rank == case.root)):
        at = rank * case.count * (len(values) != len(expected)) * (case.seed % 2)  # at the rank's block, or at 0
        if len(values) <= len(expected):
            send = recv[at : at + len(values)]
            send.write(values)
        else:
            recv = send[at : at + len(expected)]
    arguments = {
        "all_reduce": (send, recv, case.op),
        "reduce": (send, recv, case.op, case.root),
        "broadcast": (send, case.root),
        "reduce_scatter": (send, recv, case.op),
        "scatter": (send if rank == case.root else None, recv, case.root),
        "all_gather_v": (send, recv, case.counts, case.displs),
        "reduce_scatter_v": (send, recv, case.counts, case.displs, case.op),
        "all_to_all_v": (send, recv, case.matrix[rank], case.matrix[:, rank]),
        "all_to_all_vc": (send, recv, case.matrix),
    }.get(operation, (send, recv))
    getattr(comm, operation)(*arguments)
    dev.synchronize()
    assert recv.numpy().tobytes() == expected.tobytes(), case
    assert padded.numpy()[-1] == UNTOUCHED and (
        case.in_place or operation == "broadcast" or send.numpy().tobytes() == values.tobytes()
    )
