"""An imitation of CuPy 14 with two GPUs. NumPy computes, and the emulator runs the kernels.

It refuses what CuPy refuses: its arrays are not NumPy's, do not mix with them, and have no scalars.
"""

import contextlib
import functools
import operator
import types

import numpy as np

from stillframe.kernels.cpu.callbacks import MEMORY
from tests.cuda import emulator

ABSENT = """__array_interface__ __array_namespace__ __array_struct__ __array_wrap__ __contains__
    __imatmul__ __index__ __setstate__ ctypes getfield resize setfield setflags to_device
    block errstate geomspace insert matvec nanpercentile nanquantile spacing unstack vecdot vecmat
    linalg.diagonal linalg.matrix_norm linalg.multi_dot linalg.outer linalg.svdvals
    linalg.tensordot linalg.trace linalg.vecdot linalg.vector_norm""".split()
_TAKE_HOST_ARRAYS = ("array", "asarray")  # and those of other GPUs
_ROOM = 1 << 34  # bytes


class State:
    """`log` has (what, stream) for each call, launch, replay, upload and wait for the device."""

    device, stream, log = 0, None, None

    def count(self, what):
        return sum(each == what for each, _ in self.log)


state = State()


def _note(what):
    assert state.stream.captured is None, f"{what} during stream capture"
    state.log.append((what, state.stream))


class Pointer:
    def __init__(self, ptr, owner):
        self.ptr, self.owner = ptr, owner

    def __add__(self, offset):
        return Pointer(self.ptr + offset, self.owner)


class ndarray:
    __array_priority__ = 100
    __hash__ = base = device = None

    def __init__(self, shape, dtype, memptr, strides):
        self._host = np.ndarray(shape, dtype, MEMORY, memptr.ptr - 1, strides)
        self.base, self.device = memptr.owner, memptr.owner.device
        low, high = np.lib.array_utils.byte_bounds(self._host)
        first, end = np.lib.array_utils.byte_bounds(memptr.owner._host)
        assert first <= low and high <= end, "a view reaches outside its memory"

    @property
    def data(self):
        return Pointer(self._host.ctypes.data, self)

    @property
    def flags(self):
        names = ("c_contiguous", "f_contiguous")
        return types.SimpleNamespace(**{name: getattr(self._host.flags, name) for name in names})

    @property
    def flat(self):
        return self.ravel()

    def get(self, order="C"):
        _note("wait")
        return np.array(self._host, order=order)

    def set(self, values):
        _note("upload")
        assert (values.dtype, values.shape) == (self.dtype, self.shape)
        self._host[...] = values

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if any(hasattr(each, "_leaf") for each in args):
            return NotImplemented
        return _call(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function, kinds, args, kwargs):
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if name in ABSENT or not all(issubclass(kind, ndarray) for kind in kinds):
            return NotImplemented
        return _call(function, args, kwargs)

    def __getitem__(self, key):
        return _call(operator.getitem, (self, _key(key)), {})

    def __setitem__(self, key, value):
        _call(_assign, (self, _key(key), value), {}, computes=True)

    def __iter__(self):
        return (self[at] for at in range(len(self)))

    def __len__(self):
        return len(self._host)

    def __dlpack__(self, **options):
        return self._host.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, self.device.id


def _key(key):
    """Arrays on the host may be indices, and one element is a view."""
    key = key if isinstance(key, tuple) else (key,)
    key = tuple(_adopt(each) if isinstance(each, np.ndarray) else each for each in key)
    return key if any(each is ... for each in key) else (*key, ...)


def _assign(x, key, value):
    """Where positions repeat CuPy promises nothing, so the first write stays, not the last."""
    if not any(isinstance(each, np.ndarray | list) for each in key):
        x[key] = value
        return
    places = np.arange(x.size).reshape(x.shape)[key]
    x.flat[places.ravel()[::-1]] = np.broadcast_to(value, places.shape).ravel()[::-1]


def _adopt(host, device=None):
    array = object.__new__(ndarray)
    array._host = np.asarray(host)
    array.device = device or types.SimpleNamespace(id=state.device)
    return array


def _map(value, kind, convert):
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_map(each, kind, convert) for each in value)
    return convert(value) if isinstance(value, kind) else value


