"""NumPy's functions, for Tensors and for traced arrays. Importing this fills the table.

Each takes the arguments of NumPy's that it gets exactly right. Any other raises, which in a trace
means that NumPy itself makes the call.
"""

from stillframe.runtime.functions import (
    creation,
    elementwise,
    indexing,
    library,
    products,
    reductions,
    shapes,
    ufuncs,
)
from stillframe.runtime.functions.table import NUMPY

__all__ = [
    "NUMPY",
    "creation",
    "elementwise",
    "indexing",
    "library",
    "products",
    "reductions",
    "shapes",
    "ufuncs",
]
