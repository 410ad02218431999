"""Train one network in several processes, each on its share of every batch.

    pip install mpi4py mpich
    mpiexec -n 2 python examples/train_parallel.py

The forward pass, the backward pass, the averaging of gradients and the update are one graph.
At the end, rank 0 checks the result against one process that trains on the whole batches.
"""

import sys
from collections.abc import Iterator

import numpy as np

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import distributed, nn, optim

STEPS = 60
BATCH_SIZE = 120  # of all ranks together
FEATURES, CLASSES = 16, 4


def batches() -> Iterator[tuple[sf.Tensor, sf.Tensor]]:
    """Points, labelled by the nearest of a few centres. Every rank draws the same ones."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLASSES, FEATURES))
    for _ in range(STEPS):
        points = rng.normal(size=(BATCH_SIZE, FEATURES))
        labels = np.square(points[:, None] - centres).sum(axis=2).argmin(axis=1)
        yield sf.to_tensor(points, sf.float32), sf.to_tensor(labels)


def build(seed: int) -> tuple[nn.Layer, optim.Optimizer]:
    sf.seed(seed)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, CLASSES))
    return model, optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_together(rank: int, ranks: int) -> nn.Layer:
    model, opt = build(seed=rank)
    distributed.broadcast_parameters(model)

    @sf.to_static(full_graph=True)
    def step(x: sf.Tensor, y: sf.Tensor) -> sf.Tensor:
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        distributed.average_gradients(model)
        opt.step()
        return distributed.average(loss)

    for number, (x, y) in enumerate(batches(), 1):
        loss = step(x[rank::ranks], y[rank::ranks])
        if rank == 0 and (number == 1 or number % 20 == 0):
            print(f"step {number:2}  loss {loss.item():.4f}", flush=True)
    return model


def train_alone() -> nn.Layer:
    model, opt = build(seed=0)
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()
    return model


def main() -> None:
    rank, ranks = distributed.rank(), distributed.world_size()
    if BATCH_SIZE % ranks:
        sys.exit(f"{ranks} ranks cannot share a batch of {BATCH_SIZE} equally")
    model = train_together(rank, ranks)
    if rank == 0:
        pairs = zip(model.parameters(), train_alone().parameters())
        gap = max(abs(a - b).max().item() for a, b in pairs)
        print(f"world size {ranks}: the weights are within {gap:.1e} of one process's")
        if not gap < 1e-4:
            sys.exit("that is more than rounding")


if __name__ == "__main__":
    main()
