"""What the benchmark is made of. To add a row, yield it from a group in `groups/`."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Our forms: compiled; compiled, on plain arrays; only the model compiled; not compiled.
OURS, ON_ARRAYS, AS_LAYER, OUR_EAGER = "stillframe", "on-arrays", "as-layer", "our-eager"
UNBROKEN = "without-break"
JAX, TORCH_COMPILE, TORCH_EAGER = "jax.jit", "torch.compile", "torch-eager"
REDUCE_OVERHEAD, TRANSFORMERS = "reduce-overhead", "transformers"
NUMPY, CUPY, NUMBA, PYTHON = "numpy", "cupy", "numba", "python"
PEERS = (JAX, TORCH_COMPILE, REDUCE_OVERHEAD, TORCH_EAGER, TRANSFORMERS, CUPY)
OUR_FORMS = (OURS, ON_ARRAYS, AS_LAYER, OUR_EAGER, UNBROKEN)
SYSTEMS = (*OUR_FORMS, *PEERS, NUMPY, NUMBA, PYTHON)
WARM = "warm-cache"  # only among first calls: ours, with its machine code already on disk

WORK = {"small": 0.1, "usual": 1.0, "large": 10.0}

# Does the work once, waits for it to finish, and returns what is checked: arrays, or nests of them.
Call = Callable[[], Any]
Setups = dict[str, Callable[[], Call]]


@dataclass(frozen=True)
class Writing:
    """A call that may write to its arguments. Each gets copies, made outside the timing."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def prepare(self) -> Call:
        copies = copy.deepcopy(self.arguments)
        return lambda: (self.function(*copies), copies)

    def __call__(self) -> Any:
        return self.prepare()()


class Settings(NamedTuple):
    work: float = 1  # as a multiple of the usual
    odd: bool = False
    dtype: str = "float32"
    device: str = "cpu"

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def itemsize(self) -> int:
        return 8 if self.dtype == "float64" else 4

    @property
    def torch_systems(self) -> tuple[str, ...]:
        return (TORCH_COMPILE, *[REDUCE_OVERHEAD] * self.on_gpu, TORCH_EAGER)

    def size(self, usual: int, among: int = 1) -> int:
        """One of `among` sizes whose product is the amount of work."""
        return self.fixed(max(round(usual * self.work ** (1 / among)), 2))

    def fixed(self, size: int) -> int:
        return size | 1 if self.odd else size


@dataclass(frozen=True)
class Row:
    name: str
    description: str
    # By system. Each builds fresh state from the same numbers, and compiles nothing yet.
    setups: Setups = field(repr=False)
    checked_calls: int = 2
    tolerance: float | None = None  # by default, what suits the dtype
    digest: Callable[[Any], Any] | None = None  # what to compare of each array, if not all of it
    breaks: int = 0  # how many graph breaks are expected
    settles: bool = True  # whether a translation after the checked calls is a problem
    trains: bool = False  # whether it is a training step, whose peak memory is measured
    # What a call cannot avoid. A row gives the one that limits it, if either does.
    flops: int = 0
    moved_bytes: int = 0


@dataclass
class Result:
    row: Row
    first_call: dict[str, float] = field(default_factory=dict)
    per_call: dict[str, float] = field(default_factory=dict)  # the median over the rounds
    peak_bytes: dict[str, float] = field(default_factory=dict)
    peak_rate: float = 0  # the machine's, of the row's FLOPs or bytes, in a second
    absent: dict[str, str] = field(default_factory=dict)  # why a system has no time
    problems: list[str] = field(default_factory=list)


class Speedup(NamedTuple):
    """The least figure among `peers` over that of one of our forms."""

    ours: str
    peers: tuple[str, ...]
    figure: str = "per_call"  # which field of a Result is compared

    @property
    def rival(self) -> str:
        return self.peers[0] if len(self.peers) == 1 else "fastest peer"

    @property
    def title(self) -> str:
        return f"{self.rival} / {self.ours}"

    def of(self, result: Result) -> float | None:
        figures: Mapping[str, float] = getattr(result, self.figure)
        theirs = [figures[peer] for peer in self.peers if peer in figures]
        return min(theirs) / figures[self.ours] if theirs and self.ours in figures else None

    def by_row(self, results: Iterable[Result]) -> dict[str, float]:
        return {each.row.name: ratio for each in results if (ratio := self.of(each))}


@dataclass(frozen=True)
class Group:
    name: str
    rows: Callable[[Settings], Iterable[Row]]
    references: tuple[str, ...]  # they always run, so that there is something to check against
    speedups: tuple[Speedup, ...] = ()
    on_request: tuple[str, ...] = ()  # systems that run only when they are named
    notes: Callable[[Mapping[str, Result]], Iterable[str]] = lambda results: ()
    core: bool = False  # it runs on the GPU too, and its first calls get processes of their own

    def systems(self, chosen: Iterable[str] | None) -> set[str]:
        wanted = set(SYSTEMS).difference(self.on_request) if chosen is None else chosen
        return {OURS, *self.references, *wanted}
