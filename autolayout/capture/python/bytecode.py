"""Read from a code object what each of its instructions loads.

Every opcode of every supported Python is named in a table here. docs/guards.md says how to add a version.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

from autolayout.guards.sources import (
    ATTRIBUTE,
    CELL,
    CODE,
    COMPARES_IDENTITY,
    COMPARES_OBJECTS,
    EVERY_CLASS,
    FEATURE,
    GLOBAL,
    IMPORT,
    ITEM,
    MAKES_TEXT,
    WHOLE,
    Read,
    Source,
    digest,
    names,
)

_Instructions = Sequence[dis.Instruction]
NEWEST_PYTHON = (3, 14)

_ATTRIBUTE_LOADS = names("LOAD_ATTR LOAD_METHOD")
_ATTRIBUTE_USES = _ATTRIBUTE_LOADS | names("LOAD_SUPER_ATTR IMPORT_FROM STORE_ATTR DELETE_ATTR")
_GLOBAL_USES = names(
    "LOAD_GLOBAL STORE_GLOBAL DELETE_GLOBAL LOAD_NAME STORE_NAME DELETE_NAME LOAD_FROM_DICT_OR_GLOBALS"
)
_CELL_USES = names("LOAD_DEREF STORE_DEREF DELETE_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF")
_ITEM_WRITES = names("STORE_SUBSCR DELETE_SUBSCR STORE_SLICE")
_CONSTANT_LOADS = names("LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT")
_VARIABLE_LOADS = names(
    "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_DEREF"
)
_FORMATS = names("FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE")
_PADDING = names("EXTENDED_ARG NOP PUSH_NULL PRECALL NOT_TAKEN")
# These use only the stack, local variables and special methods. A snapshot covers the special methods of every class
# that it reaches, and the observer hears of calls by other means.
_HARMLESS = names(
    "ASYNC_GEN_WRAP BEFORE_ASYNC_WITH BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP "
    "BUILD_INTERPOLATION BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE BUILD_STRING BUILD_TEMPLATE BUILD_TUPLE CACHE CALL "
    "CALL_FUNCTION CALL_FUNCTION_EX CALL_FUNCTION_KW CALL_INTRINSIC_1 CALL_INTRINSIC_2 CALL_KW CALL_METHOD "
    "CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COPY COPY_DICT_WITHOUT_KEYS COPY_FREE_VARS DELETE_FAST DICT_MERGE "
    "DICT_UPDATE DUP_TOP DUP_TOP_TWO END_ASYNC_FOR END_FOR END_SEND ENTER_EXECUTOR EXIT_INIT_CHECK FOR_ITER GEN_START "
    "GET_AITER GET_ANEXT GET_AWAITABLE GET_ITER GET_LEN GET_YIELD_FROM_ITER INTERPRETER_EXIT JUMP_ABSOLUTE "
    "JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD JUMP_IF_FALSE_OR_POP JUMP_IF_NOT_EXC_MATCH "
    "JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS "
    "LOAD_CLOSURE LOAD_FAST_AND_CLEAR LOAD_LOCALS LOAD_SPECIAL MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_KEYS "
    "MATCH_MAPPING MATCH_SEQUENCE POP_BLOCK POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE "
    "POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE "
    "POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE "
    "POP_JUMP_IF_TRUE POP_TOP PREP_RERAISE_STAR PUSH_EXC_INFO RAISE_VARARGS RERAISE RESERVED RESUME RETURN_CONST "
    "RETURN_GENERATOR RETURN_VALUE ROT_FOUR ROT_N ROT_THREE ROT_TWO SEND SETUP_ANNOTATIONS SETUP_ASYNC_WITH "
    "SETUP_FINALLY SETUP_WITH SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_FAST STORE_FAST_LOAD_FAST "
    "STORE_FAST_STORE_FAST SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE "
    "WITH_EXCEPT_START YIELD_FROM YIELD_VALUE "
    "IMPORT_STAR PRINT_EXPR"  # not in a function, and code outside one is a graph break
) | {
    f"{form}_{operation}"  # Python 3.10 has these in place of BINARY_OP
    for form in ("BINARY", "INPLACE")
    for operation in names("ADD AND FLOOR_DIVIDE LSHIFT MATRIX_MULTIPLY MODULO MULTIPLY OR POWER RSHIFT SUBTRACT")
    | names("TRUE_DIVIDE XOR")
}
_CLASSIFIED = names("IMPORT_NAME IS_OP COMPARE_OP CONTAINS_OP MATCH_CLASS").union(
    _ATTRIBUTE_USES,
    _GLOBAL_USES,
    _CELL_USES,
    _ITEM_WRITES,
    _CONSTANT_LOADS,
    _VARIABLE_LOADS,
    _FORMATS,
    _PADDING,
    _HARMLESS,
)
# Through these, code gets at attributes whose names are data.
_REFLECTIVE = frozenset({"__dict__", "__getattribute__", "__getattr__", "__setattr__", "__delattr__"})
_READS_EVERYTHING = frozenset({"attrgetter", "methodcaller", "__getstate__"})
_TEXT_MAKERS = frozenset({"str", "repr", "ascii", "format", "format_map", "__str__", "__repr__"})
EVERYTHING = Read(WHOLE, EVERY_CLASS)


@dataclass(frozen=True)
class Load:
    """What one instruction does that capture has to know."""

    reads: tuple[Read, ...] = ()
    writes: bool = False  # it stores into something other than a local variable
    global_name: str = ""
    called: bool = False  # the global is called, and not used as a value
    attribute: str = ""  # the attribute that is next loaded from the global
    key_variables: tuple[str, ...] = ()  # local variables whose values may be used as attribute names
    whole_variable: str = ""  # a local variable whose ``__dict__`` is taken


def unclassified_opcodes() -> set[str]:
    """Return the opcodes that this Python can show in a code object, and that no table here names."""
    real = {name for name, number in dis.opmap.items() if number < 256 and not name.startswith("INSTRUMENTED_")}
    return real - _CLASSIFIED


def why_unsupported() -> str | None:
    """Return why this Python's bytecode cannot be followed, or None if it can."""
    if sys.implementation.name == "cpython" and sys.version_info[:2] <= NEWEST_PYTHON and not unclassified_opcodes():
        return None
    running, newest = (".".join(map(str, version[:2])) for version in (sys.version_info, NEWEST_PYTHON))
    return f"this autolayout follows CPython's bytecode up to {newest}, and this is {sys.implementation.name} {running}"


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _source_from(start: tuple[str, str], following: _Instructions) -> Source:
    source, position = [start], 0
    while position + 1 < len(following):
        instruction = following[position]
        if instruction.opname in _ATTRIBUTE_LOADS:
            source.append((ATTRIBUTE, instruction.argval))
            position += 1
        elif (
            instruction.opname in _CONSTANT_LOADS
            and type(instruction.argval) in (str, int)
            and _is_subscript(following[position + 1])
        ):
            source.append((ITEM, instruction.argval))
            position += 2
        else:
            break
    return tuple(source)


