"""Decodes the bytecode of CPython 3.11 to 3.15 into `instructions`."""

import builtins
import operator
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from bytecode import Bytecode, Instr, Label
from bytecode.instr import TryBegin, TryEnd

from stillframe.tracer.code import operations as do
from stillframe.tracer.code.flow import Flow
from stillframe.tracer.code.instructions import (
    NULL,
    RESULT,
    CallForm,
    Cell,
    Const,
    Handler,
    Instruction,
    Kind,
    Slot,
)
from stillframe.tracer.code.program import Program

VERSION = sys.version_info[:2]
NEWEST = (3, 15)

_CALLABLE = (NULL, RESULT) if VERSION < (3, 13) else (RESULT, NULL)
_ITERATOR = (RESULT,) if VERSION < (3, 15) else (RESULT, NULL)
_FUNCTION_PARTS = {
    1: "__defaults__",
    2: "__kwdefaults__",
    4: "__annotations__",
    8: "__closure__",
    16: "__annotate__",
}
_BINARY = {
    "ADD": "add",
    "AND": "and",
    "FLOOR_DIVIDE": "floordiv",
    "LSHIFT": "lshift",
    "MATRIX_MULTIPLY": "matmul",
    "MULTIPLY": "mul",
    "REMAINDER": "mod",
    "OR": "or",
    "POWER": "pow",
    "RSHIFT": "rshift",
    "SUBTRACT": "sub",
    "TRUE_DIVIDE": "truediv",
    "XOR": "xor",
    "SUBSCR": "getitem",
}
_CONVERSIONS = {1: str, 2: repr, 3: ascii}

_decoded: dict[int, Flow] = {}


def decode(code: CodeType) -> Program:
    if id(code) not in _decoded:
        _decoded[id(code)] = Flow(_decode(code))
        weakref.finalize(code, _decoded.pop, id(code), None)
    return Program(code, _decoded[id(code)])


def disassemble(code: CodeType) -> Bytecode:
    # Depths that `bytecode` computed itself would be wrong once a resume function jumps in.
    return Bytecode.from_code(code, conserve_exception_block_stackdepth=True)


def _decode(code: CodeType) -> list[Instruction]:
    originals: list[Instr] = []
    blocks: list[TryBegin | None] = []
    labels: dict[Label, int] = {}
    block = None
    for item in disassemble(code):
        if isinstance(item, Label):
            labels[item] = len(originals)
        elif isinstance(item, TryBegin | TryEnd):
            block = item if isinstance(item, TryBegin) else None
        elif isinstance(item, Instr):
            originals.append(item)
            blocks.append(block)

    decoded: list[Instruction] = []
    starts: list[int] = []
    for at, original in enumerate(originals):
        starts.append(len(decoded))
        group = _Decoder(code, originals, at).instructions()
        for instruction in group:
            instruction.location = original.location
        if group and _can_take_over(originals, at):
            group[0].original = at - len(_call_prefix(originals, at))
        decoded += group
    for at, (start, end) in enumerate(zip(starts, [*starts[1:], len(decoded)])):
        handler, block = None, blocks[at]
        while handler is None and block is not None and isinstance(block.target, Label):
            entry = labels[block.target]
            # The tracer's generators need neither of the handlers that CPython gives its own.
            if originals[entry].name not in ("CLEANUP_THROW", "CALL_INTRINSIC_1"):
                depth: Any = block.stack_depth
                handler = Handler(starts[entry], depth, block.push_lasti)
            block = blocks[entry]
        for instruction in decoded[start:end]:
            instruction.handler = handler
            if instruction.target is not None:
                instruction.target = starts[labels[instruction.target]]
    return decoded


def _call_prefix(originals: list[Instr], at: int) -> list[Instr]:
    """Before 3.13 a call is up to three instructions, which must run together."""
    prefix: list[Instr] = []
    while originals[at - len(prefix) - 1].name in ("PRECALL", "KW_NAMES"):
        prefix.append(originals[at - len(prefix) - 1])
    return prefix


