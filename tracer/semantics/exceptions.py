"""Raising and matching exceptions."""

import sys
from typing import Any

from stillframe.runtime.modes import Untraceable
from stillframe.tracer.code import operations
from stillframe.tracer.code.frames import handled_error
from stillframe.tracer.interpreter import Tracer, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.lookup import type_of
from stillframe.tracer.semantics.scalars import is_scalar, plain
from stillframe.tracer.values import Raised, TraceSignal, natively, unsupported, would_raise


class _Traceback:
    """An exception raised in a trace has none. This can be passed around in its place."""


TRACEBACK = _Traceback()


def _instance(t: Tracer, error: Any) -> Any:
    error = t.use(error)
    if is_a(error, type) and issubclass(error, BaseException):
        error = t.call(error)
    if not is_a(error, BaseException):
        raise would_raise("only exceptions can be raised")
    return error


@handles(operations.throw)
def _throw(t: Tracer, *error_and_cause: Any) -> None:
    if not error_and_cause:
        current = handled_error(t.frames)
        if current is None:
            raise would_raise("there is no exception to raise again")
        raise Raised(current)
    error = _instance(t, error_and_cause[0])
    if t.entry(error) is not None:
        raise would_raise("raising an exception that was made earlier")
    for cause in error_and_cause[1:]:
        error.__cause__ = None if t.use(cause) is None else _instance(t, cause)
    t.raising(error)
    raise Raised(error)


@handles(operations.exception_matches)
def _matches(t: Tracer, error: Any, kinds: Any) -> Any:
    kinds = plain(t, kinds)
    kinds = kinds if is_a(kinds, tuple) else (kinds,)
    if not all(is_a(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise would_raise("only exceptions can be caught")
    return any(kind in type_of(t, error).__mro__ for kind in kinds)


@handles(operations.exception_details)
def _details(t: Tracer, error: Any) -> tuple[Any, ...]:
    error = t.use(error)
    traceback = TRACEBACK if t.entry(error) is None else t.field(error, "__traceback__")
    return type(error), error, traceback


def require_no_outer_error(t: Tracer) -> None:
    """Limit the translation to calls that are made outside any handler."""
    outer = sys.exception()
    while is_a(outer, TraceSignal | Untraceable):
        outer = outer.__context__
    negation = "" if outer is None else " not"
    t.script.require(
        f"{t.script.constant(sys.exception)}() is{negation} None",
        f"the caller is{' not' * (outer is None)} handling an exception",
    )
    if outer is not None:
        raise Untraceable("unsupported", "this reads the exception that the caller handles", at=0)


@handles(sys.exception)
def _current(t: Tracer) -> Any:
    error = handled_error(t.frames)
    if error is None:
        require_no_outer_error(t)
    return error


@handles(sys.exc_info)
def _current_details(t: Tracer) -> tuple[Any, ...]:
    error = _current(t)
    return (None, None, None) if error is None else _details(t, error)


def exception_method(t: Tracer, descriptor: Any, error: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = descriptor.__name__
    entry = t.entry(error)
    if entry is not None and not entry.distinct and name in ("__str__", "__repr__"):
        if not all(is_scalar(t.use(arg)) for arg in t.use(t.field(error, "args"))):
            raise unsupported(f"{name} of an exception that holds objects")
        expression = f"{t.script.constant(descriptor)}({entry.ref.expr})"
        return t.read(natively(descriptor, error), expression, f"str({entry.ref.label})")
    if entry is not None or name not in ("__init__", "__str__", "__repr__", "with_traceback"):
        raise unsupported(f"{name} of this exception")
    if name == "with_traceback":
        return error
    if name == "__init__":
        return natively(descriptor, error, *plain(t, args, t.pin), **plain(t, kwargs, t.pin))
    error.args = plain(t, error.args)
    return natively(descriptor, error)
