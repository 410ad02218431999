"""Let heat spread through a plate with two insulating walls, in plain NumPy, and save a picture.

The only change to the NumPy program is the decorator. Its time loop becomes one native loop.
The picture needs Pillow: pip install pillow
"""

import argparse
import sys
import time

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import stillframe as sf

Grid = NDArray[np.float64]


@sf.to_static(full_graph=True)
def diffuse(heat: Grid, conductivity: Grid, steps: int) -> None:
    """Explicit finite differences, in place. The edge of the plate keeps its temperature."""
    down = np.minimum(conductivity[1:, 1:-1], conductivity[:-1, 1:-1])
    across = np.minimum(conductivity[1:-1, 1:], conductivity[1:-1, :-1])
    for _ in range(steps):
        centre = heat[1:-1, 1:-1]
        centre += 0.24 * (
            down[1:] * (heat[2:, 1:-1] - centre)
            + down[:-1] * (heat[:-2, 1:-1] - centre)
            + across[:, 1:] * (heat[1:-1, 2:] - centre)
            + across[:, :-1] * (heat[1:-1, :-2] - centre)
        )


def plate(size: int) -> tuple[Grid, Grid]:
    """The temperature, hot along the left edge, and the conductivity."""
    y, x = np.mgrid[:size, :size] / size
    walls = (abs(x - 0.2) < 0.02) & (abs(y - 0.5) > 0.12)
    walls |= (abs(x - 0.45) < 0.02) & (abs(y - 0.5) < 0.15)
    return np.where(x == 0, 1.0, 1e-3), np.where(walls, 0.0, 1.0)


def run(size: int, steps: int) -> tuple[Grid, float]:
    heat, conductivity = plate(size)
    start = time.perf_counter()
    diffuse(heat, conductivity, steps)
    return heat, time.perf_counter() - start


def picture(heat: Grid) -> Image.Image:
    """From black through red and yellow to white."""
    colours = np.clip(3 * heat[..., None] ** 0.4 - np.arange(3), 0, 1)
    return Image.fromarray((255 * colours).astype(np.uint8)).resize((512, 512))


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve the heat equation and save a picture.")
    parser.add_argument("--size", type=int, default=128, help="points along a side")
    parser.add_argument("--steps", type=int, default=20_000, help="time steps")
    parser.add_argument("--output", default="heat.png", help="where to save the picture")
    options = parser.parse_args()
    if options.size < 3 or options.steps < 0:
        parser.error("--size must be at least 3, and --steps at least 0")

    sf.enable_to_static(False)
    expected, numpy_seconds = run(options.size, options.steps)
    print(f"NumPy     {numpy_seconds:7.3f} s", flush=True)

    sf.enable_to_static(True)
    _, first_seconds = run(options.size, options.steps)
    heat, seconds = run(options.size, options.steps)
    print(
        f"compiled  {seconds:7.3f} s  ({numpy_seconds / seconds:.1f} times as fast,"
        f" after {first_seconds:.2f} s for the first call)"
    )
    if not np.array_equal(heat, expected):
        sys.exit("the compiled result is not NumPy's")

    picture(heat).save(options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
