"""The language of scalar forms, which each code generator implements."""

from typing import Any, Literal, Protocol, TypeAlias

from stillframe.ir.sizes import Size
from stillframe.ir.types import DType

# One element (or one vector of them), with a `dtype`. `+ - * / & | ^ ~ << >>`, unary minus and the
# comparisons are the machine's: integers wrap, `/` truncates them, and floats follow IEEE 754.
# A Python number beside an element takes its dtype.
Element: TypeAlias = Any

Fault: TypeAlias = Literal["divide", "over", "invalid"]


class Emitter(Protocol):
    def const(self, value: Any, dtype: DType) -> Element: ...

    def size(self, size: Size) -> Element:
        """The run-time value of a size, as an int64."""

    def cast(self, x: Element, dtype: DType) -> Element: ...

    def where(self, condition: Element, x: Element, y: Element) -> Element:
        """Choose between two elements, both already computed."""

    def complex(self, real: Element, imag: Element) -> Element:
        """The reverse of a complex element's `.real` and `.imag`."""

    def call(self, function: str, *args: Element) -> Element:
        """Apply the C math function of that name to floats."""

    def warn(self, fault: Fault, condition: Element) -> None:
        """Report a floating-point error that the processor would not flag by itself."""

    def fail(self, condition: Element) -> None:
        """Abandon the call where NumPy would raise."""
