"""Runs transformers' expert modules.

Those that its `use_experts_implementation` decorates declare what they compute, for its own kernels' sake: by four
flags, by `_apply_gate`, and by `act_fn`. transformers is optional, so its functions are known by their names.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from warpgemm._convert.fusion import guards
from warpgemm._convert.fusion.bytecode import UnfollowableError
from warpgemm._convert.fusion.formulas import home_of, identify, is_elementwise
from warpgemm._convert.fusion.guards import Binding, Guard
from warpgemm._convert.fusion.recording import Recording
from warpgemm._convert.fusion.signatures import Signature
from warpgemm._convert.fusion.tracing import Trace, UnfollowableChildError
from warpgemm._convert.subclasses import original_class
from warpgemm._experts.functional import grouped_linear, moe
from warpgemm._linear.functional import has_subclass, is_exporting_to_onnx
from warpgemm._linear.layers import base_of, has_global_hooks
from warpgemm._packed.modules import QuantizedLinear
from warpgemm._runtime import modes
from warpgemm._runtime.parity import costs_speed, product_dtype

# ruff: noqa: ANN401 - modules of another library

_HOME = "transformers.integrations.moe"
_DEFAULT_IMPLEMENTATIONS = (None, "eager", "grouped_mm", "batched_mm")
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")

_packed_experts = torch.ops.warpgemm._packed_experts.default

# For `report`: the modules whose latest call ran the original code because of its arguments.
refused_calls: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_experts(module: nn.Module) -> bool:
    """Whether it is such a module, converted or not."""
    forward = getattr(original_class(module), "forward", None)
    return home_of(forward) == _HOME and all(flag in vars(module) for flag in _FLAGS)


def weight_names(module: Any) -> tuple[str, str]:
    """Of its two layers."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_packed(module: Any) -> bool:
    """Whether `convert` has put a quantized layer in the place of each weight."""
    return "_warpgemm_expert_count" in vars(module)


def packing_fault(module: Any) -> str | None:
    """Why packed experts cannot run, if they cannot. Their layers only store the weights, and are never called."""
    if not is_packed(module) or all(isinstance(getattr(module, one), QuantizedLinear) for one in weight_names(module)):
        return None
    return (
        "quantized experts take no adapters, but one of their layers is wrapped or replaced. Give peft "
        r"exclude_modules=r'.*\.experts\..*', or leave the experts dense with convert's filter"
    )


def dense_weight(module: Any, name: str) -> Tensor:
    """As the original module keeps it."""
    weight: Tensor = getattr(module, name)
    if is_packed(module):
        weight = base_of(weight).weight._dense().unflatten(0, (module._warpgemm_expert_count, -1))
    return weight


def has_usual_form(module: Any) -> bool:
    """Whether each expert is `down(act_fn(gate(x)) * up(x))`, with the layout that `moe` takes."""
    is_usual = module.has_gate and module.is_concatenated and not (module.has_bias or module.is_transposed)
    gate = type(module)._apply_gate
    is_default = "_apply_gate" not in vars(module) and home_of(gate) == _HOME and gate.__name__ == "_default_apply_gate"
    return bool(is_usual) and is_default


def _activate(self: Any, x: Tensor) -> Any:
    return self.act_fn(x)


