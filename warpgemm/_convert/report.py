"""Says what `convert` has made of each layer and block of a model, as the model stands now."""

import contextlib
import inspect
from collections import Counter
from typing import Any

import torch
from torch import nn

from warpgemm import _C
from warpgemm._convert import coverage
from warpgemm._convert.conversion import check_model
from warpgemm._convert.fusion import guards
from warpgemm._convert.fusion.methods import Method, Program, unfused_calls, unfused_steps
from warpgemm._convert.fusion.norms import may_be_norm
from warpgemm._convert.fusion.programs import fused_methods
from warpgemm._convert.packing import adapter_modules, reasons_to_stay_dense, why_experts_stay_dense
from warpgemm._convert.report_text import Line, table
from warpgemm._convert.wrappers import autocasts_of, calls_its_classes_forward, execution_device
from warpgemm._converted import experts_of, is_forced, methods_of
from warpgemm._experts import modules as experts
from warpgemm._linear.functional import explain
from warpgemm._linear.layers import base_of, has_adapters, has_global_hooks, is_conv1d, is_layer, is_plain, is_unhooked
from warpgemm._linear.modules import FusedLinear, Linear
from warpgemm._lora.layers import adapters_obstacle
from warpgemm._loss import models
from warpgemm._mlp.modules import MLP, GatedMLP
from warpgemm._packed.modules import PackedLinear, QuantizedLinear
from warpgemm._runtime import modes
from warpgemm._runtime.parity import is_at_parity, product_dtype

# ruff: noqa: ANN401 - modules of other libraries

_FUSED, _CONVERTED, _LEFT = "fused", "converted", "left"
_FAST_PATH = "in eval mode PyTorch's fast path multiplies instead, unless gradients are recorded"
_AROUND_ATEN = "ATen runs the product, and our passes the rest: "
_LARGE_SHARE = 0.01  # of the weights, from which one that we do not serve gets a line
_MOST_FORMULAS = 6
_LARGE_VOCABULARY = 4096  # from which the logits are a model's largest activation


def _is_plain_when_gathered(layer: Any, _expected: None = None) -> bool:
    """Stands in for `guards.is_fusable` under FSDP, which gives a layer its whole weight for the length of a call."""
    return is_plain(layer) or (
        is_layer(layer) and all(map(is_unhooked, layer.modules())) and _is_sharded(base_of(layer))
    )


def _is_sharded(layer: nn.Module) -> bool:
    return coverage.is_distributed(layer._parameters.get("weight"))


def _change(module: nn.Module, program: Program, index: int) -> str:
    """How a guard has ceased to hold."""
    path = guards.path_of(program.guards, index)
    value: Any = module
    for name in path:
        value = getattr(value, name, None)
    where = ".".join(path).removesuffix("_modules").rstrip(".") or "its list of modules"
    if isinstance(value, nn.Module) and not is_unhooked(value):
        return f"{where} has a hook, or a forward of its own"
    if program.guards[index].test is guards.is_fusable:
        return f"{where}, of class {type(value).__name__}, does more than a plain layer or a plain LoRA adapter"
    if path[-1] == "training":
        return "it fuses nothing in this mix of train and eval modes"
    return f"{where} has changed since convert; convert again"


def _running(module: nn.Module, method: Method, is_under_fsdp: bool, like: Any) -> Program | str:
    """The program that a call would run, or why there is none. `like` stands for a parameterless module's input."""
    if getattr(method.original, method.name) is not method.function:
        return f"its class's {method.name} has changed since convert; convert again"
    if method.name == "forward" and not calls_its_classes_forward(module):
        return coverage.OWN_FORWARD
    if module in unfused_calls:
        return f"its latest call {unfused_calls[module]}"
    reasons = []
    for program in method.orders[module.training]:
        tests: dict[guards.Test, guards.Test] = {guards.is_fusable: _is_plain_when_gathered} if is_under_fsdp else {}
        assumed = tuple(guard._replace(test=tests.get(guard.test, guard.test)) for guard in program.guards)
        if (broken := guards.first_failed(module, assumed)) is None:
            return program.obstacle(module, method.force, next(module.parameters(), like)) or program
        reasons.append((broken, _change(module, program, broken)))
    return max(reasons)[1]