def _can_take_over(originals: list[Instr], at: int) -> bool:
    name, before = originals[at].name, [each.name for each in originals[max(at - 2, 0) : at]]
    if "JUMP" in name and "_IF_" in name:
        return False  # it may want an exact bool, which we make only as part of the jump
    # A handler that is cleaning up holds its marker twice, then holds a stale one.
    return [*before[1:], name] != ["COPY", "POP_EXCEPT"] and before != ["COPY", "POP_EXCEPT"]


def _shuffle(takes: int, *gives: Any) -> Instruction:
    return Instruction(Kind.SHUFFLE, takes=takes, gives=gives)


def _apply(
    function: Callable[..., Any], takes: int, *operands: Any, gives: tuple[Any, ...] = (RESULT,)
) -> Instruction:
    return Instruction(Kind.APPLY, function, takes, operands or tuple(range(takes)), gives)


def _keeping(count: int) -> tuple[Any, ...]:
    return (*range(count), RESULT)


def _jump_if(
    when: bool, target: Label, takes: int = 1, gives: Any = (), jump_gives: Any = ()
) -> Instruction:
    return Instruction(Kind.JUMP_IF, when, takes, (), gives, jump_gives, target)


def _name(variable: Any) -> str:
    return variable if isinstance(variable, str) else str(variable.name)


