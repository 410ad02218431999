"""The translation cache, and the wrapper that runs a function from it."""

import contextlib
import inspect
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from stillframe.tracer import markers
from stillframe.tracer.code import decoder
from stillframe.tracer.reports import Location
from stillframe.tracer.sites import Compilation, Options, Records
from stillframe.tracer.translator import AS_WRITTEN, Jump


class TranslationCache(Records):
    """Translations last as long as both this cache and their function."""

    def __init__(self) -> None:
        super().__init__()
        self._by_owner: dict[int, dict[Options, Compilation]] = {}

    def compilation(self, owner: object, function: Any, options: Options) -> Compilation:
        if id(owner) not in self._by_owner:
            weakref.finalize(owner, _forget, weakref.ref(self), id(owner))
        by_options = self._by_owner.setdefault(id(owner), {})
        if options not in by_options:
            by_options.setdefault(options, Compilation(self, options, *describe(function)))
        return by_options[options]


def _forget(cache: "weakref.ref[TranslationCache]", key: int) -> None:
    if (alive := cache()) is not None:
        alive._by_owner.pop(key, None)


def describe(function: Any) -> tuple[Location, str]:
    """Where a callable is defined, and in which top-level package."""
    target = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code = getattr(target, "__code__", None)
    name = getattr(target, "__name__", "function")
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    filename, line = (code.co_filename, code.co_firstlineno) if code else ("<builtin>", 0)
    return (filename, line, name, None), package


class _Unread(list[Any]):
    def append(self, record: Any) -> None:
        """Nobody can look at the process's own cache, whose records would pile up for ever."""


def unread_cache() -> TranslationCache:
    cache = TranslationCache()
    cache.graphs = cache.graph_breaks = cache.retranslations = _Unread()
    return cache


_cache = unread_cache()
_enabled = os.environ.get("STILLFRAME_DISABLE", "") in ("", "0")
_active: TranslationCache | None = _cache if _enabled else None  # all that a call has to look at


def _switch(cache: TranslationCache, enabled: bool) -> None:
    global _cache, _enabled, _active
    _cache, _enabled, _active = cache, enabled, cache if enabled else None


def enable_to_static(enabled: bool) -> None:
    """Turn compilation on or off for the whole process. When off, functions run as written."""
    _switch(_cache, bool(enabled))


@contextlib.contextmanager
def translation_cache() -> Iterator[TranslationCache]:
    """Use a fresh, empty cache, in every thread, until the block ends."""
    outer = _cache
    _switch(TranslationCache(), _enabled)
    try:
        yield _cache
    finally:
        _switch(outer, _enabled)


class _Eager:
    """Takes the place of a function's entry site while compilation is off."""

    rest = 0

    @staticmethod
    def run(function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


def compiled(
    function: Callable[..., Any],
    options: Options,
    owner: object = None,
    own_cache: TranslationCache | None = None,
) -> Any:
    """Wrappers with the same options and `owner`, by default the function, share translations."""
    if owner is None:
        owner = getattr(function, "__func__", function) if inspect.ismethod(function) else function
    if not type(owner).__weakrefoffset__:
        owner = _Eager()  # any object that only this wrapper holds
    bound: tuple[Any, Any] = _Eager, _Eager  # the cache that was active last time, and the site
    declared = options.declared

    def rebind() -> Any:
        nonlocal bound
        active = _active
        site: Any = _Eager
        if active is not None and _is_supported():
            site = (own_cache or active).compilation(owner, function, options).entry
        bound = active, site
        return site

    def run_compiled(*args: Any, **kwargs: Any) -> Any:
        cache, site = bound
        if declared is not None:
            declared.check(args, kwargs)
        if cache is not _active:
            site = rebind()
        if site.rest:
            site.rest -= 1
            return function(*args, **kwargs)
        result = site.run(function, args, kwargs)
        while type(result) is Jump:
            if result is AS_WRITTEN:
                return function(*args, **kwargs)
            site, values = result
            result = site.run(*values)
        return result

    wrapper: Any = markers.like(function, run_compiled)
    wrapper._declared = declared
    return wrapper


markers.TRANSPARENT_CODES.append(compiled(print, Options("", False)).__code__)
_has_warned = False


def _is_supported() -> bool:
    global _has_warned
    if decoder.VERSION <= decoder.NEWEST and sys.implementation.name == "cpython":
        return True
    if not _has_warned:
        _has_warned = True
        newest = ".".join(map(str, decoder.NEWEST))
        message = (
            f"stillframe reads the bytecode of CPython up to {newest}; functions run uncompiled"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return False
