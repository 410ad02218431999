"""The page on ops is current. Running this module rewrites the table."""

from pathlib import Path

import stillframe as sf
from stillframe.ir.op import OPS, Elementwise, Reduction, View

DOCS = Path(__file__).parents[2] / "docs"
MARK = "<!-- Generated from here on by `python -m tests.ops.test_op_docs`. -->\n"
KINDS = {View: "view", Elementwise: "elementwise", Reduction: "reduction", object: "other"}
NUMBERS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}


def row(op):
    ufunc = getattr(op, "ufunc", None)
    names = [name for name in sorted(sf.__all__) if ufunc and getattr(sf, name) is ufunc]
    scalar = op.combine if isinstance(op, Reduction) else op
    fused = [NUMBERS[kind] for kind in scalar.kinds] if getattr(scalar, "scalar", None) else []
    cells = (
        f"`{op.name}`",
        next(name for kind, name in KINDS.items() if isinstance(op, kind)),
        ", ".join(f"`sf.{name}`" for name in names),
        "yes" if any(op.grads) else "zero" if op.grads else "",
        ", ".join(fused),
        "yes" if op.may_fail else "",
    )
    return f"| {' | '.join(cells)} |\n"


def page():
    header = "| Op | Kind | Public names | Gradient | Scalar form for | Can fail on data |\n"
    rows = "".join(row(OPS[name]) for name in sorted(OPS))
    prose = (DOCS / "ops.md").read_text().partition(MARK)[0]
    return f"{prose}{MARK}\n{header}{'|---' * 6}|\n{rows}"


def test_the_table_of_ops_is_current():
    assert (DOCS / "ops.md").read_text() == page(), "run python -m tests.ops.test_op_docs"


if __name__ == "__main__":
    (DOCS / "ops.md").write_text(page())