def _import_sources(instructions: _Instructions, index: int) -> list[Source]:
    """Return what an IMPORT_NAME binds. The two constants before it are its level and the names after ``import``."""
    name, level, members = (instructions[index - back].argval for back in (0, 2, 1))
    if not members:
        return [((IMPORT, name),), ((IMPORT, name.partition(".")[0]),)]
    return [((IMPORT, "." * level + name), (ATTRIBUTE, member)) for member in members]


def _is_called(instructions: _Instructions, index: int) -> bool:
    """Return whether the value that a LOAD_GLOBAL pushes is the function of a call, or of a ``map``."""
    if instructions[index + 1].opname in _ATTRIBUTE_LOADS or instructions[index].opname != "LOAD_GLOBAL":
        return False
    if (instructions[index - 1].opname, instructions[index - 1].argval) == ("LOAD_GLOBAL", "map"):
        return True
    if sys.version_info >= (3, 11):
        return bool((instructions[index].arg or 0) & 1)
    above = 0
    for instruction in instructions[index + 1 :]:
        if instruction.opname == "CALL_FUNCTION" and instruction.arg == above:
            return True
        above += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if above <= 0:
            break
    return False


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """Return the local variables that an instruction pushes. Since 3.13 that can be two."""
    if instruction.opname not in _VARIABLE_LOADS:
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _variable_on_top(instruction: dis.Instruction) -> str:
    """Return the local variable that an instruction leaves on top of the stack, or an empty string."""
    pushed = instruction.argval if instruction.opname == "STORE_FAST_LOAD_FAST" else _variables(instruction)
    return pushed[-1] if pushed else ""


