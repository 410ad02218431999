"""The schedule: a graph as loop nests over buffers. Every renderer starts from this."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from stillframe.ir.graph import Node
from stillframe.ir.op import Elementwise, Reduction
from stillframe.ir.ops.elementwise import multiply
from stillframe.ir.ops.reductions import reduce_sum
from stillframe.ir.sizes import Shape, Size, Symbol, leaves_in, product
from stillframe.ir.types import INDEX, ArrayType, DType, dense_strides, is_dense


@dataclass(eq=False)
class Buffer:
    """The memory of one value. Planning may give it a `home` inside another buffer."""

    dtype: DType
    size: Size
    home: Buffer | None = None
    roams: bool = False  # a loop exchanges its memory with another's, so it can have no home
    origin: tuple[str, int, str] | None = None  # the user's line that computes it

    @property
    def memory(self) -> Buffer:
        found = self
        while found.home is not None:
            found = found.home
        if self.home is not None:
            self.home = found  # a thousand writes in a row make a long chain
        return found


@dataclass(frozen=True)
class Affine:
    """An integer that is `offset` plus a stride times each loop index."""

    offset: Size
    strides: Shape

    def __add__(self, other: Affine | Size) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.offset + other, self.strides)
        strides = tuple(a + b for a, b in zip(self.strides, other.strides))
        return Affine(self.offset + other.offset, strides)

    __radd__ = __add__

    def __mul__(self, factor: Size) -> Affine:
        return Affine(self.offset * factor, tuple(stride * factor for stride in self.strides))


@dataclass(frozen=True)
class Region:
    """A strided window on a buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def fresh(type: ArrayType, strides: Shape | None = None) -> Region:
        buffer = Buffer(type.dtype, product(type.shape))
        return Region(buffer, type.shape, strides or dense_strides(type.shape))

    @property
    def is_whole(self) -> bool:
        covers = self.offset == 0 and product(self.shape) == self.buffer.size
        return covers and is_dense(self.shape, self.strides)

    def at(self, index: Sequence[Affine], origin: Affine, picks: Sequence[Expr] = ()) -> Place:
        """The element at `picks`, which are data, on the leading axes and `index` on the rest."""
        position = origin + self.offset
        for i, stride in zip(index, self.strides[len(picks) :]):
            position += i * stride
        return Place(self.buffer, position, tuple(zip(picks, self.strides)))


@dataclass(frozen=True)
class Place:
    """One element of a buffer. As an expression, its content."""

    buffer: Buffer
    position: Affine
    indirect: tuple[tuple[Expr, Size], ...] = ()  # further (index, stride) terms

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True)
class Literal:
    data: bytes
    dtype: DType


@dataclass(frozen=True)
class Position:
    position: Affine
    dtype: DType = INDEX


@dataclass(frozen=True)
class Apply:
    op: Elementwise
    args: tuple[Expr, ...]
    attrs: tuple[tuple[str, Any], ...]
    dtype: DType
    origin: tuple[str, int, str] | None = field(default=None, compare=False)


Expr: TypeAlias = Place | Literal | Position | Apply