def _call(function, args, kwargs, computes=False):
    name, given = getattr(function, "__name__", ""), []

    def unwrap(array):
        if isinstance(array, ndarray):
            given.append(array)
            is_copied = name in _TAKE_HOST_ARRAYS and array.device.id != state.device
            return array._host.copy() if is_copied else array._host
        if name not in _TAKE_HOST_ARRAYS:
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        _note("upload")
        return array.copy("K")

    def wrap(result):
        for each in given:
            if result is each._host:
                return each
        shown = (
            each for each in given if not result.size or np.may_share_memory(result, each._host)
        )
        source = next(shown, None) if getattr(result, "base", None) is not None else None
        if source is None:
            made.append(result)
            return _adopt(result)
        return _adopt(result, source.device)

    if "stable" in kwargs:
        raise TypeError(f"{name}() got an unexpected keyword argument 'stable'")
    args, made = _map(args, ndarray | np.ndarray, unwrap), []
    kwargs = {key: _map(each, ndarray | np.ndarray, unwrap) for key, each in kwargs.items()}
    kwargs.pop("blocking", None)
    if name == "at" and args[0].dtype.char not in "iIlLefd":
        raise TypeError("cupy.add.at only supports 32-bit and 64-bit integers, and floats")
    with np.errstate(all="ignore"):
        result = _map(function(*args, **kwargs), np.ndarray | np.generic, wrap)
    if made or computes or "out" in kwargs or name in ("at", "copyto", "fill"):
        if name not in _TAKE_HOST_ARRAYS and any(each.device.id != state.device for each in given):
            raise ValueError("The device where the array resides is not the current device")
        _note("call")
    return result


def _function(function):
    def call(*args, **kwargs):
        return _call(function, args, kwargs)

    return functools.update_wrapper(call, function, ("__name__",), ())


class ufunc:
    def __init__(self, original):
        self._original = original

    def __call__(self, *args, **kwargs):
        return _call(self._original, args, kwargs)

    def at(self, *args):
        return _call(self._original.at, args, {})

    def reduce(self, *args, **kwargs):
        return _call(self._original.reduce, args, kwargs)


def _reader(name):
    return lambda self, *args: getattr(self.get(), name)(*args)


def _operator(method):
    def call(self, *others):
        if any(hasattr(each, "_leaf") for each in others):
            return NotImplemented
        return _call(method, (self, *others), {}, computes=True)

    return call


for _name in "item tolist tobytes __bool__ __int__ __float__ __complex__ __format__".split():
    setattr(ndarray, _name, _reader(_name))
for _name, _member in vars(np.ndarray).items():
    if _name in vars(ndarray) or _name in ABSENT:
        continue
    if _name in vars(np.lib.mixins.NDArrayOperatorsMixin):
        setattr(ndarray, _name, _operator(_member))
    elif not _name.startswith("_"):
        _get = property(_function(operator.attrgetter(_name)))
        setattr(ndarray, _name, _function(_member) if callable(_member) else _get)


def _empty(shape, dtype=float):
    """What it holds is junk, as on a device."""
    if np.prod(shape, dtype=float) * np.dtype(dtype).itemsize > _ROOM:
        raise MemoryError("Out of memory")
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xA5
    return _adopt(array)


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.captured = id(self), None

    def __enter__(self):
        self.outer, state.stream = state.stream, self
        return self

    def __exit__(self, *error):
        state.stream = self.outer

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        captured, self.captured = self.captured, None

        def launch():
            _note("replay")
            for each in captured:
                each()

        return types.SimpleNamespace(launch=launch)

    def synchronize(self):
        _note("wait")


@contextlib.contextmanager
def _device(number):
    outer, state.device = state.device, number
    try:
        yield
    finally:
        state.device = outer


def _raw_module(*, code, options):
    (kernels,), device = emulator.load(code), state.device

    def launch(name, grid, block, args):
        assert state.device == device and all(type(each) is np.int64 for each in args)
        run = functools.partial(kernels[name], *grid, *block, args)
        if state.stream.captured is None:
            _note("launch")
            run()
        else:
            state.stream.captured.append(run)

    return types.SimpleNamespace(get_function=lambda name: functools.partial(launch, name))


def _module(original, prefix=""):
    module = types.ModuleType(original.__name__.replace("numpy", "cupy"))
    for name, value in vars(original).items():
        if not name.startswith("_") and prefix + name not in ABSENT:
            is_function = callable(value) and hasattr(value, "__name__")
            is_function = is_function and not isinstance(value, type)
            wrap = ufunc if isinstance(value, np.ufunc) else _function
            setattr(module, name, wrap(value) if is_function else value)
    return module


def imitate():
    """A module to put in `sys.modules["cupy"]`."""
    state.device, state.stream, state.log = 0, Stream(), []
    cupy = _module(np)
    cupy.linalg, cupy.fft = _module(np.linalg, "linalg."), _module(np.fft, "fft.")
    cupy.lib = types.SimpleNamespace(stride_tricks=_module(np.lib.stride_tricks))
    cupy.ndarray, cupy.ufunc, cupy.empty, cupy.RawModule = ndarray, ufunc, _empty, _raw_module
    cupy.from_dlpack = lambda source: _adopt(np.from_dlpack(source))
    cupy.get_array_module = lambda *arrays: cupy if ndarray in map(type, arrays) else np
    runtime = types.SimpleNamespace(
        getDevice=lambda: state.device, getDeviceCount=lambda: 2, streamPerThread=2
    )
    cupy.cuda = types.SimpleNamespace(
        Device=_device, Stream=Stream, get_current_stream=lambda: state.stream, runtime=runtime
    )
    return cupy
