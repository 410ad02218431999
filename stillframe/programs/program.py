"""`save_program`, `load_program`, and calling what was loaded."""

import contextlib
import functools
import json
import os
import re
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillframe.autograd import no_grad
from stillframe.deploying import check_path, standalone
from stillframe.files import write_atomically
from stillframe.ir.sizes import Symbol, symbols_in
from stillframe.kernels.executable import GraphFailed
from stillframe.programs import container
from stillframe.programs.arguments import Given, collect, fill
from stillframe.programs.limits import Invalid
from stillframe.programs.reading import Verified, read
from stillframe.programs.writing import describe
from stillframe.runtime import backends, devices
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.markers import not_to_static


def save_program(fn: Any, path: str | os.PathLike[str], *example_args: Any) -> None:
    """Trace a function or a Layer on these arguments, and write its graph and weights to a file.

    An `InputSpec` may stand for a Tensor, and says which sizes are free. Without any, the leading
    size of each array is free if the function allows that. The function must be one graph.
    """
    check_path("save_program", path)
    program = standalone(fn, example_args)
    try:
        description, tensors = describe(program)
        text = json.dumps(description, separators=(",", ":"))
        read(json.loads(text), tensors)  # better to fail here than where it is deployed
        content = container.pack(text, tensors)
    except Invalid as error:
        raise ValueError(f"cannot save this function as a program: {error}") from None
    write_atomically(path, content)


def load_program(path: str | os.PathLike[str], backend: str = "native") -> "Program":
    """Verify and compile what `save_program` wrote. A file that is refused raises ValueError."""
    if backend not in backends.BACKENDS:
        raise ValueError(f'unknown backend {backend!r}: use "native" or "array"')
    name = os.fspath(path)
    try:
        return Program(read(*container.unpack(path)), backend)
    except (OSError, MemoryError):
        raise
    except Invalid as error:
        raise ValueError(f"cannot load {name}: {error}") from None
    except Exception as error:  # a description of the wrong form can trip any line that reads it
        problem = f"{type(error).__name__}: {error!s:.200}"
        raise ValueError(f"cannot load {name}: it is not a valid program ({problem})") from error


class Program:
    """A loaded program. Call it as the function was called, with positional arguments."""

    def __init__(self, verified: Verified, backend: str) -> None:
        self._saved, self._conditions = verified
        graph, self._weights = self._saved.graph, tuple(self._saved.weights.values())
        self._inputs = graph.inputs[: len(graph.inputs) - len(self._weights)]
        self._written = [at for at, node in enumerate(self._inputs) if node in graph.writes]
        has_state = len(graph.writes) > len(self._written)
        self._lock: Any = threading.Lock() if has_state else contextlib.nullcontext()
        self._backend = backend
        self._run = backends.build(graph, backend, devices.CPU)
        self._accepted: dict[tuple[Any, ...], tuple[int, ...]] = {}  # the symbols, by shapes

    @functools.cached_property
    def _reference(self) -> Any:
        return backends.build(self._saved.graph, "array", devices.CPU)

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the weights as they are now."""
        with self._lock:
            return {name: Tensor(array.copy()) for name, array in self._saved.weights.items()}

    def __reduce__(self) -> Any:
        """Native code cannot be copied, so a copy is read and compiled again."""
        with self._lock:
            description, tensors = describe(self._saved)
            tensors = {name: array.copy() for name, array in tensors.items()}
        return _rebuild, (json.dumps(description), tensors, self._backend)

    @not_to_static
    def __call__(self, *args: Any) -> Any:
        given = collect(self._saved.arguments, args)
        sizes = self._sizes(given)
        self._check_writes(given)
        arrays = [np.require(each.array, requirements=("C", "A")) for each in given]
        for at in self._written:
            if isinstance(given[at].value, Tensor):  # whose tape must hear of the write
                arrays[at] = arrays[at].copy()
        with self._lock:
            outputs = self._execute(given, (*arrays, *self._weights, *sizes))
        for at in self._written:
            if arrays[at] is not given[at].value:
                with no_grad():
                    _overwrite(given[at].value, arrays[at])
        return fill(self._saved.result, outputs)

    def _execute(self, given: list[Given], args: tuple[Any, ...]) -> Any:
        try:
            try:
                return self._run(*args)
            except GraphFailed as error:
                if error.__cause__ is not None or self._backend != "native":
                    raise
            return self._reference(*args)  # native code knows only that something failed
        except GraphFailed as error:
            cause = error.__cause__
        if isinstance(cause, Warning | MemoryError):
            raise cause
        shapes = ", ".join(str(each.array.shape) for each in given)
        raise RuntimeError(
            f"the program failed on arguments of shapes [{shapes}]: {cause}. Nothing was written."
        ) from cause

    def _sizes(self, given: list[Given]) -> tuple[int, ...]:
        key = tuple((each.array.dtype, each.array.shape) for each in given)
        found = self._accepted.get(key)
        if found is None:
            if len(self._accepted) > 1024:
                self._accepted.clear()
            found = self._accepted[key] = self._measure(given)
        return found

    def _measure(self, given: list[Given]) -> tuple[int, ...]:
        sizes: dict[Symbol, int] = {}
        labels: dict[str, str] = {}
        for (label, _, array), node in zip(given, self._inputs):
            if array.dtype != node.dtype:
                raise TypeError(f"{label} must be {node.dtype}, but it is {array.dtype}")
            shape = tuple(n if isinstance(n, int) else None for n in node.shape)
            pairs = zip(shape, array.shape)
            if len(shape) != array.ndim or any(n not in (None, size) for n, size in pairs):
                raise ValueError(f"{label} must have shape {shape}, but it has {array.shape}")
            for axis, size in enumerate(array.shape):
                for symbol in symbols_in(node.shape[axis]):
                    own = f"{label}.shape[{axis}]"
                    first = labels.setdefault(symbol.name, own)
                    if size < 1:
                        raise ValueError(f"{own} is 0, and a free size must be at least 1")
                    if sizes.setdefault(symbol, size) != size:
                        problem = f"{own} must equal {first}, which is {sizes[symbol]}"
                        raise ValueError(f"{problem}, but it is {size}")
        for condition in self._conditions:
            if not condition.holds(sizes):
                needed = re.sub(r"\bn\d+", lambda name: labels[name[0]], str(condition))
                actual = ", ".join(f"{labels[each.name]} is {n}" for each, n in sizes.items())
                raise ValueError(f"the program needs {needed}, but {actual}")
        return tuple(sizes[symbol] for symbol in self._saved.graph.symbols)

    def _check_writes(self, given: list[Given]) -> None:
        for at in self._written:
            label, _, array = given[at]
            if not array.flags.writeable:
                raise ValueError(f"the program writes to {label}, which is read-only")
            for other in given[:at] + given[at + 1 :]:
                # The graph has forgotten the order of its reads and writes, which would now matter.
                if np.shares_memory(array, other.array):
                    problem = f"the program writes to {label}, which overlaps {other.label}"
                    raise ValueError(f"{problem}; pass a copy of one")


def _rebuild(text: str, tensors: dict[str, NDArray[Any]], backend: str) -> Program:
    return Program(read(json.loads(text), tensors), backend)


def _overwrite(target: Any, array: NDArray[Any]) -> None:
    is_tensor = isinstance(target, Tensor)
    target[...] = Tensor(array).to(target.device) if is_tensor else array
