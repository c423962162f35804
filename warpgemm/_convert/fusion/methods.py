"""Chooses, at each call of a module's method, between its fused programs and its original code."""

import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from warpgemm._convert.fusion import guards
from warpgemm._convert.fusion.guards import Binding, Guard, Path
from warpgemm._convert.fusion.recording import AssumptionError
from warpgemm._convert.fusion.signatures import Signature
from warpgemm._convert.fusion.steps import refusals
from warpgemm._linear.functional import has_subclass, is_exporting_to_onnx
from warpgemm._linear.layers import base_of, has_global_hooks
from warpgemm._runtime import modes
from warpgemm._runtime.parity import costs_speed, is_autocasting
from warpgemm._runtime.recomputation import has_memory_budget

# ruff: noqa: ANN401 - a method's arguments may be anything

# For `report`: the modules whose latest call stayed unfused because of its arguments, with the reason.
unfused_calls: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
# Likewise those whose latest call was fused but for some steps.
unfused_steps: weakref.WeakKeyDictionary[nn.Module, list[str]] = weakref.WeakKeyDictionary()


def _weight_at(module: nn.Module, path: Path) -> Tensor:
    for name in path:
        module = getattr(module, name)
    weight: Tensor = base_of(module).weight
    return weight


@dataclass(frozen=True)
class Program:
    """A method's code with its fusions, which may stand for it while its guards hold."""

    source: str
    guards: tuple[Guard, ...]
    bindings: tuple[Binding, ...]
    formulas: tuple[str, ...]  # of the fusions, for people
    layers: tuple[Path, ...]  # that are fused
    norms: tuple[Path, ...]  # children, likewise
    of_one_dtype: tuple[Path, ...]  # layers, fused or not, that must share a dtype; if any, autocast must be off
    run: Callable[..., Any] = field(compare=False)

    def suits(self, module: nn.Module) -> bool:
        """Whether its guards hold."""
        return guards.first_failed(module, self.guards) is None

    def members(self) -> set[Path]:
        """The fused layers, and the modules that they lie in."""
        return {layer[:end] for layer in self.layers for end in range(len(layer) + 1)}

    def obstacle(self, module: nn.Module, force: bool, x: Any) -> str | None:
        """Why the original must run now, if it must. The guards are taken to hold.

        Without layers, the first argument `x` stands for a weight. It may be anything, since each step checks its own.
        """
        weight = _weight_at(module, self.layers[0]) if self.layers else x
        if (name := guards.first_rebound(self.bindings)) is not None:
            return f"{name} has changed since convert; convert again"
        if has_global_hooks():
            return "a global module hook is set"
        if self.layers and not weight.dtype.is_floating_point:
            return "its weights are not real floats"
        for path in self.of_one_dtype:
            if _weight_at(module, path).dtype != weight.dtype or is_autocasting(weight):
                return "autocast or a mix of dtypes would change what it computes"
        if not (force or modes.keywords) and costs_speed(weight, is_fused=True):
            return "our ops are not measured to be as fast as PyTorch's for its dtype on its device"
        return None


@dataclass(frozen=True)
class Method:
    """A method of `original`, with a program for each of the training modes in which it fuses something."""

    original: type
    name: str
    function: types.FunctionType
    signature: Signature
    orders: tuple[tuple[Program, ...], tuple[Program, ...]]  # in which they are tried: in eval mode, and in training
    force: bool
    limit: str  # what a call must do to be fused, for people; or empty
    # Eager calls' own orders, by the training mode, in which a program that has run comes before its equals.
    _recent: dict[bool, tuple[Program, ...]] = field(default_factory=dict, compare=False)

    @property
    def programs(self) -> tuple[Program, ...]:
        """All of them."""
        return self.orders[0]

    def serves(self, module: nn.Module) -> bool:
        """Whether every program would run for this module, in the right training mode."""
        return getattr(self.original, self.name) is self.function and all(
            guards.first_rebound(program.bindings) is None and guards.hold_in_some_mode(module, program.guards)
            for program in self.programs
        )

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the method returns."""
        function, is_compiling = getattr(self.original, self.name), torch.compiler.is_compiling()
        if function is not self.function or is_exporting_to_onnx() or (is_compiling and has_memory_budget()):
            return function(module, *args, **kwargs)

        inputs, reason = self.signature.bind(args, kwargs), None
        if inputs is None:
            reason = "passed arguments that the method does not name"
        elif not _are_ordinary(inputs):
            reason = "passed a nested tensor or a tensor subclass"
        else:
            first = inputs[0] if inputs else None
            order = self.orders[1 if module.training else 0]
            order = order if is_compiling else self._recent.get(module.training, order)
            for program in order:
                if program.suits(module) and program.obstacle(module, self.force, first) is None:
                    outer_refusals = 0 if is_compiling else len(refusals)
                    try:
                        result = program.run(None, module, *inputs)
                    except AssumptionError:
                        reason = "passed an argument, or took a branch, that could not be followed"
                        continue
                    if not is_compiling:
                        _note_fused_call(module, outer_refusals)
                    if not is_compiling and reason is not None:
                        self._recent[module.training] = _preferring(program, order)
                    return result
        if reason is not None and not is_compiling:
            unfused_calls[module] = reason
        return function(module, *args, **kwargs)


def _preferring(program: Program, order: tuple[Program, ...]) -> tuple[Program, ...]:
    """Moves it ahead of the programs before it that fuse the same, as those for calls with and without a cache do."""
    place = end = next(number for number, one in enumerate(order) if one is program)
    while place > 0 and order[place - 1].formulas == program.formulas:
        place -= 1
    return *order[:place], program, *order[place:end], *order[end + 1 :]


def _note_fused_call(module: nn.Module, outer_refusals: int) -> None:
    if unfused_calls.data or unfused_steps.data:  # type: ignore[attr-defined]
        unfused_calls.pop(module, None)
        unfused_steps.pop(module, None)
    if len(refusals) > outer_refusals:
        unfused_steps[module] = refusals[outer_refusals:]
        del refusals[outer_refusals:]


def _are_ordinary(inputs: tuple[Any, ...]) -> bool:
    for x in inputs:
        if x.is_nested if isinstance(x, Tensor) else isinstance(x, fx.Proxy):
            return False
    return not has_subclass(*inputs)
