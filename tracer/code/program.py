"""A code object with its decoded instructions."""

from dataclasses import dataclass
from functools import cached_property
from types import CodeType

from stillframe.tracer.code.flow import Flow
from stillframe.tracer.code.instructions import Kind

# Code that names one of these may look at any of its own variables.
_INTROSPECTION = frozenset("locals vars dir eval exec breakpoint _getframe currentframe".split())


@dataclass(eq=False)
class Program:
    code: CodeType
    flow: Flow  # shared by every Program of this code, and so must not refer to the code

    def __post_init__(self) -> None:
        self.instructions = self.flow.instructions

    @cached_property
    def names(self) -> tuple[str, ...]:
        code = self.code
        return tuple(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars))

    @cached_property
    def live(self) -> list[frozenset[str]]:
        """The locals that may still be read, on reaching each instruction."""
        code = self.code
        always = frozenset(code.co_cellvars + code.co_freevars)
        if "super" in code.co_names:
            always |= set(code.co_varnames[:1])
        if not _INTROSPECTION.isdisjoint(code.co_names):
            always = frozenset(self.names)
        live = [always] * (len(self.instructions) + 1)
        changed = True
        while changed:
            changed = False
            for pc, instruction in reversed(list(enumerate(self.instructions))):
                names = always.union(*(live[after] for after in self.flow.successors(pc)))
                if instruction.kind is Kind.STORE and instruction.arg not in always:
                    names -= {instruction.arg}
                elif instruction.kind in (Kind.LOAD, Kind.TAKE):
                    names |= {instruction.arg}
                elif instruction.kind is Kind.UNKNOWN:
                    names = frozenset(self.names)
                if instruction.handler:
                    names |= live[instruction.handler.target]
                changed |= names != live[pc]
                live[pc] = names
        return live
