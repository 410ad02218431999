"""What Python's operations mean for the tracer's values. Importing this registers the handlers."""

from stillframe.tracer.semantics import (
    arrays,
    attributes,
    branches,
    calls,
    containers,
    cuda,
    exceptions,
    formatting,
    iteration,
    loops,
    numbers,
    operators,
    rules,
    scalars,
    scopes,
    standard,
)

__all__ = [
    "arrays",
    "attributes",
    "branches",
    "calls",
    "containers",
    "cuda",
    "exceptions",
    "formatting",
    "iteration",
    "loops",
    "numbers",
    "operators",
    "rules",
    "scalars",
    "scopes",
    "standard",
]
