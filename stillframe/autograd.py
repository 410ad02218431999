"""Gradients as functions, gradients of one's own, and the modes that the tape runs in."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Generator, Sequence
from typing import Any, Self, TypeVar, cast

from stillframe.runtime import differentiation, modes
from stillframe.runtime.factories import to_tensor
from stillframe.runtime.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Mode(contextlib.ContextDecorator):
    def __init__(self, get: Callable[[], bool], put: Callable[[bool], None], value: bool) -> None:
        self._get, self._put, self._value = get, put, value
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(self._get())
        self._put(self._value)

    def __exit__(self, *error: object) -> None:
        self._put(self._outer.pop())

    def _recreate_cm(self) -> Self:
        # A decorated function may run in several threads at once.
        return type(self)(self._get, self._put, self._value)

    def __call__(self, function: _Function) -> _Function:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("the mode would end before an async function runs; use `with` in it")
        if not inspect.isgeneratorfunction(function):
            return super().__call__(function)

        @functools.wraps(function)
        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from self._recreate_cm()._resuming(function(*args, **kwargs)))

        return cast(_Function, generator)

    def _resuming(self, inner: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """The mode holds while `inner` runs, and not while it is suspended."""
        resume: Callable[[Any], Any] = inner.send
        given = None
        while True:
            try:
                with self:
                    value = resume(given)
            except StopIteration as stop:
                return stop.value
            try:
                resume, given = inner.send, (yield value)
            except BaseException as error:  # GeneratorExit too
                resume, given = inner.throw, error


def no_grad() -> _Mode:
    """Inside this block, or a function decorated with it, results require no gradient."""
    return _Mode(modes.is_grad_enabled, modes.set_grad_enabled, False)


def recompute(flag: bool = True) -> _Mode:
    """Tensors made inside this block are not kept for the backward pass, but computed again."""
    if callable(flag):
        raise TypeError("as a decorator, recompute needs parentheses: @recompute()")
    return _Mode(modes.is_recomputing, modes.set_recomputing, bool(flag))


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the leaves of nested tuples, lists and dicts."""
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_map(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., Any]:
    """A function that gives the result of `function`, which is one number, and its gradient.

    The gradient is for the argument at `argnums`, or is a tuple for several. An argument may be
    a nest of tuples, lists and dicts. No `grad` attribute changes.
    """

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        given, inputs = list(args), []

        def track(value: Any) -> Tensor:
            tensor = value if isinstance(value, Tensor) else to_tensor(value)
            inputs.append(differentiation.track(tensor))
            return inputs[-1]

        positions = [argnums] if isinstance(argnums, int) else argnums
        for at in positions:
            if not -len(args) <= at < len(args):
                raise TypeError(
                    f"argnums has {at}, but the call has {len(args)} positional arguments"
                )
            if sum((other - at) % len(args) == 0 for other in positions) > 1:
                raise ValueError(f"argnums names argument {at} twice")
            given[at] = _map(track, args[at])
        with _Mode(modes.is_grad_enabled, modes.set_grad_enabled, True):
            value = function(*given, **kwargs)
        value, flat = differentiation.gradients(value, inputs)
        found = iter(flat)
        grads = tuple(_map(lambda _: next(found), args[at]) for at in positions)
        return value, grads[0] if isinstance(argnums, int) else grads

    return differentiated


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """As `value_and_grad`, for the gradient alone. It can be differentiated again."""
    both = value_and_grad(function, argnums)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return gradient


def _refuse_gradient(value: Any) -> None:
    if isinstance(value, Tensor) and value.requires_grad and modes.is_grad_enabled():
        raise TypeError(
            "custom_vjp gives no gradient to a Tensor inside a list, tuple or dict; "
            "pass it as an argument of its own"
        )


class custom_vjp:
    """A function whose gradient is the one given to `defvjp`.

    The rule reaches only arguments: a Parameter that needs a gradient must be one of them.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """`forward(*args)` gives `(result, residuals)`, where the result is a Tensor or a tuple.

        `backward(residuals, grad)` gives a tuple with a gradient, or None, for each argument.
        """
        self._rules = forward, backward

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any) -> Any:
        _map(_refuse_gradient, [each for each in args if not isinstance(each, Tensor)])
        tensors = [each if isinstance(each, Tensor) else None for each in args]
        if not modes.is_grad_enabled() or not any(
            x is not None and x.requires_grad for x in tensors
        ):
            return self._function(*args)
        if self._rules is None:
            raise RuntimeError(
                "call defvjp(forward, backward) before differentiating this function"
            )
        with no_grad():
            result, residuals = self._rules[0](*args)
        saved: list[Tensor] = []
        _map(lambda each: saved.append(each) if isinstance(each, Tensor) else None, residuals)
        rule = functools.partial(self._rules[1], residuals)
        return differentiation.with_rule(rule, tensors, result, saved)
