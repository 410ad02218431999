"""stillframe beside JAX and PyTorch: `python -m tools.bench [name filters]`."""
