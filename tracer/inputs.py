"""The graph side of a trace: arrays and numbers that become inputs, with their guards."""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.autodiff import Result
from stillframe.ir.graph import Node, parameter
from stillframe.ir.ops.sources import constant, literal
from stillframe.ir.sizes import Shape, Size, Symbol, Symbolic
from stillframe.ir.types import ArrayType
from stillframe.runtime import backends, devices
from stillframe.runtime.array import Array
from stillframe.runtime.compiled_step import BeforeTrace
from stillframe.runtime.modes import Recording, Untraceable
from stillframe.runtime.plain import DeviceArray, PlainArray, PlainScalar
from stillframe.runtime.promotion import FreeFloat
from stillframe.runtime.tensor import UNREAD, Tensor
from stillframe.tracer.kinds import is_a
from stillframe.tracer.script import tuple_of
from stillframe.tracer.values import NUMBERS, Ref, is_own_module, same_constant, unsupported
from stillframe.tracer.world import World


class Input(NamedTuple):
    array: Any
    node: Node
    ref: Ref
    data: str  # the expression for its bare array


class Inputs(Recording):
    def __init__(self, world: World) -> None:
        super().__init__()
        self.world, self.script = world, world.script
        self.arrays: dict[Any, Input] = {}  # by storage
        self.numbers: dict[str, Node] = {}  # by the expression that makes a 0-d array of one
        self.changed: dict[int, Tensor] = {}  # the input Tensors whose attributes were set
        self.cleared: list[str] = []  # Tensors whose old `grad` can be freed before the graph runs
        self.plain_guards: dict[str, list[str]] = {}  # that `backends.matcher` can do, by array
        self._extents: dict[int, Symbolic] = {}  # by example: equal sizes are taken to stay equal

    @property
    def step(self) -> int:
        return self.world.step

    def array(self, ref: Ref) -> Array | None:
        real, kind = ref.value, type(ref.value)
        is_tensor = issubclass(kind, Tensor)
        if is_tensor and (names := _overridden(kind)):
            raise unsupported(f"{ref.label}, a Tensor with its own {names[0]},")
        is_cupy = kind is getattr(sys.modules.get("cupy"), "ndarray", None)
        if not is_tensor and not ((kind is np.ndarray or is_cupy) and _is_traceable(real)):
            if kind is np.ndarray:
                check = f"not {self.script.constant(_is_traceable)}({ref.expr})"
                self.script.require(check, f"{ref.label} has a layout or dtype that is not traced")
            return None
        data = self.script.read(f"{ref.expr}._data", ref.label) if is_tensor else ref.expr
        node = self._parameter(real._data if is_tensor else real, data, ref, is_tensor or is_cupy)
        array: Any = object.__new__(kind if is_tensor else DeviceArray if is_cupy else PlainArray)
        Array.__init__(array, node)
        array._storage.is_input, array._storage.strides = True, node.attrs["strides"]
        self.arrays[array._storage] = Input(array, node, ref, data)
        if is_tensor:
            self._mirror_tape(array, ref)
        return array  # type: ignore[no-any-return]

    def _parameter(self, real: Any, data: str, ref: Ref, any_device: bool) -> Node:
        script, device, label = self.script, devices.device_of(real), ref.label
        if not _is_traceable(real):
            raise unsupported(f"{label}, whose elements are not aligned,")
        if any_device:
            on_cpu = f"type({data}) is {script.constant(np.ndarray)}"
            elsewhere = f"{script.constant(devices.device_of)}({data}) == {device!r}"
            script.require(
                on_cpu if device == devices.CPU else elsewhere, f"{label} is on {device}"
            )
        self.use_device(device)
        dtype = script.constant(real.dtype)
        same = f"{script.constant(same_constant)}({data}.dtype, {dtype})"
        same_dtype = f"{data}.dtype is {dtype} or {same}"
        script.require(same_dtype, f"{label}.dtype == {real.dtype}")
        free = self.world.history.declared.get(id(ref.value), ())
        shape = self._sizes(real.shape, f"{data}.shape", f"{label}.shape", 1, free)
        strides = None
        if real.flags.c_contiguous:
            script.require(f"{data}.flags.c_contiguous", f"{label} is row-major")
        else:
            strides = self._sizes(
                real.strides, f"{data}.strides", f"{label}.strides", real.itemsize
            )
        if strides is None and device == devices.CPU:
            self.plain_guards[data] = [same_dtype, f"{data}.flags.c_contiguous"]
            if any_device:
                self.plain_guards[data].append(on_cpu)
            if all(type(size) is int for size in shape):
                self.plain_guards[data].append(_equality(f"{data}.shape", shape, 1))
        return Node(parameter, type=ArrayType(real.dtype, shape), strides=strides)

    def _sizes(
        self,
        actual: Sequence[int],
        expression: str,
        label: str,
        unit: int,
        free: Sequence[int] = (),
    ) -> Shape:
        """A shape, or strides in units of `unit` bytes. Those seen to change become symbols."""
        script, sizes = self.script, list[Size]()
        for axis, raw in enumerate(actual):
            size = raw // unit
            varies = self.world.history.varies(f"{label}[{axis}] of {len(actual)}", size)
            if (varies or axis in free) and size > 1:
                if size not in self._extents or axis in free:
                    text = f"{expression}[{axis}]" + (f" // {unit}" if unit > 1 else "")
                    name = script.read(text, f"{label}[{axis}]", prefix="s")
                    script.require(f"{name} > 1", f"{label}[{axis}] > 1")
                    self._extents[size] = Symbolic.of(Symbol(name, size, script.assumptions))
                sizes.append(self._extents[size])
            else:
                sizes.append(size)
        meaning = f"{label} == {tuple(size * unit for size in sizes)}"
        script.require(_equality(expression, sizes, unit), meaning)
        return tuple(sizes)

    def _mirror_tape(self, tensor: Tensor, ref: Ref) -> None:
        real, expr = ref.value, ref.expr
        tensor._grad = UNREAD
        if real._leaf:
            tensor._leaf, condition = True, f"{expr}._leaf"
        elif real.requires_grad:
            tensor._edge = Result(BeforeTrace(tensor), 0)
            condition = f"{expr}.requires_grad and not {expr}._leaf"
        else:
            quick = f"{expr}._edge is None and {expr}._base is None and not {expr}._leaf"
            condition = f"{quick} or not {expr}.requires_grad"
        kind = (
            "is a leaf"
            if real._leaf
            else "has a grad_fn"
            if real.requires_grad
            else "has no gradient"
        )
        self.script.require(condition, f"{ref.label} {kind}")

    def shortcut(self, written: Collection[str]) -> tuple[str, list[str]] | None:
        """One native test of all the arrays, and the guards that it makes needless if it passes."""
        arrays = list(self.arrays.values())
        if not all(each.data in self.plain_guards for each in arrays):
            return None
        expected = [
            (node.dtype, [n if type(n) is int else -1 for n in node.shape], data in written)
            for _, node, _, data in arrays
        ]
        test = self.script.constant(backends.matcher(expected))
        guards = [guard for each in arrays for guard in self.plain_guards[each.data]]
        guards += [f"{data}.flags.writeable" for data in written]
        return f"{test}({', '.join(each.data for each in arrays)})", guards

    # Free numbers

    def size_of(self, ref: Ref) -> Symbolic:
        if ref.size is None:
            name = (
                ref.expr
                if type(ref.value) is int
                else self.script.read(f"int({ref.expr})", ref.label)
            )
            ref.size = Symbolic.of(Symbol(name, int(ref.value), self.script.assumptions))
        return ref.size

    def number(self, ref: Ref) -> Node:
        expression = f"{self.script.constant(np.array)}({ref.expr})"
        if expression not in self.numbers:
            self.numbers[expression] = Node(
                parameter, type=ArrayType(np.array(ref.value).dtype, ())
            )
        return self.numbers[expression]

    def scalar(self, ref: Ref) -> PlainScalar:
        scalar = PlainScalar(self.number(ref))
        if is_a(ref.value, np.integer):
            scalar._size = self.size_of(ref)
        return scalar

    def operand(self, value: Any) -> Any:
        """A value that has been through `use`, as the runtime takes it."""
        if type(value) is not Ref:
            return value
        kind = type(value.value)
        if kind is int:
            return self.size_of(value)
        if kind is float:
            return FreeFloat(self.number(value))
        return self.scalar(value) if kind in NUMBERS - {complex} else self.world.pin(value)

    # The runtime's hooks

    def before_write(self, array: Any) -> None:
        if not array._storage.is_input:
            return
        _, node, ref, data = self.arrays[array._storage]
        is_tensor = is_a(ref.value, Tensor)
        check = f"{data}.flags.writeable" if self.device == devices.CPU else "True"
        real = ref.value._data if is_tensor else ref.value
        if node.attrs["strides"] is not None:
            check += f" and {self.script.constant(_has_distinct_elements)}({data})"
        fine = getattr(real.flags, "writeable", True) and _has_distinct_elements(real)
        if is_tensor and not array._leaf and fine:
            fine = not ref.value._untracked_view
            self.script.require(
                f"{ref.expr}._untracked_view is {not fine}", f"{ref.label} is as tracked"
            )
            if not fine:
                raise Untraceable("error", f"{ref.label} is a view made under no_grad()")
        self.script.require(
            check if fine else f"not ({check})", f"{ref.label} is{'' if fine else ' not'} writeable"
        )
        if not fine:
            raise Untraceable("error", f"{ref.label} cannot be written by a graph")

    def before_change(self, tensor: Any) -> None:
        if self.forks:
            raise Untraceable("branch-effect", "a captured branch or loop changes a gradient")
        entry = self.world.outside.get(id(tensor))
        if entry is not None:
            entry.distinct = True
            self.changed[id(tensor)] = tensor

    def forget_grad(self, tensor: Any) -> None:
        if not self.op_count:  # so nothing can fail first, and leave Python to find it gone
            self.cleared.append(self.world.outside[id(tensor)].ref.expr)

    def read_grad(self, tensor: Any) -> Any:
        ref = self.world.outside[id(tensor)].ref
        grad = self.world.use(
            self.world.read(ref.value._grad, f"{ref.expr}._grad", f"{ref.label}.grad")
        )
        if grad is not None and not getattr(grad, "_traced", False):
            raise unsupported(f"a gradient of type {type(grad).__name__}")
        return grad

    def read_recompute(self, tensor: Any) -> None:
        entry = self.world.outside.get(id(tensor))
        if entry is not None and "_recompute" not in vars(tensor):
            ref, flag = entry.ref, entry.ref.value._recompute
            self.script.require(
                f"{ref.expr}._recompute is {flag}", f"{ref.label}.recompute is {flag}"
            )
            tensor._recompute = flag

    def blank(self) -> Any:
        kind = PlainArray if self.device in (None, devices.CPU) else DeviceArray
        return kind(Node(constant, **literal(np.zeros((), bool))))


