"""Finds the model's parameter for each stored weight, by transformers' own renamings, and fills it."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as conversions

from warpgemm._checkpoints.files import Files, StoredWeight
from warpgemm._experts.modules import is_experts
from warpgemm._linear.layers import is_conv1d
from warpgemm._packed import quantization
from warpgemm._packed.weight import PackedWeight

# ruff: noqa: ANN401 - transformers' objects


@dataclass
class Target:
    """A parameter that we load ourselves: a layer's weight, or one of an expert module's two."""

    key: str
    module: Any
    parameter: nn.Parameter  # on the meta device
    dtype: torch.dtype  # that it would be loaded in: some models keep a few layers in fp32
    # The stored weights' names. An expert's are under its number, and the place of its gate or its up projection.
    names: dict[tuple[int, int], str] = field(default_factory=dict)
    parts_of_expert: int = 0  # unless one name stands for all of it

    @property
    def attribute(self) -> str:
        """In its module."""
        return self.key.rpartition(".")[2]

    def set_aside(self, values_bytes: int, other_bytes: int) -> None:
        """Hides the parameter from transformers' loader, which gives buffers of its future size a device instead."""
        vars(self.module)[self.attribute] = self.module._parameters.pop(self.attribute)
        for name, size in zip(self._placeholders(), (values_bytes, other_bytes), strict=True):
            self.module.register_buffer(name, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)

    def put_back(self) -> Tensor:
        """Returns the bytes that were allocated for its values."""
        self.module._parameters[self.attribute] = vars(self.module).pop(self.attribute)
        room: Tensor = getattr(self.module, self._placeholders()[0])
        for name in self._placeholders():
            delattr(self.module, name)
        return room

    def _placeholders(self) -> tuple[str, str]:
        return f"_warpgemm_{self.attribute}_values", f"_warpgemm_{self.attribute}_others"

    def stored(self, files: Files, device: torch.device, is_whole: bool) -> Iterator[StoredWeight]:
        """Its parts, in the order of their rows. With `is_whole`, a stack of experts is stored as one matrix."""
        shape = self.parameter.shape[::-1] if is_conv1d(self.module) else self.parameter.shape
        (*stack, rows, columns), dtype, first = shape, self.dtype, next(iter(self.names.values()))
        if not stack or (is_whole and not self.parts_of_expert):
            yield StoredWeight(files, first, (self.parameter.numel() // max(columns, 1), columns), dtype, device)
        elif not self.parts_of_expert:
            if (found := files.shape(first)[:1] if first in files.keys else None) not in (None, (stack[0],)):
                raise files.error(first, f"has {list(found or ())} experts, but the model has {stack[0]}")
            yield from (
                StoredWeight(files, first, (rows, columns), dtype, device, expert) for expert in range(stack[0])
            )
        else:
            places = [(expert, part) for expert in range(stack[0]) for part in range(self.parts_of_expert)]
            if wrong := sorted(set(places) ^ self.names.keys()):
                cause = f"of {self.key} is missing, or is not stored like the others, or is one too many"
                raise files.error(f"expert {wrong[0][0]}", cause)
            for place in places:
                yield StoredWeight(files, self.names[place], (rows // self.parts_of_expert, columns), dtype, device)

    def joined(self, parts: list[PackedWeight], files: Files) -> PackedWeight:
        """Of the weights that `stored` stands for."""
        if len(parts) == 1:
            return parts[0]
        if len({part._arguments() for part in parts}) > 1:
            raise files.error(self.key, "has experts of different schemes or group sizes, but they must share a kernel")
        try:
            weight = quantization.stacked(parts)
        except ValueError as error:
            raise files.error(self.key, f"cannot be loaded: {error}") from None
        if any(part._order is not None for part in parts):
            usual = torch.arange(weight.shape[1], dtype=torch.int32, device=weight.device)[None]
            orders = torch.cat([usual if part._order is None else part._order for part in parts])
            orders = orders.unflatten(0, (len(self.parameter), -1))
            if not orders.eq(orders[:, :1]).all():
                raise files.error(
                    self.key, "has an expert whose gate and up projections order their columns differently"
                )
            weight._order = orders[:, 0].contiguous()
        return weight


def _stacks_experts(converter: Any) -> bool:
    """Whether it only stacks the experts' matrices, and then puts the gate's rows before the up projection's."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    stacking = (conversions.MergeModulelist, 0)
    return steps in ([stacking], [stacking, (conversions.Concatenate, 1)]) and len(converter.target_patterns) == 1


def find_targets(
    model: Any, transforms: list[Any], names: Collection[str], on_rearranged: Callable[[str], None]
) -> list[Target]:
    """For those of the stored weights that the model has. Those that must be cut or turned go to `on_rearranged`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    dtypes = model._get_dtype_plan(model.config.dtype)
    renamings = [one for one in transforms if isinstance(one, conversions.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, conversions.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def renamed(name: str) -> tuple[str, str]:
        """As in the original format; or else it has the model's own name, or that of a stack of experts."""
        attempts = [(name, renamings, converters), (name, [], []), (name.removesuffix(".weight"), renamings, [])]
        for source, own_renamings, own_converters in attempts:
            key, pattern = conversions.rename_source_key(
                source, own_renamings, own_converters, model.base_model_prefix, parameters
            )
            if key in parameters:
                return key, pattern or ""
        return "", ""

    targets: dict[str, Target] = {}
    for name in sorted(names, key=conversions.dot_natural_key):
        key, pattern = renamed(name)
        if not key:
            continue
        module, converter = model.get_submodule(key.rpartition(".")[0]), by_pattern.get(pattern)
        if converter is not None and not (is_experts(module) and _stacks_experts(converter)):
            on_rearranged(name)
            continue
        dtype = next(
            (dtype for glob, dtype in dtypes.items() if re.search(glob.replace("*", ".*"), key)), parameters[key].dtype
        )
        target = targets.setdefault(key, Target(key, module, parameters[key], dtype))
        if converter is None:
            target.names[0, 0] = name
        else:
            target.parts_of_expert = len(converter.source_patterns)
            target.names[int(re.findall(r"\.(\d+)\.", name)[-1]), converter.source_patterns.index(pattern)] = name
    return list(targets.values())
