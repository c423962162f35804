"""Loads those of a model's weights that are, or are to be, packed. It also checks the others."""

import warnings
from typing import Any

import torch
from torch import nn

from warpgemm._checkpoints.files import FLOATS, Files
from warpgemm._checkpoints.methods import Awq, Method, Own
from warpgemm._checkpoints.request import Request
from warpgemm._checkpoints.targets import Target, find_targets
from warpgemm._convert import packing as packing_
from warpgemm._convert.conversion import Filter, accepts
from warpgemm._convert.packing import Packing
from warpgemm._experts import modules as experts
from warpgemm._linear.layers import is_conv1d
from warpgemm._packed.weight import PackedWeight

# ruff: noqa: ANN401 - transformers' objects

_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale", ".kv_scale")  # for a quantized cache, where ours stays dense


def _can_pack(target: Target) -> bool:
    if experts.is_experts(target.module):
        return experts.has_usual_form(target.module) and target.attribute in experts.weight_names(target.module)
    return target.attribute == "weight" and (type(target.module) is nn.Linear or is_conv1d(target.module))


class Loader:
    """It is made before transformers loads anything, and `finish` is called afterwards."""

    def __init__(self, model: Any, paths: list[str], transforms: list[Any], request: Request) -> None:
        self._model, self._files, self._packing = model, Files(paths), request.packing
        self._method = self._checked_method(request.method, paths[0])
        self._shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        is_other_class = type(model).__name__ not in (model.config.architectures or [type(model).__name__])
        self._may_lack_tensors = request.may_be_other_task and is_other_class  # which transformers then reports
        self._targets = self._find_quantized(transforms)
        if self._packing is not None:
            self._targets = self._find_dense(transforms, request.filter)
        self._untie()
        for target in self._targets:
            target.set_aside(*self._estimated_bytes(target))

    def _checked_method(self, named: Method | None, path: str) -> Method | None:
        """The first release named no method."""
        has_ours = any(key.endswith(".weight_format") for key in self._files.keys)
        method = named or (Own() if has_ours else None)
        if method is not None and self._packing is not None:
            raise ValueError(f"warpgemm.from_pretrained: {path} is quantized already, so quantize must be None")
        if method is not None and not self._files.keys:
            raise ValueError(f"warpgemm: {path} is no safetensors file, which a quantized checkpoint must be")
        if isinstance(method, Own) and not has_ours:
            raise ValueError(
                f"warpgemm: {path} is dense, though config.json says otherwise; an older save may have left it"
            )
        return method

    def _untie(self) -> None:
        """A layer whose own weight is stored quantized no longer shares another's. The model's other ties stay."""
        model = self._model
        ties = model.all_tied_weights_keys
        if untied := ties.keys() & {target.key for target in self._targets}:
            for key in untied:
                del ties[key]
            model._tied_weights_keys = dict(ties)
            for config in () if ties else (model.config, model.config.get_text_config(decoder=True)):
                config.tie_word_embeddings = False

    def _parts_of(self, name: str) -> list[str]:
        """The stored keys of a quantized weight."""
        parts = self._method.parts if self._method else ()
        keys = [name, *(f"{name.removesuffix('.weight')}.{part}" for part in parts)]
        return [key for key in keys if key in self._files.keys]

    def _find_quantized(self, transforms: list[Any]) -> list[Target]:
        files, parts = self._files, self._method.parts if self._method else ("qweight", "weight_packed")
        names = {key for key in files.keys if files.has_8_bits(key) and len(files.shape(key)) > 1}
        names |= {f"{layer}.weight" for layer, _, part in (key.rpartition(".") for key in files.keys) if part in parts}

        def refuse(name: str) -> None:
            raise files.error(name, "is quantized, but transformers must cut or turn it for this model")

        targets = [
            one for one in find_targets(self._model, transforms, names, refuse) if one.parameter.is_floating_point()
        ]
        if targets and self._method is None:
            name = next(iter(targets[0].names.values()))
            raise files.error(name.removesuffix(".weight"), "is quantized, but config.json has no quantization_config")
        for target in targets:
            if target.parameter.dim() != 2 and not _can_pack(target):
                raise files.error(
                    target.key, "is quantized, but only matrices and plain gated experts without biases can be"
                )
        if isinstance(self._method, Awq):
            for name in sorted(names - {name for target in targets for name in target.names.values()}):
                if self._parts_of(name) == [key := name.removesuffix("weight") + "scales"]:
                    raise files.error(key, "divides an activation, which warpgemm does not do")
        return targets

    def _find_dense(self, transforms: list[Any], filter: Filter | None) -> list[Target]:
        model = self._model
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        return [
            target
            for target in find_targets(model, transforms, self._files.keys, lambda _name: None)
            if _can_pack(target)
            and target.key not in tied
            and accepts(filter, target.module, target.key.rpartition(".")[0])
        ]

    def _estimated_bytes(self, target: Target) -> tuple[int, int]:
        """Of its values, and of its other tensors."""
        if self._packing is not None:
            scheme = self._packing.of_layer(self._model, target.module).scheme
            values = target.parameter.numel() // (2 if scheme == "int4_weight" else 1)
            return values, values // 16
        sizes = [sorted(map(self._files.nbytes, self._parts_of(name))) for name in target.names.values()]
        return sum(sum(own[-1:]) for own in sizes), sum(sum(own[:-1]) for own in sizes)

    def _read_quantized(self, method: Method, target: Target, device: torch.device) -> PackedWeight:
        parts = []
        for stored in target.stored(self._files, device, is_whole=isinstance(method, Own)):
            has_idle_bias = getattr(target.module, "bias", None) is None and stored.has("bias")  # GPTQ stores zeros
            if has_idle_bias and stored.read("bias", FLOATS, stored.shape[:1]).any():
                raise stored.error("bias", "is not zero, but the model's layer has no bias")
            parts.append(method.read(stored))
        return target.joined(parts, self._files)

    def _read_dense(self, packing: Packing, target: Target, device: torch.device) -> PackedWeight:
        dense, is_turned = (
            torch.empty_like(target.parameter, dtype=target.dtype, device=device),
            is_conv1d(target.module),
        )
        parts = list(target.stored(self._files, device, is_whole=False))
        for stored, rows in zip(parts, dense.flatten(0, -2).chunk(len(parts)), strict=True):
            if not rows.copy_(stored.read("weight", FLOATS, rows.shape)).isfinite().all():
                raise stored.error("weight", f"is not finite in {stored.dtype}")
        if dense.dim() == 3:
            return packing.pack_experts(dense)
        return packing.of_layer(self._model, target.module).pack(dense.T if is_turned else dense)

    def _fill(self) -> None:
        has_16_bits = any(parameter.itemsize == 2 for parameter in self._model.parameters())
        of_experts: dict[Any, dict[str, PackedWeight]] = {}
        dense = []
        for target in self._targets:
            room = target.put_back()
            if self._packing is not None:
                weight = self._read_dense(self._packing, target, room.device)
            else:
                weight = self._read_quantized(self._method or Own(), target, room.device)
            if room.nbytes == weight.values.nbytes:  # or results would lie among the temporaries, and fragment the heap
                weight.values = room.view(weight.values.dtype).view_as(weight.values).copy_(weight.values)
            if not _can_pack(target):
                self._replace_everywhere(target.parameter, nn.Parameter(weight._dense()))
                dense.append(target.key)
            elif experts.is_experts(target.module):
                of_experts.setdefault(target.module, {})[target.key] = weight
                if len(of_experts[target.module]) == 2:
                    self._fill_experts(target.module, of_experts.pop(target.module))
            else:
                packing_.pack(target.module, weight, has_16_bits, self._packing)
        for weights in of_experts.values():
            raise self._files.error(
                next(iter(weights)), "is quantized, but its experts' other layer is dense or missing"
            )
        if dense:
            warnings.warn(
                f"warpgemm: {len(dense)} quantized weights were made dense, since their modules are not plain linear "
                f"layers; the first is {dense[0]}",
                stacklevel=1,
            )

    def _replace_everywhere(self, old: nn.Parameter, new: nn.Parameter) -> None:
        """transformers may have tied other modules to it by now."""
        for module in self._model.modules():
            module._parameters.update({name: new for name, own in module._parameters.items() if own is old})

    def _fill_experts(self, module: Any, weights: dict[str, PackedWeight]) -> None:
        by_name = {key.rpartition(".")[2]: weight for key, weight in weights.items()}
        first, down = (by_name[name] for name in experts.weight_names(module))
        if first._arguments()[1:] != down._arguments()[1:]:
            raise self._files.error(
                next(iter(weights)), "differs in scheme or group size from its experts' other layer"
            )
        packing_.pack_experts(module, [first, down])

    def _check_dense_tensors(self, missing: set[str]) -> None:
        """With a quantizer, transformers checks no shape. And it fills what is missing with random numbers."""
        if missing and not self._may_lack_tensors:
            raise self._files.error(min(missing), "is missing")
        for key, tensor in self._model.state_dict().items():
            if tensor.shape != self._shapes.get(key, tensor.shape):
                raise self._files.error(
                    key, f"has shape {list(tensor.shape)}, but the model needs {list(self._shapes[key])}"
                )

    @torch.no_grad()
    def finish(self, loading_info: Any) -> None:
        """Also takes our own tensors off the list of those that transformers has not expected."""
        unexpected, loading_info.unexpected_keys = loading_info.unexpected_keys, set()
        self._check_dense_tensors(loading_info.missing_keys)
        self._fill()
        layers = {target.key.removesuffix(target.attribute) for target in self._targets}
        layers |= {name.removesuffix("weight") for target in self._targets for name in target.names.values()}
        loading_info.unexpected_keys = {
            key
            for key in unexpected
            if not key.endswith(_CACHE_SCALES)
            and not any(key[: dot + 1] in layers for dot, letter in enumerate(key) if letter == ".")
        }
