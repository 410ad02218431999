"""Repeating tests over sets of parameters."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

_Target = TypeVar("_Target", bound=Callable[..., Any])
_serials = itertools.count()


def product(parameters: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """A dict for each way to choose one value of every key. The last key changes fastest."""
    return [dict(zip(parameters, values)) for values in itertools.product(*parameters.values())]


def parameterize(*cases: Mapping[str, Any]) -> Callable[[_Target], _Target]:
    """Repeat a test, or each test of a class, for every case.

    A test gets the values as arguments of the same names. In a class they are attributes too.
    """
    import pytest  # the rest of this package works without it

    if not cases or not all(isinstance(case, Mapping) for case in cases):
        raise TypeError("parameterize() takes one or more dicts, as in parameterize(*product(...))")
    names = list(dict.fromkeys(name for case in cases for name in case))
    ids = [",".join(f"{name}={_shown(value)}" for name, value in case.items()) for case in cases]

    def decorate(target: _Target) -> _Target:
        if inspect.isclass(target):
            _add_fixtures(target, names, cases, ids)
            return target
        if any(len(case) != len(names) for case in cases):
            raise ValueError(f"each case of a function must have all the keys {names}")
        rows = [[case[name] for name in names] for case in cases]
        marked: _Target = pytest.mark.parametrize(names, rows, ids=ids)(target)
        return marked

    return decorate


def _shown(value: object) -> str:
    """The same in every process, as parallel runs need, so without an address."""
    text = getattr(value, "__name__", None) or repr(value)
    return type(value).__name__ if " at 0x" in text or "\n" in text else text


def _add_fixtures(
    kind: type, names: list[str], cases: Sequence[Mapping[str, Any]], ids: list[str]
) -> None:
    import pytest

    check_test_class(kind)

    # The scope of a class sets the attributes before `setup_method` and other fixtures run.
    def attributes(request: Any) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in request.param.items():
                patch.setattr(request.cls, name, staticmethod(value), raising=False)
            yield

    def argument(name: str) -> Any:
        return pytest.fixture(name=name)(lambda self: getattr(self, name))

    own_name = f"_parameters_{next(_serials)}"
    fixture = pytest.fixture(scope="class", autouse=True, params=cases, ids=ids, name=own_name)
    setattr(kind, own_name, fixture(staticmethod(attributes)))
    for name in names:
        setattr(kind, f"_argument_{name}", argument(name))


def check_test_class(kind: type) -> None:
    import unittest

    if not inspect.isclass(kind) or issubclass(kind, unittest.TestCase):
        raise TypeError(f"{kind!r} must be a plain class: pytest cannot parametrize a TestCase")
