"""What a row of the benchmark is. To add one, build a `Row` and list it in `rows.py`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

OURS, JAX, TORCH_COMPILE, TORCH_EAGER = "stillframe", "jax.jit", "torch.compile", "torch eager"
PEERS = (JAX, TORCH_COMPILE, TORCH_EAGER)

# Does the work once, waits for it to finish, and returns the array that is checked.
Call = Callable[[], Any]


@dataclass(frozen=True)
class Row:
    name: str
    description: str
    # By system. Each builds fresh state from the same numbers, and compiles nothing yet.
    setups: Mapping[str, Callable[[], Call]] = field(repr=False)
    checked_calls: int = 2
    tolerance: float = 1e-5