class _Decoder:
    def __init__(self, code: CodeType, originals: list[Instr], at: int) -> None:
        self.code, self.originals, self.at = code, originals, at
        self.name: str = originals[at].name
        self.arg: Any = originals[at].arg

    def instructions(self) -> list[Instruction]:
        groups = self.stack, self.variables, self.objects, self.builders, self.calls, self.control
        for group in groups:
            found = group(self.name, self.arg)
            if found is not None:
                return found if isinstance(found, list) else [found]
        return [Instruction(Kind.UNKNOWN, self.name)]

    def neighbour(self, distance: int) -> Instr:
        return self.originals[min(self.at + distance, len(self.originals) - 1)]

    def as_bool(self) -> list[Instruction]:
        """Before a jump the test is left to the jump, which may capture it."""
        return [] if self.neighbour(1).name.startswith("POP_JUMP_IF") else [_apply(bool, 1)]

    def stack(self, name: str, arg: Any) -> Any:
        match name:
            case "NOP" | "RESUME" | "NOT_TAKEN" | "COPY_FREE_VARS" | "PRECALL" | "KW_NAMES":
                return []
            case "POP_TOP":
                return _shuffle(1)
            case "END_FOR":
                return _shuffle(2 if VERSION == (3, 12) else 1)
            case "POP_ITER":
                return _shuffle(len(_ITERATOR))
            case "END_SEND":
                return _shuffle(len(_ITERATOR) + 1, len(_ITERATOR))
            case "COPY":
                return _shuffle(arg, *range(arg), 0)
            case "SWAP":
                return _shuffle(arg, arg - 1, *range(1, arg - 1), 0)
            case "PUSH_NULL":
                return _shuffle(0, NULL)
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                return _shuffle(0, Const(arg))
            case "LOAD_ASSERTION_ERROR":
                return _shuffle(0, Const(AssertionError))
            case "LOAD_COMMON_CONSTANT":
                common = (AssertionError, NotImplementedError, tuple, all, any, list, set)
                return _shuffle(0, Const((*common, None, "", True, False, -1)[arg]))
            case "LOAD_BUILD_CLASS":
                return _shuffle(0, Const(builtins.__build_class__))
            case "LOAD_LOCALS":
                return _shuffle(0, Slot.NAMESPACE)
        return None

    def variables(self, name: str, arg: Any) -> Any:
        match name:
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_FAST_BORROW" | "LOAD_CLOSURE":
                return Instruction(Kind.LOAD, _name(arg))
            case "LOAD_FAST_AND_CLEAR":
                return Instruction(Kind.TAKE, _name(arg))
            case "STORE_FAST":
                return Instruction(Kind.STORE, _name(arg))
            case "DELETE_FAST":
                return [
                    Instruction(Kind.LOAD, arg),
                    _shuffle(1, NULL),
                    Instruction(Kind.STORE, arg),
                ]
            case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW":
                return [Instruction(Kind.LOAD, _name(each)) for each in arg]
            case "STORE_FAST_STORE_FAST":
                return [Instruction(Kind.STORE, _name(each)) for each in arg]
            case "STORE_FAST_LOAD_FAST":
                return [
                    Instruction(Kind.STORE, _name(arg[0])),
                    Instruction(Kind.LOAD, _name(arg[1])),
                ]
            case "MAKE_CELL":
                take, store = (Instruction(kind, _name(arg)) for kind in (Kind.TAKE, Kind.STORE))
                return [take, _apply(do.new_cell, 1), store]
            case "LOAD_DEREF":
                is_free = Const(_name(arg) in self.code.co_freevars)
                return _apply(do.load_cell, 0, Cell(_name(arg)), Const(_name(arg)), is_free)
            case "LOAD_CLASSDEREF" | "LOAD_FROM_DICT_OR_DEREF":
                takes, scope = (0, Slot.NAMESPACE) if name == "LOAD_CLASSDEREF" else (1, 0)
                variable = Cell(_name(arg)), Const(_name(arg))
                return _apply(do.load_name_or_cell, takes, scope, *variable)
            case "SETUP_ANNOTATIONS":
                return _apply(do.set_up_annotations, 0, Slot.NAMESPACE, gives=())
            case "STORE_DEREF":
                return _apply(setattr, 1, Cell(_name(arg)), Const("cell_contents"), 0, gives=())
            case "DELETE_DEREF":
                delete = _apply(delattr, 0, Cell(_name(arg)), Const("cell_contents"), gives=())
                return [self.variables("LOAD_DEREF", arg), _shuffle(1), delete]
            case "LOAD_GLOBAL":
                gives = _CALLABLE if arg[0] else (RESULT,)
                return _apply(do.load_name, 0, Const(arg[1]), Slot.GLOBALS, gives=gives)
            case "LOAD_NAME":
                return _apply(do.load_name, 0, Const(arg), Slot.NAMESPACE, Slot.GLOBALS)
            case "STORE_GLOBAL" | "STORE_NAME":
                scope = Slot.GLOBALS if name == "STORE_GLOBAL" else Slot.NAMESPACE
                return _apply(operator.setitem, 1, scope, Const(arg), 0, gives=())
            case "DELETE_GLOBAL":
                return _apply(do.delete_name, 0, Const(arg), Slot.GLOBALS, gives=())
            case "IMPORT_NAME":
                module = arg if isinstance(arg, str) else arg[-1]
                return _apply(do.import_name, 2, Slot.GLOBALS, Const(module), 0, 1)
            case "IMPORT_FROM":
                return _apply(do.import_from, 1, 0, Const(arg), gives=_keeping(1))
        return None

    def objects(self, name: str, arg: Any) -> Any:
        match name:
            case "LOAD_ATTR" | "LOAD_METHOD":
                is_method, attribute = (name == "LOAD_METHOD", arg) if isinstance(arg, str) else arg
                gives = _CALLABLE if is_method else (RESULT,)
                return _apply(getattr, 1, 0, Const(attribute), gives=gives)
            case "LOAD_SUPER_ATTR":
                is_method, explicit, attribute = arg
                call = Instruction(Kind.CALL, (), 3, gives=(RESULT,))
                if not explicit:
                    call = _apply(do.call_super, 3)
                return [call, self.objects("LOAD_ATTR", (is_method, attribute))]
            case "STORE_ATTR":
                return _apply(setattr, 2, 1, Const(arg), 0, gives=())
            case "DELETE_ATTR":
                return _apply(delattr, 1, 0, Const(arg), gives=())
            case "BINARY_SUBSCR":
                return _apply(operator.getitem, 2)
            case "STORE_SUBSCR":
                return _apply(operator.setitem, 3, 1, 2, 0, gives=())
            case "DELETE_SUBSCR":
                return _apply(operator.delitem, 2, gives=())
            case "BINARY_SLICE" | "STORE_SLICE":
                return [_apply(slice, 2), self.objects(name.replace("SLICE", "SUBSCR"), None)]
            case "BINARY_OP":
                prefix = "i" if arg.name.startswith("INPLACE_") else ""
                method = _BINARY[arg.name.removeprefix("INPLACE_")]
                return _apply(getattr(operator, f"__{prefix}{method}__"), 2)
            case "COMPARE_OP":
                compare = _apply(getattr(operator, arg.name[:2].lower()), 2)
                return [compare, *(self.as_bool() if arg.name.endswith("_CAST") else ())]
            case "IS_OP":
                return _apply(operator.is_not if arg else operator.is_, 2)
            case "CONTAINS_OP":
                return [_apply(operator.contains, 2, 1, 0), *[_apply(operator.not_, 1)][:arg]]
            case "TO_BOOL":
                return self.as_bool()
            case "UNARY_NEGATIVE" | "UNARY_POSITIVE" | "UNARY_INVERT" | "UNARY_NOT":
                unary = {"NE": "neg", "PO": "pos", "IN": "invert", "NO": "not_"}[name[6:8]]
                return _apply(getattr(operator, unary), 1)
            case "CALL_INTRINSIC_1" if arg.name == "INTRINSIC_UNARY_POSITIVE":
                return _apply(operator.pos, 1)
            case "GET_LEN":
                return _apply(len, 1, gives=_keeping(1))
            case "MATCH_SEQUENCE" | "MATCH_MAPPING":
                flag = do.SEQUENCE_FLAG if name == "MATCH_SEQUENCE" else do.MAPPING_FLAG
                return _apply(do.has_type_flag, 1, 0, Const(flag), gives=_keeping(1))
            case "MATCH_KEYS":
                return _apply(do.match_keys, 2, gives=_keeping(2))
            case "MATCH_CLASS":
                return _apply(do.match_class, 3, 0, 1, 2, Const(arg))
        return None

    def builders(self, name: str, arg: Any) -> Any:
        match name:
            case "BUILD_TUPLE" | "BUILD_LIST" | "BUILD_SET" | "BUILD_STRING":
                return _apply(getattr(do, name.lower()), arg)
            case "BUILD_MAP":
                return _apply(do.build_dict, 2 * arg)
            case "BUILD_CONST_KEY_MAP":
                return _apply(do.build_keyed_dict, arg + 1)
            case "BUILD_SLICE":
                return _apply(slice, arg)
            case "LIST_TO_TUPLE":
                return _apply(tuple, 1)
            case "CALL_INTRINSIC_1" if arg.name == "INTRINSIC_LIST_TO_TUPLE":
                return _apply(tuple, 1)
            case "LIST_APPEND" | "LIST_EXTEND" | "SET_ADD" | "SET_UPDATE":
                kind, method = name.lower().split("_")
                grow = getattr(getattr(builtins, kind), method)
                return _apply(grow, arg + 1, 0, arg, gives=tuple(range(arg)))
            case "MAP_ADD":
                return _apply(operator.setitem, arg + 2, 0, arg, arg + 1, gives=tuple(range(arg)))
            case "DICT_UPDATE" | "DICT_MERGE":
                operands = 0, arg, Const(name == "DICT_MERGE")
                return _apply(do.merge_mapping, arg + 1, *operands, gives=tuple(range(arg)))
            case "UNPACK_SEQUENCE" | "UNPACK_EX":
                counts = (arg, None) if name == "UNPACK_SEQUENCE" else (arg & 0xFF, arg >> 8)
                return [_apply(do.unpack, 1, 0, *map(Const, counts)), Instruction(Kind.SPREAD)]
            case "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
                return _apply(format, 1 if name == "FORMAT_SIMPLE" else 2)
            case "CONVERT_VALUE":
                return _apply(_CONVERSIONS[arg], 1)
            case "FORMAT_VALUE":
                count, conversion = 2 if arg & 4 else 1, _CONVERSIONS.get(arg & 3)
                converted = conversion and _apply(conversion, count, 0, gives=(RESULT, 1)[:count])
                return [*([converted] if converted else []), _apply(format, count)]
        return None

    def calls(self, name: str, arg: Any) -> Any:
        match name:
            case "CALL":
                prefix = _call_prefix(self.originals, self.at)
                names = next((each.arg for each in prefix if each.name == "KW_NAMES"), ())
                return Instruction(Kind.CALL, names, arg + 2, gives=(RESULT,))
            case "CALL_KW":
                return Instruction(Kind.CALL, CallForm.NAMES_ON_TOP, arg + 3, gives=(RESULT,))
            case "CALL_FUNCTION_EX":
                takes = 4 if VERSION >= (3, 14) else 3 + (arg & 1)
                return Instruction(Kind.CALL, CallForm.UNPACKED, takes, gives=(RESULT,))
            case "MAKE_FUNCTION":
                return self.make_function(arg)
            case "SET_FUNCTION_ATTRIBUTE":
                return []  # part of MAKE_FUNCTION, since a closure cannot be added afterwards
            case "BEFORE_WITH":
                return [
                    _apply(do.special_method, 1, 0, Const("__enter__"), gives=(0, RESULT)),
                    _apply(do.special_method, 2, 0, Const("__exit__"), gives=(RESULT, 1)),
                    Instruction(Kind.CALL, (), 1, gives=(RESULT,)),
                ]
            case "LOAD_SPECIAL":
                method = Const(f"__{arg.name.lower()}__")
                return _apply(do.special_method, 1, 0, method, gives=_CALLABLE)
            case "WITH_EXCEPT_START":
                count = 4 if VERSION < (3, 14) else 5  # the exit method, then the handler's slots
                details = _apply(
                    do.exception_details, count, count - 1, gives=(*range(count), 0, RESULT)
                )
                return [details, Instruction(Kind.CALL, CallForm.UNPACKED, 2, gives=(RESULT,))]
        return None

    def make_function(self, flags: Any) -> Instruction:
        if VERSION < (3, 13):
            parts = [part for bit, part in _FUNCTION_PARTS.items() if flags & bit]
        else:
            parts = []
            while (following := self.neighbour(len(parts) + 1)).name == "SET_FUNCTION_ATTRIBUTE":
                parts.insert(0, _FUNCTION_PARTS[following.arg])  # type: ignore[index]
        named = [each for at, part in enumerate(parts) for each in (Const(part), at)]
        return _apply(do.make_function, len(parts) + 1, Slot.GLOBALS, len(parts), *named)

    def control(self, name: str, arg: Any) -> Any:
        slots = len(_ITERATOR)
        match name.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF"):
            case "JUMP_FORWARD" | "JUMP_BACKWARD" | "JUMP_BACKWARD_NO_INTERRUPT":
                return Instruction(Kind.JUMP, target=arg, final=True)
            case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
                return [_apply(operator.truth, 1), _jump_if(name.endswith("TRUE"), arg)]
            case "POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE":
                return [_apply(operator.is_, 1, 0, Const(None)), _jump_if("NOT" not in name, arg)]
            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                test = _apply(operator.truth, 1, gives=_keeping(1))
                return [test, _jump_if("TRUE" in name, arg, 2, jump_gives=(0,))]
            case "GET_ITER" | "GET_YIELD_FROM_ITER":
                return _apply(iter, 1, gives=_ITERATOR)
            case "FOR_ITER":
                return [
                    _apply(next, slots, 0, Const(do.EXHAUSTED), gives=_keeping(slots)),
                    _apply(operator.is_, 1, 0, Const(do.EXHAUSTED), gives=_keeping(1)),
                    _jump_if(True, arg, 3, (0, 1), (0, 1) if VERSION > (3, 11) else ()),
                ]
            case "SEND":
                return [
                    _apply(do.advance, slots + 1, 0, slots, gives=_keeping(slots)),
                    Instruction(Kind.SPREAD),
                    _jump_if(True, arg, 3, (0, 1), (0, 1) if VERSION > (3, 11) else (1,)),
                ]
            case "RETURN_VALUE":
                return Instruction(Kind.RETURN, final=True)
            case "RETURN_CONST":
                return [_shuffle(0, Const(arg)), Instruction(Kind.RETURN, final=True)]
            case "RETURN_GENERATOR":
                return Instruction(Kind.SUSPEND)
            case "YIELD_VALUE":  # `arg` says whether it is part of `yield from`
                return Instruction(Kind.YIELD, self.neighbour(-1).name == "SEND")
            case "PUSH_EXC_INFO":
                return Instruction(Kind.BEGIN_HANDLER)
            case "POP_EXCEPT":
                return _shuffle(1)
            case "CHECK_EXC_MATCH":
                return _apply(do.exception_matches, 2, gives=_keeping(1))
            case "RAISE_VARARGS":
                return Instruction(Kind.APPLY, do.throw, arg, tuple(range(arg)), final=True)
            case "RERAISE":
                return Instruction(Kind.RERAISE, final=True)
        return None
