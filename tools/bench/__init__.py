"""stillframe beside NumPy, Numba, JAX and PyTorch: `python -m tools.bench [filters]`."""
