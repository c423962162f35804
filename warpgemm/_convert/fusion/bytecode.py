"""Reads from a function's code what no symbol would see it do."""

import dis
import enum
import functools
import inspect
import itertools
import types
from typing import Any

import torch

# ruff: noqa: ANN401 - traced code passes anything

# By the start of their names, which vary with Python's version.
_REFUSED_INSTRUCTIONS = {
    "stores a value": ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"),
    "has a `with`, a `try` or a `match`": ("PUSH_EXC_INFO", "SETUP_", "MATCH_"),
    "defines a function or imports a module": ("MAKE_FUNCTION", "IMPORT_"),
}

TENSOR_FLAGS = ("is_cuda", "requires_grad")  # the only attributes whose symbols stand for True or False


class UnfollowableError(Exception):
    """The code does something that a graph cannot hold. The message follows "it"."""


def is_literal(value: Any) -> bool:
    """Whether a graph can hold it as it is."""
    if type(value) is tuple:
        return all(map(is_literal, value))
    return type(value) in (type(None), bool, int, float, str, torch.dtype) or isinstance(value, enum.Enum)


@functools.lru_cache(maxsize=4096)
def instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    """Cached, since a model repeats its classes."""
    return list(dis.get_instructions(code))


def check_code(function: Any) -> None:
    """Raises unless running the function on symbols shows all that it does."""
    if not inspect.isfunction(function) or function.__closure__:
        raise UnfollowableError("is decorated, or uses `super` or a closure")
    if not is_literal((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())):
        raise UnfollowableError("has a default argument that is not a constant")
    if special := [name for name in function.__code__.co_names if name.startswith("__")]:
        raise UnfollowableError(f"uses {special[0]}")
    for reason, starts in _REFUSED_INSTRUCTIONS.items():
        if any(instruction.opname.startswith(starts) for instruction in instructions_of(function.__code__)):
            raise UnfollowableError(reason)


def _names(instruction: dis.Instruction) -> tuple[Any, ...]:
    """Newer Pythons load or store two variables at once."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _keeps_argument_or_named_value(code: types.CodeType, name: str) -> bool:
    """Whether that variable is a parameter, to which the code assigns nothing but attributes and constants."""
    return name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] and all(
        last.opname in ("LOAD_ATTR", "LOAD_CONST") and one.opname == "STORE_FAST" and not one.is_jump_target
        for last, one in itertools.pairwise(instructions_of(code))
        if "STORE_FAST" in one.opname and name in _names(one)
    )


@functools.lru_cache(maxsize=4096)
def tests_for_none(code: types.CodeType) -> frozenset[str | None]:
    """The parameters that the code tests for None, and None itself if it so tests a computed value.

    No symbol can intercept `is`, so any other such test raises. Globals and attributes may be tested for any constant,
    because the tracer gives the code their real values.
    """
    found: set[str | None] = set()
    instructions = [one for one in instructions_of(code) if one.opname != "EXTENDED_ARG"]
    for before, last, test in zip([instructions[0], *instructions], instructions, instructions[1:], strict=False):
        if test.opname == "IS_OP":
            if last.opname != "LOAD_CONST" or test.is_jump_target:  # two symbols may stand for one object
                raise UnfollowableError("compares two objects with `is`")
            constant, operand, follower = last.argval, before, last
        elif test.opname.endswith("_NONE"):
            constant, operand, follower = None, last, test
        else:
            continue
        is_named = operand.opname in ("LOAD_ATTR", "LOAD_GLOBAL") and operand.argval not in TENSOR_FLAGS
        if not is_named or follower.is_jump_target:
            if constant is not None:
                raise UnfollowableError(f"tests a computed value with `is {constant}`")
            name = _names(operand)[-1] if operand.opname.startswith("LOAD_FAST") and not follower.is_jump_target else ""
            found.add(name if _keeps_argument_or_named_value(code, name) else None)
    return frozenset(found)


def reads_variable(code: types.CodeType, name: str) -> bool:
    """Whether the code loads that local variable."""
    return any("LOAD_FAST" in one.opname and name in _names(one) for one in instructions_of(code))


def only_passes_on(code: types.CodeType, name: str) -> bool:
    """Whether the code does nothing with that dictionary but write `**name` as the last argument of calls."""
    instructions = instructions_of(code)
    return all(
        one.opname.startswith("LOAD_FAST") and (merge.opname, call.opname) == ("DICT_MERGE", "CALL_FUNCTION_EX")
        for one, merge, call in zip(instructions, instructions[1:], [*instructions[2:], instructions[-1]], strict=False)
        if ("FAST" in one.opname or "CELL" in one.opname) and name in _names(one)
    )


def _remaining(frame: types.FrameType) -> list[dis.Instruction]:
    """From the instruction that the frame is running."""
    return [one for one in instructions_of(frame.f_code) if one.offset >= frame.f_lasti]


def is_calling_method(frame: types.FrameType) -> bool:
    """Whether the attribute that the frame is reading is about to be called, and so will be used in no other way."""
    running = _remaining(frame)[0]
    return running.opname == "LOAD_METHOD" or (running.opname == "LOAD_ATTR" and "NULL" in running.argrepr)


def unpacked_count(frame: types.FrameType) -> int | None:
    """The number of targets, if the frame is running `a, b = value`."""
    running = _remaining(frame)[0]
    return running.arg if running.opname == "UNPACK_SEQUENCE" else None


def _always_raises(code: types.CodeType, offset: int) -> bool:
    """Whether no `return` can be reached from there."""
    successors = {}
    for one, following in itertools.pairwise([*instructions_of(code), None]):
        assert one is not None
        if one.opname.startswith("RETURN"):
            successors[one.offset] = [-1]
        elif one.opname != "RAISE_VARARGS":
            jumps = [one.argval] if one.opcode in (*dis.hasjrel, *dis.hasjabs) else []
            goes_on = following is not None and not (one.opname.startswith("JUMP") and "IF" not in one.opname)
            successors[one.offset] = [*jumps, following.offset] if following and goes_on else jumps
    reached = [offset]
    for known in reached:  # grows as it goes
        reached += [next_one for next_one in successors.get(known, ()) if next_one not in reached]
    return -1 not in reached


def required_truth(frame: types.FrameType) -> bool | None:
    """If the frame is testing the condition of an `assert`, or of an `if` that only raises: the value that goes on."""
    preparations = ("COMPARE_OP", "TO_BOOL", "EXTENDED_ARG")  # newer Pythons convert to bool before the jump
    jump, *rest = itertools.dropwhile(lambda one: one.opname in preparations, _remaining(frame))
    if "IF_TRUE" not in jump.opname and "IF_FALSE" not in jump.opname:
        return None
    jumps_on = "IF_TRUE" in jump.opname
    if _always_raises(frame.f_code, jump.argval):
        return not jumps_on
    return jumps_on if _always_raises(frame.f_code, rest[0].offset) else None
