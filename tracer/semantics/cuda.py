"""CuPy's functions, which are traced as NumPy's are."""

import sys
from typing import Any

import numpy as np

from stillframe.runtime import devices
from stillframe.runtime.functions import ufuncs
from stillframe.runtime.plain import DeviceArray
from stillframe.runtime.promotion import arrays_in
from stillframe.tracer.interpreter import CUPY, Tracer, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.arrays import call_numpy, leaf
from stillframe.tracer.semantics.scalars import plain
from stillframe.tracer.values import unsupported


@handles(CUPY)
def _call_cupy(t: Tracer, function: Any, twin: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    method, constant = "__call__", t.script.constant
    if getattr(twin, "__objclass__", None) is np.ufunc:  # as in cupy.add.at(...)
        method, function, args = twin.__name__, t.use(args[0]), args[1:]
        twin = devices.numpy_twin(function)
        if not isinstance(twin, np.ufunc):
            raise unsupported(f"{method} of a ufunc that NumPy does not have")
    if (entry := t.entry(function)) is not None:
        t.script.require(
            f"{entry.ref.expr} is {constant(function)}", f"{entry.ref.label} is CuPy's"
        )
    given = list(arrays_in(plain(t, (args, tuple(kwargs.values())), lambda value: value)))
    is_on_device = any(is_a(each, DeviceArray) for each in given)
    if twin is devices.array_module:
        return t.adopt(sys.modules["cupy" if is_on_device else "numpy"], "xp")
    if not is_on_device:
        if any(each.ndim for each in given):
            raise unsupported("moving an array to the GPU")
        device = devices.current()
        t.script.require(f"{constant(devices.current)}() == {device!r}", f"{device} is current")
        t.inputs.use_device(device)
    if not isinstance(twin, np.ufunc):
        return call_numpy(t, twin, args, kwargs, on_host=False)
    result = leaf(t, ufuncs.apply, twin, method, *args, **kwargs)
    if result is NotImplemented:
        raise unsupported(f"cupy.{twin.__name__}.{method}")
    return result
