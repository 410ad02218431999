"""Plain NumPy programs, written with no thought of a compiler."""

from tools.bench.programs import algebra, discrete, particles, stencils
from tools.bench.programs.registry import PROGRAMS

__all__ = ["PROGRAMS", "algebra", "discrete", "particles", "stencils"]