def _grouped(module: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """For any form: two grouped products, with the module's own code between them."""
    layers = [
        (weight.mT if module.is_transposed else weight, getattr(module, f"{name}_bias") if module.has_bias else None)
        for name in weight_names(module)
        for weight in [dense_weight(module, name)]
    ]
    experts = layers[0][0].shape[0]
    is_routed = (index >= 0) & (index < experts)
    keys, pairs = index.where(is_routed, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(
        keys, torch.arange(experts, device=keys.device, dtype=keys.dtype), out_int32=True, right=True
    )
    hidden = grouped_linear(
        x.to(product_dtype(layers[0][0]))[pairs // index.shape[1]], layers[0][0], ends, layers[0][1]
    )
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    results = grouped_linear(hidden, layers[1][0], ends, layers[1][1])[pairs.argsort()].unflatten(0, index.shape)
    return torch.sum(results * weights.where(is_routed, 0).unsqueeze(2), 1)


def _packed(module: Any, x: Tensor, index: Tensor, weights: Tensor, activation: str) -> Tensor:
    first, down = module.gate_up_proj.weight, module.down_proj.weight
    tensors = (x, index, weights, *first._tensors(), *down._tensors())
    form = (module._warpgemm_expert_count, *first._arguments()[1:], activation)
    orders = {"first_order": first._plain_order(), "down_order": down._plain_order()}
    result: Tensor = _packed_experts(*tensors, *form, **modes.keywords, **orders)
    return result


@dataclass(frozen=True)
class Experts:
    """How the modules of one class run. `activation` names `act_fn`, if it can be fused, while the guards hold."""

    original: Any
    forward: Any
    signature: Signature
    force: bool
    activation: str | None = None
    guards: tuple[Guard, ...] = ()
    bindings: tuple[Binding, ...] = ()

    @classmethod
    def of(cls, module: nn.Module, force: bool) -> "Experts":
        """It traces `act_fn`."""
        original: Any = original_class(module)
        plain = cls(original, original.forward, Signature.of(original.forward.__wrapped__), force)
        recording = Recording({})
        try:
            trace = Trace(recording, module, _activate, module.training, False, ())  # type: ignore[arg-type]
        except (UnfollowableError, UnfollowableChildError):
            return plain
        _, x, *others, output = recording.graph.nodes
        formula = [node for node in others if is_elementwise(node) and not node.meta.get("is_metadata")]
        inputs = {one for node in formula for one in node.all_input_nodes}
        if not formula or output.args != (formula[-1],) or not inputs <= {x, *formula}:
            return plain
        checks = guards.in_order(trace.guards, trace.objects), tuple(dict.fromkeys(trace.bindings))
        return cls(original, plain.forward, plain.signature, force, identify(x, formula), *checks)

    def is_fused(self, module: nn.Module) -> bool:
        """Whether `moe` computes all that a call would now. Otherwise the grouped products run."""
        return (
            self.activation is not None
            and has_usual_form(module)
            and guards.first_failed(module, self.guards) is None
            and guards.first_rebound(self.bindings) is None
            and not has_global_hooks()
        )

    def obstacle(self, module: Any, is_gathered: bool = False) -> str | None:
        """Why the original must run now, if it must. It cannot on packed weights. FSDP gathers sharded ones."""
        if is_packed(module):
            return None
        if self.original.forward is not self.forward:
            return "its class's forward has changed since convert; convert again"
        if (chosen := module.config._experts_implementation) not in _DEFAULT_IMPLEMENTATIONS:
            return f"its configuration asks for the implementation {chosen!r}"
        weights = [getattr(module, name) for name in weight_names(module)]
        if (has_subclass(*weights) and not is_gathered) or not all(
            weight.is_floating_point() and weight.itemsize > 1 for weight in weights
        ):
            return "its weights are sharded, quantized by another library, or of a tensor subclass"
        if not (self.force or modes.keywords) and costs_speed(weights[0], is_fused=True):
            return "our ops are not measured to be as fast as PyTorch's for its dtype on its device"
        return None

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What its `forward` returns."""
        if is_exporting_to_onnx() or self.obstacle(module):
            return self.original.forward(module, *args, **kwargs)
        if fault := packing_fault(module):
            raise TypeError(f"warpgemm: {fault}")
        inputs = self.signature.bind(args, kwargs) or ()
        is_usual = (
            len(inputs) == 3
            and all(isinstance(one, Tensor) and one.dim() == 2 for one in inputs)
            and not has_subclass(*inputs)
        )
        if not torch.compiler.is_compiling():
            refused_calls.discard(module) if is_usual else refused_calls.add(module)
        if not is_usual:
            if is_packed(module):
                raise TypeError("warpgemm: quantized experts take three plain matrices: tokens, indices and weights")
            return self.original.forward(module, *args, **kwargs)

        x, index, weights = inputs
        if not self.is_fused(module):
            result = _grouped(module, x, index, weights)
        elif is_packed(module):
            result = _packed(module, x, index, weights, str(self.activation))
        else:
            first, down = module.gate_up_proj, module.down_proj
            result = moe(x.to(product_dtype(down)), index, weights, first, None, down, activation=self.activation)
        return result.to(x.dtype)
