"""Data-parallel training of a small network in NumPy, checked against the same training in one process.

emurun --rank-table examples/two_servers.json examples/data_parallel.py
mpirun -n 8 -x EMU_SERVERS=2 python examples/data_parallel.py
"""

import sys

import numpy as np

import emu

SAMPLES, INPUTS, HIDDEN, STEPS, RATE = 512, 16, 32, 100, 0.1

rng = np.random.default_rng(0)
features = rng.normal(size=(SAMPLES, INPUTS)).astype("f4")
targets = np.sin(features[:, 0]) + features[:, 1] * features[:, 2] / 2
initial = rng.normal(scale=0.2, size=(INPUTS + 1) * HIDDEN).astype("f4")


def forward(weights, x):
    hidden = np.tanh(x @ weights[HIDDEN:].reshape(INPUTS, HIDDEN))
    return hidden, hidden @ weights[:HIDDEN]


def gradient(weights, x, y):
    """These samples' part of the gradient of the mean squared error."""
    hidden, predicted = forward(weights, x)
    error = 2 * (predicted - y) / SAMPLES
    return np.concatenate([hidden.T @ error, (x.T @ (np.outer(error, weights[:HIDDEN]) * (1 - hidden**2))).ravel()])


comm, dev = emu.world(), emu.device()
s = dev.stream()
x, y = features[comm.rank :: comm.size], targets[comm.rank :: comm.size]
weights = dev.array(initial) if comm.rank == 0 else dev.empty(initial.size)
grads = dev.empty(initial.size)

comm.broadcast(weights, root=0, stream=s)
for _ in range(STEPS):
    s.launch(lambda w, g: np.copyto(g, gradient(w, x, y)), reads=[weights], writes=[grads])
    comm.all_reduce(grads, grads, op="sum", stream=s)
    s.launch(lambda g, w: np.subtract(w, RATE * g, out=w), reads=[grads], writes=[weights])
s.synchronize()

alone = initial.copy()
for _ in range(STEPS):
    alone -= RATE * gradient(alone, features, targets)
if not np.allclose(weights.numpy(), alone, atol=1e-5):
    sys.exit("the weights differ from those of a single process")
if comm.rank == 0:
    before, after = (np.mean((forward(each, features)[1] - targets) ** 2) for each in (initial, weights.numpy()))
    servers = comm.topology["serverNum"]
    print(f"ok: {comm.size} ranks on {servers} servers match one process; loss {before:.2f} to {after:.2f}")
