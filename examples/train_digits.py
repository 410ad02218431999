"""Train a small network to read handwritten digits, first eagerly and then compiled.

The forward pass, the backward pass and the Adam update become one native graph.
The data comes with scikit-learn: pip install scikit-learn
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_digits

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn, optim

EPOCHS = 20
BATCH_SIZE = 32
TEST_SIZE = 360

Step = Callable[[sf.Tensor, sf.Tensor], sf.Tensor]


def load() -> tuple[sf.Tensor, sf.Tensor]:
    """1,797 shuffled images of 8 by 8 pixels, and their labels."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return sf.to_tensor(images[order] / 16, sf.float32), sf.to_tensor(labels[order])


def build() -> tuple[nn.Layer, Step]:
    """A model, the same one each time, and the function that trains it on one batch."""
    sf.seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    opt = optim.Adam(model.parameters(), lr=3e-3)

    def step(x: sf.Tensor, y: sf.Tensor) -> sf.Tensor:
        opt.zero_grad()
        loss: sf.Tensor = F.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        return loss

    return model, step


def train(
    name: str, step: Step, images: sf.Tensor, labels: sf.Tensor
) -> tuple[list[float], list[float]]:
    """The loss and the duration of every step."""
    rng = np.random.default_rng(1)
    batches = len(images) // BATCH_SIZE
    losses, seconds = [], []
    for epoch in range(1, EPOCHS + 1):
        order = rng.permutation(len(images))[: batches * BATCH_SIZE]
        for x, y in [(images[rows], labels[rows]) for rows in order.reshape(batches, BATCH_SIZE)]:
            start = time.perf_counter()
            loss = step(x, y)
            seconds.append(time.perf_counter() - start)
            losses.append(loss.item())
        if epoch == 1 or epoch % 5 == 0:
            print(f"{name:8} epoch {epoch:2}  loss {np.mean(losses[-batches:]):.4f}", flush=True)
    return losses, seconds


def main() -> None:
    images, labels = load()
    training = images[TEST_SIZE:], labels[TEST_SIZE:]

    _, step = build()
    eager_losses, eager_seconds = train("eager", step, *training)

    model, step = build()
    with sf.translation_cache() as cache:
        losses, seconds = train("compiled", sf.to_static(step), *training)
        print(f"translations {cache.translate_count}, graph breaks {len(cache.graph_breaks)}")
        if cache.translate_count > 1 or cache.graph_breaks:
            sys.exit(f"the step should be one graph; its breaks: {cache.graph_breaks}")

    # The two runs round differently, and training slowly amplifies that.
    gaps = np.abs(np.subtract(losses, eager_losses))
    print(f"largest difference between eager and compiled losses {gaps.max():.1e}")
    if not (gaps[:20].max() < 1e-4 and gaps.max() < 2e-2):
        sys.exit("the compiled losses do not match the eager ones")

    eager, compiled = statistics.median(eager_seconds), statistics.median(seconds)
    print(f"eager step    {eager * 1e6:7.1f} us")
    print(
        f"compiled step {compiled * 1e6:7.1f} us"
        f"  ({eager / compiled:.0f} times as fast, after {seconds[0]:.2f} s for the first call)"
    )

    with sf.no_grad():
        guesses = model(images[:TEST_SIZE]).argmax(axis=1)
    print(f"test accuracy {(guesses == labels[:TEST_SIZE]).mean().item():.3f}")


if __name__ == "__main__":
    main()
