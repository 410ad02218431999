"""NumPy's functions, for Tensors and for traced arrays. Importing this fills the table.

Each takes the arguments of NumPy's that it gets exactly right. Any other raises, which in a trace
means that NumPy itself makes the call.
"""

# ruff: noqa: F401
from stillframe.runtime.functions import (
    copies,
    counting,
    creation,
    einsum,
    elementwise,
    flat,
    indexing,
    library,
    linalg,
    products,
    reductions,
    scans,
    shapes,
    sorting,
    ufuncs,
)
from stillframe.runtime.functions.table import NUMPY

__all__ = ["NUMPY"]