def subexpressions(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        expr = pending.pop()
        yield expr
        if isinstance(expr, Apply):
            pending += expr.args
        elif isinstance(expr, Place):
            pending += (index for index, _ in expr.indirect)


class Store(NamedTuple):
    place: Place
    value: Expr
    private: bool = False  # only later stores of the same loop read it, so it needs no memory


class Seed(NamedTuple):
    """A buffer that a step changes starts as a copy of `base`. Planning makes most of them free."""

    base: Region
    buffer: Buffer


@dataclass(eq=False)
class Loop:
    """Runs its stores at each index of `shape`. An iteration reads all before it writes any."""

    shape: Shape
    stores: list[Store]
    fold: Reduction | None = None  # the last `folds` stores combine their values along `axes`
    axes: tuple[int, ...] = ()
    folds: int = 1
    partial: bool = False  # the one store fills only part of its buffer
    seeds: Sequence[Seed] = ()
    ordered: bool = False  # iterations may write the same place, so they run one by one

    def expressions(self) -> Iterator[Expr]:
        """Everything that the loop evaluates."""
        for place, value, _ in self.stores:
            for expr in (value, *(index for index, _ in place.indirect)):
                yield from subexpressions(expr)

    @property
    def folded(self) -> int:
        return self.folds if self.fold else 0

    def loads(self) -> list[Place]:
        return [expr for expr in self.expressions() if isinstance(expr, Place)]

    def reads(self) -> set[Buffer]:
        return {each.buffer for each in self.loads()} | {seed.base.buffer for seed in self.seeds}

    def writes(self) -> list[Buffer]:
        return [store.place.buffer for store in self.stores if not store.private]

    def may_fail(self) -> bool:
        return any(isinstance(expr, Apply) and expr.op.may_fail for expr in self.expressions())


@dataclass(eq=False)
class _OnRegions:
    operands: Sequence[Region]
    results: Sequence[Region]
    seeds: Sequence[Seed] = field(default=(), kw_only=True)
    blocks: Sequence[list[Step]] = field(default=(), kw_only=True)

    def reads(self) -> set[Buffer]:
        return {each.buffer for each in (*self.operands, *(seed.base for seed in self.seeds))}

    def writes(self) -> list[Buffer]:
        return [region.buffer for region in self.results]

    def may_fail(self) -> bool:
        return any(step.may_fail() for block in self.blocks for step in block)


@dataclass(eq=False)
class Product(_OnRegions):
    """A batch of matrix products. All three regions have the same batch axes.

    With `offsets`, the left operand's matrices are made of overlapping windows, and the result's
    are column-major. Two tables of int64 give the offset of each row, and of each column.
    """

    offsets: tuple[Buffer, Buffer] | None = None


class Compress(_OnRegions):
    """Lists where a row-major mask is true, and counts. The list has `SLACK` places to spare."""

    SLACK = 64


class Barrier(_OnRegions):
    """No later step may move up past this one."""


@dataclass(eq=False)
class Bind(Barrier):
    """Gives a symbol the value of the one operand."""

    symbol: Symbol


@dataclass(eq=False)
class Call(_OnRegions):
    """A node that runs as its array form."""

    node: Node

    def may_fail(self) -> bool:
        return True


class Branch(_OnRegions):
    """Runs one of two blocks, by the first operand. Either fills all the results."""


@dataclass(eq=False)
class Repeat(_OnRegions):
    """Runs its one block `count` times, or until that leaves `again` false."""

    count: Size | None
    again: Region | None
    index: Symbol
    passes: Symbol
    moves: dict[Buffer, Buffer]  # after a pass, each key takes over the memory of its value

    def exchanges(self) -> list[tuple[Buffer, Buffer]]:
        """`moves`, where what starts a chain of them gets the memory left over at its end."""
        pairs, takers = list(self.moves.items()), {b: a for a, b in self.moves.items()}
        for emptied in (buffer for buffer in takers if buffer not in self.moves):
            spare = emptied
            while spare in takers:
                spare = takers[spare]
            pairs.append((emptied, spare))
        return pairs


@dataclass(eq=False)
class Bands:
    """Steps whose outermost axes each divide into `count` rows. `height` rows go through all."""

    steps: list[Loop | Product]
    count: Size
    height: int
    # A buffer that only these steps use needs room for one band, in `scratch` bytes of a thread's.
    private: dict[Buffer, tuple[int, int, int]] = field(default_factory=dict)  # start, size, row
    scratch: int = 0
    streamed: dict[Buffer, int] = field(default_factory=dict)  # far from cache; the size of a row
    seeds: Sequence[Seed] = ()

    def reads(self) -> set[Buffer]:
        return {b for step in self.steps for b in step.reads() if b.memory not in self.private}

    def writes(self) -> list[Buffer]:
        return [b for step in self.steps for b in step.writes() if b.memory not in self.private]

    def may_fail(self) -> bool:
        return False


Step: TypeAlias = Loop | Bands | Product | Compress | Barrier | Call | Branch | Repeat


@dataclass
class Program:
    inputs: list[Buffer]
    symbols: Sequence[Symbol]
    outputs: list[Region]
    for_caches: bool  # a CPU's, where it pays to keep what is being worked on small
    steps: list[Step] = field(default_factory=list)
    constants: dict[Buffer, bytes] = field(default_factory=dict)
    slots: list[Size] = field(default_factory=list)  # the bytes of each piece of the arena
    slot_of: dict[Buffer, int] = field(default_factory=dict)

    def is_known(self, size: Size | Shape) -> bool:
        """Whether a size has its value when the call starts."""
        return all(symbol in self.symbols for symbol in leaves_in(size))


def flatten(steps: Sequence[Step]) -> Iterator[Step]:
    """In order. A step with blocks comes both before and after them."""
    for step in steps:
        yield step
        if isinstance(step, Branch | Repeat):
            for block in step.blocks:
                yield from flatten(block)
            yield step


def rewrite_blocks(steps: list[Step], rewrite: Callable[[list[Step]], Iterable[Step]]) -> None:
    """Replace the steps of this block, and of those inside it."""
    for step in steps:
        for block in step.blocks if isinstance(step, Branch | Repeat) else ():
            rewrite_blocks(block, rewrite)
    steps[:] = rewrite(steps)


def memory_of(step: Step) -> set[Buffer]:
    return {each.memory for each in (*step.reads(), *step.writes())}


def users_of(program: Program) -> Counter[Buffer]:
    """How many steps touch each piece of memory. The caller counts as one."""
    users = Counter([*program.inputs, *(region.buffer for region in program.outputs)])
    for step in flatten(program.steps):
        users.update(memory_of(step))
    return users


def loop_index(shape: Shape) -> tuple[list[Affine], Affine]:
    """The index of a loop over `shape`, and zero. An axis of size 1 stays at 0."""
    axes = range(len(shape))
    index = [Affine(0, tuple(int(a == b and shape[a] != 1) for b in axes)) for a in axes]
    return index, Affine(0, (0,) * len(shape))


def copy_loop(target: Region, source: Region) -> Loop:
    index, origin = loop_index(target.shape)
    return Loop(target.shape, [Store(target.at(index, origin), source.at(index, origin))])


def sum_of_products(a: Region, b: Region, out: Region) -> Loop:
    """A matrix product as a plain reduction."""
    shape = (*out.shape, a.shape[-1])
    (*outer, i, j, k), origin = loop_index(shape)
    factors = a.at([*outer, i, k], origin), b.at([*outer, k, j], origin)
    store = Store(out.at([*outer, i, j], origin), Apply(multiply, factors, (), out.buffer.dtype))
    return Loop(shape, [store], reduce_sum, (len(shape) - 1,))
