"""Repeating tests on each device and back end."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from stillframe.compiling import to_static
from stillframe.runtime import devices
from stillframe.runtime.backends import BACKENDS
from stillframe.testing.parameters import check_test_class

_Class = TypeVar("_Class", bound=type)


@dataclass
class BackendConfig:
    """Where and how a test runs. To name a `backend` is to ask for compiled code."""

    device: str = devices.CPU
    compiled: bool | None = None
    backend: str | None = None

    def __post_init__(self) -> None:
        self.device = devices.parse(self.device)
        if self.backend not in (None, *BACKENDS):
            raise ValueError(f"unknown backend {self.backend!r}: use one of {BACKENDS}")
        if self.compiled is None:
            self.compiled = self.backend is not None
        self.backend = (self.backend or BACKENDS[0]) if self.compiled else None

    @property
    def xp(self) -> Any:
        """NumPy or CuPy."""
        return devices.namespace(self.device)

    def get_array(self, array: Any) -> Any:
        """A copy on the device, of an array or of each in a list or tuple."""
        if isinstance(array, list | tuple):
            return type(array)(map(self.get_array, array))
        return array if array is None else devices.move(array.copy("K"), self.device)

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` itself if eager. Otherwise it is compiled, and a graph break is an error."""
        return to_static(fn, self.backend, full_graph=True) if self.compiled else fn

    def __str__(self) -> str:
        return f"{self.device}-{self.backend or 'eager'}"


def _why_missing(device: str) -> str | None:
    try:
        devices.run_on(device, lambda xp: xp.empty(1))
    except RuntimeError as error:  # which CuPy's errors about drivers and devices are too
        return f"{device} is not available: {error}"
    return None


def inject_backend_tests(
    method_names: Iterable[str] | None, configs: Iterable[Mapping[str, Any]]
) -> Callable[[_Class], _Class]:
    """Repeat the named tests of a class, or all of them, for each config.

    A test gets its `BackendConfig` as `backend_config`, or else as its first argument.
    """
    import pytest  # the rest of this package works without it

    if isinstance(method_names, str):
        raise TypeError("method_names must be a list of names, or None")
    chosen = None if method_names is None else list(method_names)
    keys, cases = [field.name for field in fields(BackendConfig)], []
    for given in configs:
        if unknown := [key for key in given if key not in keys]:
            raise ValueError(f"unknown config key {unknown[0]!r}: the keys are {keys}")
        config = BackendConfig(**given)
        reason = _why_missing(config.device)
        marks = [] if reason is None else [pytest.mark.skip(reason=reason)]
        cases.append(pytest.param(config, id=str(config), marks=marks))

    def repeated(method: Callable[..., Any]) -> Any:
        names = list(inspect.signature(method).parameters)[1:]
        if not names:
            raise TypeError(f"{method.__qualname__} must take a backend_config argument")

        @functools.wraps(method)  # a new function, so that a base class keeps its own unmarked
        def test(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        name = "backend_config" if "backend_config" in names else names[0]
        return pytest.mark.parametrize(name, cases)(test)

    def decorate(kind: _Class) -> _Class:
        check_test_class(kind)
        tests = [n for n, _ in inspect.getmembers(kind, inspect.isfunction) if n.startswith("test")]
        for name in tests if chosen is None else chosen:
            setattr(kind, name, repeated(getattr(kind, name)))
        return kind

    return decorate