def _why_no_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why our ops would run no kernel of ours on a GPU, not even a pass."""
    if device.type != "cuda":
        return None
    operand = torch.empty(64, 64, device=device, dtype=dtype)
    try:
        plan = explain(operand, operand)
    except (TypeError, ValueError) as error:
        return str(error)
    return None if plan.kernel or plan.reason.startswith(_AROUND_ATEN) else plan.reason


def _routes(device: torch.device, dtype: torch.dtype) -> tuple[list[int], str]:
    """The bands of rows in which ATen multiplies a layer on that GPU, and why."""
    weight, reason = torch.empty(64, 64, device=device, dtype=dtype), ""
    bands: list[int] = []
    for band, rows in enumerate([*_C._BAND_ROWS, 2 * _C._BAND_ROWS[-1]]):
        with contextlib.suppress(TypeError, ValueError):  # a refusal has a line of its own
            if (plan := explain(weight.new_empty(rows, 64), weight)).reason.startswith(_AROUND_ATEN):
                bands, reason = [*bands, band], plan.reason.removeprefix(_AROUND_ATEN)
    return bands, reason


def _route_remark(device: torch.device, dtype: torch.dtype) -> str:
    bands, reason = _routes(device, dtype)
    if not bands:
        return f"On {device}, the {dtype} layers multiply on our kernels."
    edges = [0, *_C._BAND_ROWS]
    spans = [f"{edges[b] + 1} to {edges[b + 1]}" if b + 1 < len(edges) else f"over {edges[b]}" for b in bands]
    which = "" if len(bands) == len(edges) else f" of {', '.join(spans)} rows"
    return f"On {device}, the {dtype} products{which} are PyTorch's, with our passes around them: {reason}."


def _might_be_block(module: nn.Module) -> bool:
    has_forward = inspect.getattr_static(type(module), "forward") is not nn.Module.forward
    is_called_norm = "Norm" in type(module).__name__ and may_be_norm(module)
    return has_forward and not is_layer(module) and (is_called_norm or any(map(is_layer, module.children())))


def _packing_of(layer: Any) -> str:
    if layer._scheme == "sparse":
        return "2:4 sparse"
    return f"quantized to {layer._scheme}" + ("" if layer.weight._order is None else "; a pass reorders its input")


class _Survey:
    """Visits a model from the outside in, in the precision and on the device in which each module will run."""

    def __init__(self, model: nn.Module) -> None:
        self.lines: list[Line] = []
        # The devices and dtypes of the layers that we serve. The dtype is None for packed layers and for experts.
        self.places: set[tuple[torch.device, torch.dtype | None]] = set()
        self._seen: set[nn.Module] = set()
        self._in_fusion: set[nn.Module] = set()  # that an outer module runs
        self._bypassed: dict[nn.Module, str] = {}
        self._adapters = {inner for module in model.modules() for inner in adapter_modules(module)}
        self._first_parameter = next(model.parameters(), None)
        self._language_models = models.language_models(model)
        self._scheme = next((module._scheme for module in model.modules() if isinstance(module, PackedLinear)), None)
        self._dense = reasons_to_stay_dense(model) if self._scheme else {}

        # The number of elements of each weight, by the identity of its parameter or of its packed layer.
        self._sizes = {id(parameter): parameter.numel() for parameter in model.parameters()}
        self._served: set[int] = set()
        self._looked_up: set[int] = set()
        self._unserved: dict[str, int] = {}  # the matrices of other modules than layers, by the module's name
        self._multiplying: set[str] = set()  # those of them that are matrix products
        self._visit(model, "", None, False)

    def shares(self) -> tuple[float, float]:
        """Of all weights: those that our ops multiply by, and those that are only looked up."""
        total = max(sum(self._sizes.values()), 1)
        served, looked_up = (
            sum(self._sizes.get(key, 0) for key in keys) for keys in (self._served, self._looked_up - self._served)
        )
        return served / total, looked_up / total

    def unserved_lines(self) -> list[Line]:
        """Repeated modules count together."""
        total, sizes = max(sum(self._sizes.values()), 1), Counter[str]()
        kinds = {name: "".join(c for c in name if not c.isdecimal()) for name in self._unserved}
        for name, size in self._unserved.items():
            sizes[kinds[name]] += size
        return [
            Line(name, _LEFT, f"its own weights, {sizes[kind] / total:.1%} of the model's, are in no linear layer")
            for name, kind in kinds.items()
            if sizes[kind] >= _LARGE_SHARE * total or name in self._multiplying
        ]

    def _visit(self, module: Any, name: str, device: torch.device | None, is_under_fsdp: bool) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        device = execution_device(module) or device
        precisions = [(one.device, one.fast_dtype, one._enabled) for one in autocasts_of(module)]
        if hasattr(module, "_get_fsdp_state"):
            is_under_fsdp, state = True, module._get_fsdp_state()
            if (dtype := state._mp_policy.param_dtype) is not None and dtype.itemsize == 2:
                precisions.append((state._device.type, dtype, True))
        with contextlib.ExitStack() as stack:
            for precision in precisions:
                stack.enter_context(torch.autocast(*precision))
            label = name.removesuffix(".base_layer") or "(the model)"
            if coverage.is_linear_layer(module):
                self._describe_layer(module, "(adapters)" if module in self._adapters else label, device)
            elif experts.is_experts(module):
                self._describe_experts(module, label, device, is_under_fsdp)
            else:
                self._describe_weights(module, label)
                self._describe_block(module, label, device, is_under_fsdp)
                if module in self._language_models:
                    self._describe_loss(
                        module, f"(the loss of {name})" if name else "(the loss)", device, is_under_fsdp
                    )
            for child_name, child in module.named_children():
                self._visit(child, f"{name}.{child_name}" if name else child_name, device, is_under_fsdp)

    def _describe_weights(self, module: nn.Module, name: str) -> None:
        matrices = [weight for weight in module.parameters(recurse=False) if weight.dim() >= 2]
        bypassed = coverage.bypassed_layers(module)
        self._bypassed.update(dict.fromkeys(bypassed, "its parent multiplies by its weight, and never calls it"))
        if not (bypassed or coverage.multiplies_own_weights(module)) and coverage.may_multiply_by_a_weight(module):
            self.lines.append(Line(name, _LEFT, "its own code may multiply by a weight, with PyTorch's kernels"))
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            self._looked_up.update(map(id, matrices))
        elif matrices:
            self._unserved[name] = sum(weight.numel() for weight in matrices)
            if coverage.multiplies_own_weights(module):
                self._multiplying.add(name)

    def _describe_block(self, module: Any, name: str, device: torch.device | None, is_under_fsdp: bool) -> None:
        if module in self._in_fusion:
            return
        if methods_of(module) and coverage.has_fast_path(module):
            self._bypassed.update(dict.fromkeys([module.linear1, module.linear2], _FAST_PATH))
            self._in_fusion.update([module.norm1, module.norm2])  # its own op has those too
            self.lines.append(Line(name, _LEFT, _FAST_PATH))
        elif isinstance(module, (MLP, GatedMLP)):
            layers = list(module.children())
            if has_global_hooks() or not all(map(_is_plain_when_gathered if is_under_fsdp else is_plain, layers)):
                self.lines.append(Line(name, _LEFT, "for now, since a layer of it is hooked, wrapped or replaced"))
            else:
                self._note_fusion(name, f"it was built as warpgemm.{type(module).__name__}", layers, layers, device)
        elif methods_of(module):
            for method in methods_of(module):
                program = _running(module, method, is_under_fsdp, self._first_parameter)
                if isinstance(program, str):
                    self.lines.append(Line(name, _LEFT, f"for now, since {program}"))
                    continue
                formulas = list(program.formulas[:_MOST_FORMULAS])
                formulas += [f"{more} more"] if (more := len(program.formulas) - len(formulas)) else []
                formulas += [f"only in calls that {method.limit}"] if method.limit else []
                formulas += [f"its latest call left {step}" for step in unfused_steps.get(module, ())]
                layers, members = (
                    [module.get_submodule(".".join(path)) for path in paths]
                    for paths in (program.layers, [*program.members(), *program.norms])
                )
                self._note_fusion(name, "; ".join(formulas), layers, members, device)
        elif _might_be_block(module):
            methods, reason = fused_methods(module, force=False)
            self.lines.append(Line(name, _LEFT, f"{coverage.NOT_CHOSEN} or a layer of it" if methods else reason))

    def _describe_experts(self, module: Any, name: str, device: torch.device | None, is_under_fsdp: bool) -> None:
        if fault := experts.packing_fault(module):
            self.lines.append(Line(name, _LEFT, f"it will raise: {fault}"))
            return
        place, dtype = self._place(module.down_proj if experts.is_packed(module) else module, device)
        if (converted := experts_of(module)) is None:
            self.lines.append(Line(name, _LEFT, coverage.NOT_CHOSEN))
            return
        obstacle = converted.obstacle(module, is_gathered=is_under_fsdp)
        if module in experts.refused_calls:
            obstacle = "its latest call did not pass three plain matrices"
        if not calls_its_classes_forward(module):
            obstacle = coverage.OWN_FORWARD
        if reason := f"for now, since {obstacle}" if obstacle else _why_no_kernel(place, dtype):
            self.lines.append(Line(name, _LEFT, reason))
            return
        self._served.update(map(id, module.parameters(recurse=False)))
        self.places.add((place, None))
        if converted.is_fused(module):
            status, detail = _FUSED, f"experts of down({converted.activation}(gate(x)) * up(x)), with their routing"
        else:
            status, detail = _CONVERTED, "two grouped products; its gate, activation or layout is its own, or is hooked"
        if place.type == "cuda" and dtype.itemsize > 2:
            detail += f"; in {dtype}, each expert is a product of its own, and the host waits for their sizes"
        if self._scheme and not experts.is_packed(module) and (why := why_experts_stay_dense(module, self._scheme)):
            detail += f"; dense, since {why}"
        self.lines.append(Line(name, status, detail))

    def _describe_loss(self, model: Any, name: str, device: torch.device | None, is_under_fsdp: bool) -> None:
        layer = model.get_output_embeddings()
        obstacle = (
            None if is_under_fsdp and type(layer) is Linear and is_unhooked(layer) else models.layer_obstacle(layer)
        )
        if not models.fuses_loss(model):
            if not obstacle and layer.out_features >= _LARGE_VOCABULARY:
                advice = "in training, convert with fuse_loss=True, which saves their memory and the passes over them"
                self.lines.append(Line(name, _LEFT, f"it holds {layer.out_features} logits a token; {advice}"))
        elif obstacle:
            self.lines.append(Line(name, _LEFT, f"for now, since {obstacle}"))
        elif not calls_its_classes_forward(model):
            self.lines.append(Line(name, _LEFT, f"for now, since {coverage.OWN_FORWARD}"))
        elif model in models.unfused_losses:
            self.lines.append(Line(name, _LEFT, f"for now, since its latest call {models.unfused_losses[model]}"))
        else:
            detail = "the output layer and cross entropy, in calls with labels that are not themselves compiled"
            place, dtype = self._place(layer, device)
            if place.type == "cuda" and dtype.itemsize > 2:
                detail += f"; in {dtype}, PyTorch's kernels take the softmax, a chunk of tokens at a time"
            self.lines.append(Line(name, _FUSED, detail))

    def _note_fusion(
        self, name: str, detail: str, layers: list[nn.Module], members: list[nn.Module], device: torch.device | None
    ) -> None:
        if reason := layers and _why_no_kernel(*self._place(base_of(layers[0]), device)):
            self.lines.append(Line(name, _LEFT, reason))
            return
        if any(map(has_adapters, layers)):
            obstacle = adapters_obstacle(layers)
            detail += f"; its LoRA adapters are products of their own, since {obstacle}" if obstacle else "; with LoRA"
            self._in_fusion.update(inner for layer in layers for inner in layer.modules() if not obstacle)
        self._in_fusion.update(map(base_of, members))
        self.lines.append(Line(name, _FUSED, detail))

    @staticmethod
    def _place(layer: Any, device: torch.device | None) -> tuple[torch.device, torch.dtype]:
        weight = layer.weight if isinstance(layer, PackedLinear) else next(layer.parameters(), torch.empty(0))
        device = device if device is not None and weight.device.type != "cuda" else weight.device
        return device, product_dtype(weight, device)

    def _why_left(self, layer: Any, device: torch.device, dtype: torch.dtype) -> str | None:
        if fault := self._bypassed.get(layer) or coverage.layer_fault(layer):
            return fault
        needs_parity = not is_forced(layer) if is_conv1d(layer) else getattr(layer, "_only_where_level", False)
        if needs_parity and not modes.keywords and not is_at_parity(device, dtype, is_fused=False):
            if device.type == "cuda" and dtype.itemsize == 2 and (reason := _routes(device, dtype)[1]):
                return f"it has nothing to fuse, and its product is PyTorch's: {reason}"
            remedy = "under autocast it is, and " if is_at_parity(device, torch.bfloat16, is_fused=False) else ""
            where = f"{dtype} on {device}"
            return f"ours is not measured as fast as PyTorch's kernel for {where}; {remedy}force=True overrides that"
        return _why_no_kernel(device, dtype)

    def _describe_layer(self, layer: Any, name: str, device: torch.device | None) -> None:
        device, dtype = self._place(layer, device)
        keys = [id(parameter) for parameter in layer.parameters()]
        if is_packed := isinstance(layer, PackedLinear):
            keys.append(id(layer.weight_values))
            self._sizes[id(layer.weight_values)] = layer.in_features * layer.out_features

        if reason := None if layer in self._in_fusion else self._why_left(layer, device, dtype):
            status, detail = _LEFT, reason
        else:
            self._served.update(keys)
            self.places.add((device, None if is_packed else dtype))
            if is_packed:
                status, detail = _CONVERTED, _packing_of(layer)
            elif layer in self._in_fusion:
                return
            elif isinstance(layer, FusedLinear):
                status, detail = _FUSED, "it was built as warpgemm.FusedLinear"
            else:
                status, detail = _CONVERTED, "a product with nothing to fuse"
        if layer in self._dense and isinstance(layer, QuantizedLinear):  # peft has copied it, to train it
            detail += f"; its weight cannot train, though {self._dense[layer]}"
        elif layer in self._dense and not is_packed:
            detail += f"; dense, since {self._dense[layer]}"
        self.lines.append(Line(name, status, detail))


def report(model: nn.Module) -> str:
    """Says which blocks and layers of `model` are fused, converted or left, why, and the share of its weights we serve.

    It describes a call made now: hooks, adapters, the training mode, autocast, the dtype and the device all count.
    Lines that repeat from layer to layer are folded into one.
    """
    check_model(model, "report")
    survey = _Survey(model)
    lines = [*survey.lines, *survey.unserved_lines()]
    counts = Counter(line.status for line in lines)
    served, looked_up = survey.shares()
    summary = f"Our ops serve {served:.0%} of the weights"
    summary += f"; {looked_up:.0%} are embeddings, which are only looked up." if looked_up >= 0.005 else "."
    if any(device.type != "cuda" for device, _ in survey.places):
        summary += " Off the GPU, our ops call PyTorch's kernels."
    for device, dtype in sorted(survey.places, key=str):
        summary += f"\n{_route_remark(device, dtype)}" if device.type == "cuda" and dtype else ""
    return "\n".join([*table(lines), summary, ", ".join(f"{counts[one]} {one}" for one in (_FUSED, _CONVERTED, _LEFT))])