def _equality(expression: str, sizes: Sequence[Size], unit: int) -> str:
    return f"{expression} == {tuple_of([str(size * unit) for size in sizes])}"


def _overridden(kind: type) -> list[str]:
    """What a user's subclass of Tensor does differently. The runtime would call it untraced."""
    bases = [base for base in kind.__mro__[:-1] if not is_own_module(base.__module__)]
    return [
        name
        for base in bases
        for name, value in vars(base).items()
        if (hasattr(Tensor, name) or name.startswith("__"))
        and (not name.startswith("__") or callable(value) or value is None)
        and name not in ("__doc__", "__init__", "__repr__", "__str__", "__annotate_func__")
    ]


def _is_traceable(array: Any) -> bool:
    dtype = array.dtype
    numeric = dtype.kind in "biufc" and dtype.isnative
    return bool(numeric and all(stride % dtype.itemsize == 0 for stride in array.strides))


def _has_distinct_elements(array: Any) -> bool:
    reach = 0
    for stride, size in sorted((abs(s), n) for s, n in zip(array.strides, array.shape) if n > 1):
        if stride <= reach and array.size:
            return False
        reach += stride * (size - 1)
    return True


def disjoint(written: Sequence[Any], read: Sequence[Any]) -> bool:
    """Whether no written array shares memory with any other."""
    arrays = (*written, *read)
    owners = [array if array.base is None else array.base for array in arrays]
    if all(type(owner) is np.ndarray and owner.base is None for owner in owners):
        changed = set(map(id, owners[: len(written)]))
        if len(changed) == len(written) and changed.isdisjoint(map(id, owners[len(written) :])):
            return True
    overlaps = devices.array_module(written[0]).may_share_memory
    if type(written[0]) is np.ndarray:  # whose test can tell apart the columns of one matrix
        overlaps = functools.partial(overlaps, max_work=1000)
    return not any(overlaps(a, b) for at, a in enumerate(written) for b in arrays[at + 1 :])
