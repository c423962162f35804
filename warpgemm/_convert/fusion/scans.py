"""Searches code that is never traced for what it may do: assign to a name, multiply matrices, or read a weight."""

import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any

from warpgemm._convert.fusion.bytecode import instructions_of

Codes = list[types.CodeType]

PRODUCTS = frozenset(
    {
        "linear",
        "bilinear",
        "matmul",
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "einsum",
        "tensordot",
        "grouped_mm",
        "_grouped_mm",
    }
)
_METADATA = ("dtype", "device", "shape", "size")


def _is_library(function: types.FunctionType) -> bool:
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package in ("torch", "warpgemm") or package in sys.stdlib_module_names


def codes_of(members: Iterable[Any], with_helpers: bool = False) -> Codes:
    """The code of the functions among `members`, except constructors.

    `with_helpers` adds, recursively, the global functions that they name, except PyTorch's, Python's and ours.
    """
    found: dict[types.FunctionType, None] = {}
    pending = list(members)
    while pending:
        member = pending.pop()
        function = inspect.unwrap(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
        function = getattr(function, "__func__", function)
        if not inspect.isfunction(function) or function in found or function.__name__ == "__init__":
            continue
        found[function] = None
        names = function.__code__.co_names if with_helpers else ()
        named = [function.__globals__.get(name) for name in names]
        named += [vars(module).get(name) for module in named if inspect.ismodule(module) for name in names]
        pending += [one for one in named if inspect.isfunction(one) and not _is_library(one)]
    return [function.__code__ for function in found]


@functools.lru_cache(maxsize=4096)
def _stored_by(code: types.CodeType) -> frozenset[str]:
    names = {one.argval for one in instructions_of(code) if one.opname in ("STORE_ATTR", "STORE_GLOBAL")}
    if {"setattr", "register_buffer", "globals"} & set(code.co_names):
        names.update(constant for constant in code.co_consts if isinstance(constant, str))
    return frozenset(names).union(*(_stored_by(inner) for inner in code.co_consts if inspect.iscode(inner)))


def stored_names(codes: Codes) -> set[str]:
    """The globals, and the attributes of any object, that the code assigns to."""
    return {name for code in codes for name in _stored_by(code)}


def multiplies_matrices(codes: Codes) -> bool:
    """Whether the code has a matrix product of its own."""
    codes = [*codes, *(inner for code in codes for inner in code.co_consts if inspect.iscode(inner))]
    instructions = (one for code in codes for one in instructions_of(code))
    operators = (one.argrepr == "@" or "MATRIX_MULTIPLY" in one.opname for one in instructions)
    return any(PRODUCTS.intersection(code.co_names) for code in codes) or any(operators)


def _attributes_read_from(codes: Codes, name: str) -> set[str | None]:
    """For each read of the attribute `name`, the attribute that is read from it next, or None if it is used whole."""
    return {
        following.argval if following.opname == "LOAD_ATTR" else None
        for code in codes
        for one, following in itertools.pairwise(instructions_of(code))
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD") and one.argval == name
    }


def reads_a_weight(codes: Codes) -> bool:
    """Whether the code uses the elements of some module's `weight`."""
    return bool(_attributes_read_from(codes, "weight").difference(_METADATA))


def only_reads_weight(codes: Codes, child: str) -> bool:
    """Whether the code reads `child.weight`, and never calls that child."""
    attributes = _attributes_read_from(codes, child)
    return "weight" in attributes and attributes <= {"weight", "bias"}
