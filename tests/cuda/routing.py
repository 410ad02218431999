"""Runs a graph on the GPU for arrays on the CPU, so that any NumPy program can test the kernels."""

import numpy as np

from stillframe.kernels.cuda.device import Device
from stillframe.runtime import backends


def on_the_gpu(graph):
    program, split = backends.build(graph, "native", "cuda:0"), len(graph.inputs)

    def run(*args):
        arrays = list(map(_with_same_strides, args[:split]))
        try:
            return tuple(each.get() for each in program(*arrays, *args[split:]))
        finally:  # so that it shows if a graph has written something and then failed
            for at in map(graph.inputs.index, graph.writes):
                args[at][...] = arrays[at].get()

    return run


def _with_same_strides(x):
    device = Device()
    if not x.size:
        return device.xp.asarray(x)
    low, high = np.lib.array_utils.byte_bounds(x)
    memory, offset = np.zeros(high - low, np.uint8), x.ctypes.data - low
    np.ndarray(x.shape, x.dtype, memory, offset, x.strides)[...] = x
    return device.view(device.xp.asarray(memory), offset, x.dtype, x.shape, x.strides)
