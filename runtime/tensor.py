"""Tensor: an array that records how it was computed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stillframe.ir.autodiff import Edge, Maybe, OpStep, Result, Step, Walk, grad_of, rule_for
from stillframe.ir.graph import Node
from stillframe.ir.op import Elementwise, Op
from stillframe.ir.ops.elementwise import BY_UFUNC, where
from stillframe.ir.ops.views import Path, follow, follow_array, update
from stillframe.ir.sizes import equal
from stillframe.ir.types import ArrayType, DType, same_shape
from stillframe.runtime import devices
from stillframe.runtime.array import Array, Storage, check_updatable
from stillframe.runtime.functions import NUMPY, creation, elementwise, ufuncs
from stillframe.runtime.functions.library import LIBRARY, check_constant
from stillframe.runtime.methods import NDArrayLike
from stillframe.runtime.modes import (
    Untraceable,
    grad_mode,
    open_recording,
    recompute_mode,
    recording,
)
from stillframe.runtime.promotion import arrays_in, as_array, copy_of
from stillframe.runtime.recomputing import Recipe, save
from stillframe.runtime.saving import expose

FLOAT32: DType = np.dtype(np.float32)
UNREAD: Any = object()  # the `grad` of a traced input, until something asks for it


class Tensor(NDArrayLike):
    """An array with NumPy's behaviour and a gradient. Make one with `to_tensor` or a factory."""

    _default_float = FLOAT32
    _edge: Result | None = None  # the step that computed it
    _leaf = False  # gradients accumulate here
    _grad: Tensor | None = None
    _grad_present: Tensor | None = None  # in a trace, where the data decides if `grad` is None
    _base: Tensor | None = None  # for a view, the Tensor whose gradient it shares
    _is_native_gradient = False  # it came out of a compiled backward pass
    _recompute = False
    _recipe: Recipe | None = None
    _start: Any = None  # for an argument of `grad`, where its gradient arrives
    _untracked_view = False  # made under no_grad, from a Tensor that has a gradient

    def __init__(self, data: Any) -> None:
        if type(data) is not np.ndarray and not (type(data) is Node or devices.is_array(data)):
            raise TypeError("make a Tensor with to_tensor(data), from_numpy(array) or a factory")
        Array.__init__(self, data)
        if recompute_mode.get():
            self._recompute = True

    # The tape

    @property
    def requires_grad(self) -> bool:
        if self._base is not None and self._seen != self._storage.version:
            self._refresh()
        return self._leaf or self._edge is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if self.requires_grad == bool(wanted):
            return
        if self._edge is not None:
            raise RuntimeError("only a leaf's requires_grad can change; use detach()")
        if self.dtype.kind != "f":
            raise TypeError(f"only floating tensors can require a gradient, not {self.dtype}")
        if self._traced:
            open_recording().before_change(self)
        self._leaf, self._base = bool(wanted), None

    @property
    def grad(self) -> Tensor | None:
        if self._grad is UNREAD:
            self._grad = open_recording().read_grad(self)
        if self._grad_present is not None:
            trace = open_recording()
            if not trace.has_taped_loop:  # in which some pass nearly always gives one
                cause = "only one arm gives this parameter a gradient, so `grad` may be None"
                raise Untraceable("branch-gradient", cause, "read it outside", trace.first_branch)
            trace.expect(self._grad_present._value())
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            if not isinstance(value, Tensor):
                raise TypeError(f"a gradient is a Tensor or None, not {type(value).__name__}")
            if value.dtype != self.dtype or not same_shape(value.shape, self.shape):
                raise ValueError(f"a gradient of {_type(value)} does not fit a {_type(self)}")
        if self._traced:
            open_recording().before_change(self)
        if self._grad is UNREAD:
            open_recording().forget_grad(self)
        self._grad, self._grad_present = value, None

    @property
    def recompute(self) -> bool:
        """Whether it was made inside `with recompute():`. Set it to False to have it kept."""
        if self._traced:
            open_recording().read_recompute(self)
        return self._recompute

    @recompute.setter
    def recompute(self, flag: bool) -> None:
        if self._traced:
            open_recording().before_change(self)
        self._recompute = bool(flag)
        if self._edge is not None:
            self._edge.step.recompute = self._recompute

    @property
    def grad_fn(self) -> Step | None:
        """The step that computed this tensor; None for a leaf, or if it has no gradient."""
        if self.requires_grad and self._edge is not None:
            self._real("grad_fn")
            return self._edge.step
        return None

    def backward(self, grad: Any = None, retain_graph: bool = False) -> None:
        """Add the gradient of this tensor to the `grad` of every leaf that it came from."""
        if not self.requires_grad:
            raise RuntimeError("backward() needs a tensor that requires a gradient")
        if grad is None and not equal(self.size, 1):
            raise RuntimeError(f"backward() on a tensor of shape {self.shape} needs `grad`")
        if grad is not None:
            seed = as_array(grad, self, self.dtype)
        elif self._traced:
            seed = creation.full_like(self, 1)
        else:
            seed = self._literal(np.ones(self.shape, self.dtype))
        if not same_shape(seed.shape, self.shape):
            raise ValueError(f"`grad` has shape {seed.shape}, but the tensor has {self.shape}")
        if self._traced:
            open_recording().before_change(self)
        walk, mode = Walk(), grad_mode.set(False)
        try:
            leaves: list[Any] = walk.run([(self._tape_edge(), seed)])
            unshared = set(map(id, walk.unshared))
            for leaf, arrived in leaves:
                if id(arrived) in unshared and leaf._leaf and leaf._grad is None:
                    leaf._grad = arrived
                else:
                    leaf._accumulate(arrived)
        finally:
            grad_mode.reset(mode)
        if not retain_graph:
            walk.finish()

    def _accumulate(self, grad: Tensor | Maybe) -> None:
        if not self._leaf:
            return
        if isinstance(grad, Maybe) and self.grad is None:
            self.grad, self._grad_present = copy_of(grad.grad), grad.present
            return
        grad = grad_of(grad)
        if self.grad is None:
            self.grad = copy_of(grad)
        else:
            elementwise.call(np.add, self.grad, grad, out=self.grad)

    def _tape_edge(self) -> Edge | None:
        return (self if self._leaf else self._edge) if self.requires_grad else None

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Self:
        out = Array._apply(self, op, operands, attrs)
        edges, is_tracked = [], False
        for x in operands:
            edges.append(x if x._leaf else x._edge)
            is_tracked |= edges[-1] is not None
        if is_tracked and out._data.dtype.kind in "fc":
            if not grad_mode.get():
                out._untracked_view, out._base = out._base is not None, None
            else:
                # Branches and loops compute again what they save in any case.
                if out._recompute and not (out._traced and open_recording().forks):
                    out._recipe = Recipe(op, operands, attrs, out)
                out._record(op, edges, operands, attrs)
        return out

    def _shortcut(self, op: Any, args: Sequence[Any], out: Any) -> Any:
        """The commonest eager call: floats of one dtype on the CPU, and Python's numbers."""
        dtype = self._data.dtype
        if type(self._data) is not np.ndarray or dtype.kind != "f" or recompute_mode.get():
            return None
        values, edges, is_tracked = [], [], False
        for x in args:
            edge = None
            if type(x) is not float and type(x) is not int:
                if not isinstance(x, Tensor) or type(x._data) is not np.ndarray:
                    return None
                edge, x = x if x._leaf else x._edge if x._base is None else x._tape_edge(), x._data
                is_tracked |= edge is not None
                if x.dtype is not dtype:
                    return None
            values.append(x)
            edges.append(edge)
        is_tracked = is_tracked and grad_mode.get()
        if out is not None:
            storage = self._storage
            if (
                out is not self
                or is_tracked
                or self._base is not None
                or self._untracked_view
                or storage.keepers
            ):
                return None
            op.ufunc(*values, out=self._data)
            storage.version += 1
            return self
        result = object.__new__(Tensor)
        result._data = data = np.asarray(op.ufunc(*values), order="C")
        result._storage = Storage(data)
        if is_tracked and data.dtype.kind == "f":
            operands = [x if isinstance(x, Tensor) else Tensor(np.array(x, dtype)) for x in args]
            result._record(op, edges, operands, {})
        return result

    def _record(self, op: Op, edges: list[Any], operands: Any, attrs: Mapping[str, Any]) -> None:
        if self.dtype.kind == "c":
            raise NotImplementedError("complex tensors have no gradients; detach() first")
        if None in op.grads or 0 < len(op.grads) < len(edges):
            edges = [edge if rule_for(op, at) else None for at, edge in enumerate(edges)]
        self._edge = Result(OpStep(op, edges, operands, attrs, self, save), 0)
        if self._recompute:
            self._edge.step.recompute = True

    def _share(self, source: Tensor, hops: Path) -> None:
        super()._share(source, hops)
        self._base = source if source._base is None else source._base
        self._untracked_view = source._untracked_view

    def _alias(self, hops: Path = (), tracked: bool = False) -> Tensor:
        """Another Tensor on the same memory. A tracked one shares the gradient too."""
        if self._traced:
            alias = Tensor(follow(hops, self._value(), Node))
        else:
            alias = Tensor(follow_array(hops, devices.namespace(self.device), self._data))
        alias._share(self, hops)
        if tracked:
            alias._seen = -1
        else:
            alias._base, alias._untracked_view = None, False
        return alias

    def _refresh(self) -> None:
        super()._refresh()
        if self._base is not None:
            edge, kind = self._base._tape_edge(), _type(self._base)
            for op, to in self._path[len(self._base._path) :] if edge is not None else ():
                edge = Result(OpStep(op, [edge], [kind], {"to": to}, None, save), 0)
                kind = op.infer(kind, to)
            self._edge = edge

    def _write(self, value: Any) -> None:
        root = self if self._base is None else self._base
        edges = [root._tape_edge(), value._tape_edge()] if grad_mode.get() else [None, None]
        if self.dtype.kind not in "fc" or all(edge is None for edge in edges):
            if self._untracked_view and grad_mode.get():
                raise RuntimeError(
                    "a view made under no_grad() can be written only under no_grad()"
                )
            super()._write(value)
            return
        if root._leaf or self._untracked_view:
            raise RuntimeError(
                "a leaf that requires a gradient, or a view made under no_grad(), "
                "can be written in place only under no_grad()"
            )
        path = self._path[len(root._path) :]
        check_updatable(path, root.shape)
        super()._write(value)
        root._record(update, edges, [root, value], {"path": path})

    def detach(self) -> Tensor:
        """The same memory, cut off from the tape."""
        return self._alias()

    # Promotion: as NumPy's, but nothing drifts to float64.

    def _promotable(self, kinds: Sequence[Any]) -> Sequence[Any]:
        floats = [kind for kind in kinds if _is_inexact(kind)]
        if not floats:
            return kinds
        return [k if isinstance(k, type) or k.kind in "fc" else floats[0] for k in kinds]

    def _limit(self, dtype: DType, kinds: Sequence[Any]) -> DType:
        if dtype.kind not in "fc" or any(map(_is_inexact, kinds)):
            return dtype
        return FLOAT32 if dtype.kind == "f" else np.dtype(np.complex64)

    @staticmethod  # a saved value keeps this function, and must not keep the Tensor with it
    def _new(data: Any) -> Any:
        return Tensor(data)

    def _adopt(self, other: Any) -> Any:
        if isinstance(other, Tensor):
            return other
        adopted = Tensor(other._value() if isinstance(other, Array) else other)
        adopted._storage.exposed = True
        return adopted

    # Leaving

    def to(self, device: Any) -> Tensor:
        """This tensor on a device, or in a dtype: itself, if it is so already."""
        if isinstance(device, type | np.dtype):
            converted: Tensor = self.astype(device, copy=False)
            return converted
        target = devices.parse(device)
        if target == self.device:
            return self
        moved = Tensor(devices.move(self._real("to()"), target))
        if self.requires_grad and grad_mode.get():
            moved._edge = Result(_Transfer(self), 0)
        return moved

    def numpy(self) -> NDArray[Any]:
        """The elements as a NumPy array, which on the CPU shares this tensor's memory."""
        data = self._real("numpy()")
        expose(self._storage)
        array: NDArray[Any] = devices.move(data, devices.CPU).view()
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        expose(self._storage)
        return self._real("DLPack").__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._real("DLPack").__dlpack_device__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and ufunc in BY_UFUNC:
            return elementwise.call(ufunc, *args, **kwargs)
        result = ufuncs.apply(ufunc, method, *args, **kwargs)
        if result is NotImplemented:
            return self._through_numpy(getattr(ufunc, method), ufunc.__name__, args, kwargs)
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in NUMPY:
            return NUMPY[function](*args, **kwargs)
        return self._through_numpy(function, function.__name__, args, kwargs)

    def _through_numpy(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a function that we have no form of on the bare arrays."""
        pure = function in LIBRARY and "out" not in kwargs

        def unwrap(value: Any) -> Any:
            if isinstance(value, Tensor):
                if not pure:
                    expose(value._storage)
                return value._real(f"np.{name}")
            return type(value)(map(unwrap, value)) if type(value) in (list, tuple) else value

        def wrap(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return getattr(value, "_make", type(value))(map(wrap, value))
            if isinstance(value, np.generic):
                return self._literal(np.array(value))
            return self._adopt(value) if devices.is_array(value) else value

        with devices.using(self.device):
            result = wrap(function(*unwrap(args), **{k: unwrap(v) for k, v in kwargs.items()}))
        check_constant(name, arrays_in((args, *kwargs.values())), arrays_in(result))
        return result

    def __reduce__(self) -> Any:
        if self.grad_fn is not None:
            raise RuntimeError(
                "only a leaf can be copied or pickled with its gradient; detach() it"
            )
        return (
            _rebuild,
            (type(self), devices.copy(self._data)),
            {"_leaf": self._leaf, "_grad": self._grad},
        )

    def __format__(self, spec: str) -> str:
        self._real("formatting")
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        if self._traced:
            return f"{type(self).__name__}({self._data.type})"
        name = type(self).__name__
        body = np.array2string(
            devices.move(self._data, devices.CPU), separator=", ", prefix=name + "("
        )
        device = "" if self.device == devices.CPU else f", device={self.device!r}"
        tracked = ", requires_grad=True" if self.requires_grad else ""
        return f"{name}({body}, dtype={self.dtype}{device}{tracked})"


class _Opaque(Step):
    def __init__(self, step: Step, grads: Mapping[int, Tensor]) -> None:
        super().__init__([Result(step, 0), *(grad._tape_edge() for grad in grads.values())])

    def backward(self, grads: Mapping[int, Any], walk: Walk) -> Any:
        if recording.get() is not None:
            cause = "a second derivative goes through a captured branch, a loop or a custom_vjp"
            raise Untraceable("second-derivative", cause, at=0)
        raise NotImplementedError(
            "a compiled function or a custom_vjp has no second derivative; "
            "compile the function that takes the derivatives instead"
        )


def _opaquely(step: Step, grads: Mapping[int, Any], walk: Walk) -> Sequence[Any]:
    mode, walk.is_taped = grad_mode.set(False), False
    try:
        results = step.backward(grads, walk)
    finally:
        grad_mode.reset(mode)
        walk.is_taped = True
    opaque, marked = _Opaque(step, grads), list(results)
    for at, grad in enumerate(results):
        if grad is not None:
            tensor = grad_of(grad).detach()
            tensor._edge = Result(opaque, at)
            marked[at] = grad._replace(grad=tensor) if isinstance(grad, Maybe) else tensor
    return marked


class _Transfer(Step):
    twice = True

    def __init__(self, source: Tensor) -> None:
        super().__init__([source._tape_edge()])
        self.device = source.device

    def backward(self, grads: Mapping[int, Any], walk: Walk) -> list[Tensor]:
        return [grads[0].to(self.device)]


def _rebuild(kind: type[Tensor], data: Any) -> Tensor:
    tensor = kind.__new__(kind)
    Tensor.__init__(tensor, data)
    return tensor


def _type(tensor: Tensor) -> ArrayType:
    return ArrayType(tensor.dtype, tensor.shape)


def _is_inexact(kind: Any) -> bool:
    return not isinstance(kind, type) and kind.kind in "fc"


def _dispatch(like: Any, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """Gradient rules call ops on Tensors and Python numbers; this promotes them first."""
    if op is where:
        return elementwise.select(*operands)
    if isinstance(op, Elementwise) and op.ufunc is not None:
        return elementwise.call(op.ufunc, *operands)
    return like._apply(op, operands, attrs)


Op.dispatch = staticmethod(_dispatch)
Walk.opaquely = _opaquely
