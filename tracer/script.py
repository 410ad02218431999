"""The Python source of a translation: what it reads, what must hold, and then what it does."""

import keyword
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stillframe.ir.printer import printable

IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9  # of `type.__flags__`


class Line(NamedTuple):
    text: str
    is_condition: bool
    meaning: str  # for people: what was expected, if this is where a call stops matching


class Script:
    """Guards run in the order that the trace met them, so each may rely on those before it."""

    def __init__(self, parameter_count: int) -> None:
        self.parameters = [f"a{at}" for at in range(parameter_count)]
        self.lines: dict[str, Line] = {}
        self.assumptions: dict[str, None] = {}  # about sizes
        self.namespace: dict[str, Any] = {}
        # A variable, a test that it is set to last, and the lines that run only if that fails.
        self.shortcut: tuple[str, str, set[str]] | None = None
        self._constants: dict[int, str] = {}
        self._variables: dict[str, str] = {}

    def constant(self, value: object) -> str:
        """An expression for an object that the translation may keep alive."""
        if value is None or type(value) is bool or (type(value) is int and 0 <= value < 1 << 62):
            return repr(value)
        if type(value) is str and len(value) < 80:
            return ascii(value)
        if id(value) not in self._constants:
            self._constants[id(value)] = f"c{len(self.namespace)}"
            self.namespace[self._constants[id(value)]] = value
        return self._constants[id(value)]

    def identity(self, value: Any) -> str:
        """The same, but a class that no module holds may die, with all that it refers to."""
        if isinstance(value, type) and value.__flags__ & HEAP_TYPE:
            module = sys.modules.get(value.__module__)
            if getattr(module, "__dict__", {}).get(value.__qualname__) is not value:
                return self.read(f"{self.constant(weakref.ref(value))}()", value.__qualname__)
        return self.constant(value)

    def read(self, expression: str, label: str, prefix: str = "v") -> str:
        """A variable that holds the expression. If evaluating it raises, the guards fail."""
        if expression not in self._variables:
            self._variables[expression] = variable = f"{prefix}{len(self._variables)}"
            self.lines[variable] = Line(f"{variable} = {expression}", False, f"{label} exists")
        return self._variables[expression]

    def require(self, condition: str, meaning: str) -> None:
        self.lines.setdefault(condition, Line(condition, True, meaning))

    def finish(
        self, name: str, body: Sequence[str], otherwise: Callable[..., Any]
    ) -> Callable[..., Any]:
        """The function that runs `body` if the guards hold, and else hands on to `otherwise`."""
        for assumption in list(self.assumptions):
            self.require(assumption, f"the sizes satisfy {assumption}")
        parameters = ", ".join(self.parameters)
        lines = {k: f"if not ({t}): break" if test else t for k, (t, test, _) in self.lines.items()}
        variable, test, spared = self.shortcut or ("", "", set())
        guards = [line for key, line in lines.items() if key not in spared]
        if spared:
            guards += [f"{variable} = {test}", f"if not {variable}:"]
            guards += [f"  {line}" for key, line in lines.items() if key in spared]
        self.source = "\n".join(
            [
                f"def translation({parameters}):",
                "  while True:",
                "    try:",
                *(f"      {line}" for line in guards or ["pass"]),
                "    except Exception:",
                "      break",
                *(f"    {line}" for line in body),
                f"  return {self.constant(otherwise)}({parameters})",
            ]
        )
        self.namespace["__name__"] = __name__
        exec(compile(self.source, f"<stillframe: {printable(name)}>", "exec"), self.namespace)
        translation: Callable[..., Any] = self.namespace.pop("translation")
        return translation

    def first_failure(self, values: Sequence[Any]) -> str | None:
        """What these values do not satisfy, if anything."""
        variables = dict(zip(self.parameters, values))
        for text, is_condition, meaning in self.lines.values():
            try:
                if not is_condition:
                    exec(text, self.namespace, variables)
                elif not eval(text, self.namespace, variables):
                    return meaning
            except Exception:
                return meaning
        return None


def is_plain_name(name: str) -> bool:
    """Whether it can follow a dot in source and still be the same string."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def tuple_of(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