def _key_operands(instructions: _Instructions, index: int) -> _Instructions | None:
    """Return the constants and variables among which a reflective load finds its key, or None if it is computed."""
    following = instructions[index + 1 :]
    if following[0].opname == "CONTAINS_OP":  # key in self.__dict__
        back = 1 if len(_variables(instructions[index - 1])) == 2 else 2
        operands = instructions[max(index - back, 0) : index]
        plain = all(_variables(operand) or operand.opname in _CONSTANT_LOADS for operand in operands)
        return operands if plain else None
    is_dict = instructions[index].argval == "__dict__"
    if is_dict and following[0].opname in _ATTRIBUTE_LOADS and following[0].argval in ("get", "pop", "setdefault"):
        following, is_dict = following[1:], False
    for count, instruction in enumerate(following):
        if not (_variables(instruction) or instruction.opname in _CONSTANT_LOADS):
            if is_dict:
                one_value = count == 1 and len(_variables(following[0])) < 2
                uses_key = one_value and (_is_subscript(instruction) or instruction.opname.endswith("_SUBSCR"))
            else:
                uses_key = count > 0 and instruction.opname in ("CALL", "CALL_METHOD", "CALL_FUNCTION")
            return following[:count] if uses_key else None
    return None


def _attribute_load(instructions: _Instructions, index: int) -> Load:
    instruction = instructions[index]
    name = instruction.argval
    reads = [Read(ATTRIBUTE, name)]
    if name in _READS_EVERYTHING:
        reads.append(EVERYTHING)
    if name in _TEXT_MAKERS:
        reads.append(Read(FEATURE, MAKES_TEXT))
    if name not in _REFLECTIVE:
        return Load(tuple(reads), instruction.opname.startswith(("STORE", "DELETE")))
    owner = _variable_on_top(instructions[index - 1]) if name == "__dict__" else ""
    operands = _key_operands(instructions, index)
    if operands is None:
        return Load((), True, whole_variable=owner) if owner else Load((EVERYTHING,), True)
    constants = [operand.argval for operand in operands if operand.opname in _CONSTANT_LOADS]
    reads = [Read(ATTRIBUTE, constant) for constant in constants if type(constant) is str]
    variables = tuple(variable for operand in operands for variable in _variables(operand))
    return Load(tuple(reads), name in ("__dict__", "__setattr__", "__delattr__"), key_variables=variables)


