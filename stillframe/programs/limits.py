"""What a saved program may not exceed. docs/programs.md lists the same numbers."""

HEADER_BYTES = 32 << 20
NODES = 100_000
NESTING = 16  # of branches and loops
RANK = 32
TERMS = 1024  # in a size, or in the product of a shape
FORMULA_SYMBOLS = 2048  # in a size, with every formula written out
ELEMENTS = 1 << 40  # small enough that the bytes of all arrays together fit an int64


class Invalid(ValueError):
    """The file breaks a rule of the format."""


def need(holds: object, problem: str) -> None:
    if not holds:
        raise Invalid(problem)
