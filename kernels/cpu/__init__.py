"""Renders a schedule as one LLVM module, and loads it as a Python builtin."""
