"""What Tensors and traced NumPy arrays share: storage, views, writes, and applying an op.

`_data` is a real array in eager mode and a graph node in a trace. A view is its storage's root and
a path of view ops. In a trace a write gives the storage a new root node, and its views follow.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from stillframe.ir.graph import Node, next_serial
from stillframe.ir.op import Op, View
from stillframe.ir.ops.elementwise import compose
from stillframe.ir.ops.sources import constant, literal
from stillframe.ir.ops.views import (
    Hop,
    Path,
    broadcast,
    follow,
    follow_strides,
    part,
    reshape,
    update,
)
from stillframe.ir.sizes import Shape, Size, is_local, product
from stillframe.ir.types import DType, dense_strides, restride
from stillframe.runtime import devices
from stillframe.runtime.modes import Untraceable, open_recording, recording

_HOST = frozenset({np.ndarray})


class Storage:
    """Memory that several arrays may show."""

    version = 0
    saved = -1  # the latest version that the tape holds
    exposed = False  # NumPy arrays show it too, so it can change without notice
    keepers: Any = ()  # saved values that want a copy before the next write
    backup: Any = None  # a copy of the saved version, made when it was exposed

    def __init__(self, data: Any) -> None:
        self.data = data


class TracedStorage(Storage):
    strides: Shape | None = None  # None for row-major
    is_input = False
    # After a captured branch a result may be, or may not be, an array from before it.
    branch: int | None = None  # the trace step of that branch
    twins: frozenset[TracedStorage] = frozenset()
    same_as: Sequence[tuple[Array, Array]] = ()  # (condition, the array that it then is)
    is_doubtful = False  # it is a copy of a twin, where at some sizes NumPy gives a view
    began_as: Array | None = None  # what it is in the first pass of the loop that carries it

    def __init__(self, data: Node) -> None:
        self.data = data
        self.serial = next_serial()

    def lose(self) -> None:
        """It may or may not have been written to, so it cannot be read again."""
        self.data, self.version = None, next_serial()

    def may_be(self, other: Array, condition: Array, step: int) -> None:
        self.same_as = [*self.same_as, (condition, other)]
        self._entwine(other, step)

    def may_show(self, source: Array, step: int | None) -> None:
        self.is_doubtful = True
        self._entwine(source, step)

    def check_leaving(self, is_seen: Callable[[TracedStorage], bool]) -> None:
        """A doubtful copy cannot go where its source is seen: nothing there knows of the doubt."""
        if self.is_doubtful and any(is_seen(twin) for twin in self.twins if twin.data is not None):
            raise self.unresolved()

    def _entwine(self, other: Array, step: int | None) -> None:
        for twin in {other._storage, *other._storage.twins}:
            self.twins |= {twin}
            twin.twins |= {self}
            twin.branch = self.branch = step if twin.branch is None else twin.branch

    def predates(self, serial: int) -> bool:
        return self.is_input or self.serial < serial

    def unresolved(self) -> Untraceable:
        cause = "whether this array shares another one's memory depends on the data, and matters"
        return Untraceable("branch-alias", cause, "copy() it where it is made or kept", self.branch)


class Array:
    _default_float: ClassVar[DType]
    _elements_are_views = False
    _path: Path = ()
    _root: Node | None = None  # in a trace, the node that `_data` is a view of
    _seen = 0  # the storage version that the tape edge was derived from
    _storage: Any

    def __init__(self, data: Any) -> None:
        self._data = data
        if type(data) is Node:
            self._storage, self._root = TracedStorage(data), data
        else:
            self._storage = Storage(data)

    @property
    def shape(self) -> Any:
        return self._data.shape

    @property
    def dtype(self) -> DType:
        dtype: DType = self._data.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def size(self) -> Size:
        return product(self._data.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Size:
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        if self._traced:
            return open_recording().device or devices.CPU
        return devices.device_of(self._data)

    @property
    def _traced(self) -> bool:
        return type(self._data) is Node

    def _value(self) -> Any:
        """`_data`, brought up to date with any writes."""
        storage = self._storage
        if self._root is not None:
            if storage.data is None:
                raise storage.unresolved()
            for loop in getattr(recording.get(), "loops", ()):
                loop.before_read(self)
            if self._root is not storage.data:
                self._data, self._root = follow(self._path, storage.data, Node), storage.data
        if self._seen != storage.version:
            self._refresh()
        return self._data

    def _real(self, purpose: str) -> Any:
        if self._traced:
            raise Untraceable(
                "tensor-to-python",
                f"{purpose} needs the value of a {self._data.type}, "
                "which exists only once the graph has run",
                "return the array, and read it outside the compiled function",
            )
        return self._data

    def _alternatives(self) -> list[Any]:
        """In a trace, the other objects that a branch or a loop may have passed on as this one."""
        found: dict[int, Any] = {}
        pending = [self]
        while pending:
            array = pending.pop()
            others = [array._storage.began_as, *(other for _, other in array._storage.same_as)]
            for other in () if array._path else others:
                if other is not None and id(other) not in found:
                    found[id(other)] = other
                    pending.append(other)
        return list(found.values())

    def _refresh(self) -> None:
        self._seen = self._storage.version

    def _strides(self) -> Shape:
        if not self._traced:
            return tuple(stride // self.itemsize for stride in self._data.strides)
        return self._layout()[1]

    def _layout(self) -> tuple[Shape, Shape, Size]:
        """In a trace: the shape, and in elements the strides and the offset."""
        self._value()
        root = self._storage.data.shape
        layout = follow_strides(self._path, root, self._storage.strides or dense_strides(root))
        assert layout is not None
        return layout

    # Making arrays like this one

    def _new(self, data: Any) -> Self:
        return type(self)(data)

    def _literal(self, value: NDArray[Any]) -> Self:
        if self._traced:
            return self._apply(constant, (), literal(value))
        return self._new(devices.move(value, self.device))

    def _adopt(self, other: Any) -> Self:
        """Take a plain array, real or traced, as an operand."""
        raise NotImplementedError

    def _as_result(self) -> Self:
        """Where NumPy would return a scalar rather than a 0-d array, so does a plain array."""
        return self

    def _as_array(self) -> Self:
        """The reverse of `_as_result`."""
        return self

    def _laid_out_like(self, other: Self) -> Self:
        """`other`, which is fresh and has this shape, in this array's memory order."""
        return other

    def _promotable(self, kinds: Sequence[Any]) -> Sequence[Any]:
        """Adjust operand dtypes (or Python types) before NumPy's promotion sees them."""
        return kinds

    def _limit(self, dtype: DType, kinds: Sequence[Any]) -> DType:
        """Adjust the dtype that NumPy's promotion chose for those operands."""
        return dtype

    # Ops

    def _apply(self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Self:
        """Apply a primitive to operands that need no promotion."""
        values = [operand._value() for operand in operands]
        if type(self._data) is Node:
            trace = open_recording()
            trace.op_count += 1
            data = trace.check(Node(op, *values, **attrs))
        else:
            data = self._compute(op, values, attrs)
        out = self._new(data)
        if isinstance(op, View) and (op is not reshape or operands[0]._shows_as(attrs["to"])):
            out._share(operands[0], (Hop(op, attrs["to"]),))
        elif op is reshape and type(data) is Node and is_local((values[0].shape, attrs["to"])):
            out._storage.may_show(operands[0], trace.step)
        return out

    def _shortcut(self, op: Op, args: Sequence[Any], out: Any) -> Any:
        """A ufunc's result, if it can be had with no thought of promotion or devices."""

    def _apply_in_layout(self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Self:
        """As `_apply`, for ops whose result NumPy lays out in the memory order of the operands."""
        return self._apply(op, operands, attrs)

    def _compute(self, op: Op, values: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        if type(self._data) is np.ndarray and _HOST.issuperset(map(type, values)):
            data = op.array(np, *values, **attrs)
            return data if isinstance(op, View) else np.asarray(data, order="C")
        device = self.device
        for value in values:
            if devices.device_of(value) != device:
                raise ValueError(
                    f"{op} got arrays on {device} and on {devices.device_of(value)}; "
                    "move one with .to(device)"
                )
        xp = devices.namespace(device)
        with devices.using(device):
            data = op.array(xp, *values, **attrs)
            # Results are row-major, as a graph's are, so both agree on what reshape shares.
            return data if isinstance(op, View) else xp.asarray(data, order="C")

    def _shows_as(self, shape: Shape) -> bool:
        if not self._traced and self._data.flags.c_contiguous:
            return True
        return restride(self.shape, self._strides(), shape) is not None

    def _share(self, source: Any, hops: Path) -> None:
        self._storage, self._path, self._seen = source._storage, source._path + hops, source._seen
        self._root = source._root

    def _write(self, value: Array) -> None:
        """Overwrite every element with `value`, of this dtype, broadcast to this shape."""
        storage = self._storage
        if self._traced:
            self._write_node(value._value())
        else:
            if value.device != self.device:
                raise ValueError(f"cannot write an array on {value.device} to one on {self.device}")
            if storage.keepers:
                for keeper in list(storage.keepers):
                    keeper.keep()
                storage.keepers = ()
            if type(self._data) is np.ndarray:
                # On one axis, NumPy may read what it has just written. The gradient would be wrong.
                is_risky = self.ndim == 1 and np.may_share_memory(self._data, value._data)
                self._data[...] = value._data.copy() if is_risky else value._data
            else:
                with devices.using(self.device):
                    self._data[...] = value._data
            storage.version += 1

    def _write_node(self, value: Node) -> None:
        storage, trace = self._storage, open_recording()
        self._value()
        if any(op is broadcast for op, _ in self._path):
            raise ValueError("assignment destination is read-only")
        check_updatable(self._path, storage.data.shape)
        path = tuple(hop for hop in self._path if hop.op is not part)
        for _, to in set(self._path) - set(path):  # the other part stays as it is
            old = follow(path, storage.data, Node)
            halves = (
                value if each == to else Node(part, old, to=each) for each in ("real", "imag")
            )
            value = Node(compose, *halves)
        written = Node(update, storage.data, value, path=path)
        trace.before_write(self)
        for fork in trace.forks:
            fork.before_write(self)
        for twin in storage.twins - {storage}:
            if twin.is_input:
                raise storage.unresolved()
            twin.lose()
        # Versions are unique here, because the arms of a branch start from the same one.
        storage.data, storage.version, storage.same_as = written, next_serial(), ()


def check_updatable(path: Path, root: Shape) -> None:
    if follow_strides(path, root, dense_strides(root)) is None:
        raise NotImplementedError(
            "this write goes through a reshape of an array that is not row-major; copy() it first"
        )
