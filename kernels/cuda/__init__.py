"""Renders a schedule as CUDA C, and launches it through CuPy."""