def _load(instructions: _Instructions, index: int, code: str) -> Load | None:
    instruction = instructions[index]
    name, value = instruction.opname, instruction.argval
    writes = name.startswith(("STORE", "DELETE"))
    following = () if writes else instructions[index + 1 : index + 40]
    if name == "IMPORT_NAME":
        return Load(tuple(Read(CODE, code, source) for source in _import_sources(instructions, index)))
    if name in _CELL_USES:
        return Load((Read(CODE, code, _source_from((CELL, value), following)),), writes)
    if name in _GLOBAL_USES:
        source = _source_from((GLOBAL, value), following)
        reads = [Read(CODE, code, source)]
        if value in _READS_EVERYTHING:
            reads.append(EVERYTHING)
        if value in _TEXT_MAKERS:
            reads.append(Read(FEATURE, MAKES_TEXT))
        if value == "id":
            reads.append(Read(FEATURE, COMPARES_IDENTITY))
        if writes:
            return Load(tuple(reads), writes=True)
        attribute = source[1][1] if source[1:] and source[1][0] == ATTRIBUTE else ""
        return Load(tuple(reads), False, value, _is_called(instructions, index), attribute)
    if name in _ATTRIBUTE_USES:
        return _attribute_load(instructions, index)
    if name == "IS_OP" and instructions[index - 1].opname not in _CONSTANT_LOADS:
        return Load((Read(FEATURE, COMPARES_IDENTITY),))
    if name in ("COMPARE_OP", "CONTAINS_OP") and instructions[index - 1].opname not in _CONSTANT_LOADS:
        return Load((Read(FEATURE, COMPARES_OBJECTS),))
    if name in _FORMATS or (name in _CONSTANT_LOADS and type(value) is str and "%" in value):
        return Load((Read(FEATURE, MAKES_TEXT),))
    if name == "MATCH_CLASS":
        return Load((EVERYTHING,))
    return Load(writes=True) if name in _ITEM_WRITES else None


@functools.lru_cache(maxsize=4096)
def loads(code: CodeType) -> dict[int, Load]:
    """Return the Load of each instruction that has one, by the offset at which a trace function sees it."""
    instructions, starts, start = [], [], None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":  # before 3.12, the event comes at the prefix
            start = instruction.offset if start is None else start
            continue
        if instruction.opname not in _PADDING:
            instructions.append(instruction)
            starts.append(instruction.offset if start is None else start)
        start = None
    table = {}
    for index, instruction in enumerate(instructions):
        if (load := _load(instructions, index, digest(code))) is not None:
            table[instruction.offset] = table[starts[index]] = load
    return table


def _is_except_clause(handler: _Instructions) -> bool:
    """Tell the start of an ``except`` clause from that of a ``finally`` clause or of a ``with`` block's exit."""
    if sys.version_info < (3, 11):
        return handler[0].opname in ("DUP_TOP", "POP_TOP")
    if handler[0].opname != "PUSH_EXC_INFO":
        return False
    # An except clause either drops the exception, or computes some classes and tests it against them.
    ends = ("CHECK_", "POP_", "STORE_", "DELETE_", "RERAISE", "RAISE_", "WITH_EXCEPT_START")
    end = next(item for item in handler[1:] if item.opname.startswith(ends))
    return handler[1].opname == "POP_TOP" or end.opname.startswith("CHECK_")


@functools.lru_cache(maxsize=4096)
def caught_offsets(code: CodeType) -> frozenset[int]:
    """Return the offsets of the instructions whose exceptions an ``except`` clause of the same function may catch."""
    bytecode = dis.Bytecode(code)
    entries = getattr(bytecode, "exception_entries", None)
    if entries == []:
        return frozenset()
    instructions = list(bytecode)
    if entries is None:
        ranges = [(item.offset, item.argval, item.argval) for item in instructions if item.opname == "SETUP_FINALLY"]
    else:
        ranges = [(entry.start, entry.end, entry.target) for entry in entries]
    position = {instruction.offset: index for index, instruction in enumerate(instructions)}

    def catches(target: int, depth: int = 0) -> bool:
        if _is_except_clause(instructions[position[target] :]):
            return True
        outer = [onward for start, end, onward in ranges if start <= target < end and onward != target]
        return depth < len(ranges) and any(catches(onward, depth + 1) for onward in outer)

    return frozenset(offset for start, end, target in ranges if catches(target) for offset in range(start, end, 2))
