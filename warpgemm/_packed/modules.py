"""Layers whose weight is sparse or quantized.

Each is an `nn.Linear` with that meaning, so that adapters wrap it. Its `weight` is made from its stored tensors.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from warpgemm._packed import integrations, quantization, sparsity
from warpgemm._packed.calibrated import calibrated
from warpgemm._packed.formats import NAMES, Format
from warpgemm._packed.tensors import ADVICE, as_buffer, as_tracked, note_contents, plain, restored
from warpgemm._packed.weight import PackedWeight, check_dtype, not_a_tensor, version_fault

Layer = TypeVar("Layer", bound="PackedLinear")
Device = torch.device | str | int | None

# ruff: noqa: ANN401 - overrides of nn.Module's untyped methods


def _check_is_linear(layer: object) -> None:
    if not isinstance(layer, nn.Linear):
        raise TypeError(f"warpgemm.from_linear: layer must be an nn.Linear, not {type(layer).__name__}")


def _copy_of(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)


class PackedLinear(nn.Linear):
    """What `SparseLinear` and `QuantizedLinear` share."""

    weight_values: Tensor
    weight_metadata: Tensor
    weight_format: Tensor
    _scheme: str
    _group: int
    _dtype: torch.dtype  # that the dense weight would have now
    # Set by `convert` on an fp32 layer of a 16-bit model. T5 has such, and widens their input only for a tensor weight.
    _widens = False
    # Set by `convert` on an output layer that it keeps in more bits: the scheme and group that earlier releases stored.
    _also_loads: tuple[str, int] | None = None

    def _start(self, weight: PackedWeight, bias: nn.Parameter | None, trains: bool = False) -> None:
        nn.Module.__init__(self)
        self.register_parameter("bias", bias)
        self._hold(weight, trains)

    @classmethod
    def _of(cls: type[Layer], weight: PackedWeight, bias: Tensor | None, trains: bool = False) -> Layer:
        layer = object.__new__(cls)
        layer._start(weight, _copy_of(bias), trains)
        return layer

    def _hold(self, weight: PackedWeight, trains: bool) -> None:
        self.out_features, self.in_features = weight.shape
        self._scheme, self._group, self._dtype = weight._scheme, weight._group, weight.dtype
        if weight.values.is_floating_point():
            self.weight_values = nn.Parameter(weight.values, trains)
        else:
            self.register_buffer("weight_values", weight.values)
        self.register_buffer("weight_metadata", weight.metadata)
        self._buffers.pop("weight_order", None)
        if weight._order is not None:
            self.register_buffer("weight_order", weight._order)
        self.register_buffer("weight_format", torch.tensor(self._format().numbers(), device=weight.device))
        self._protect_buffers()
        integrations.prepare()

    def _protect_buffers(self) -> None:
        for name, buffer in self._buffers.items():
            if name in NAMES and buffer is not None:
                self._buffers[name] = protected = as_buffer(buffer)
                if name == "weight_order" and len(protected) == 1:
                    note_contents(protected)

    def _format(self) -> Format:
        order = self._buffers.get("weight_order")
        return Format(
            self._scheme, self.out_features, self.in_features, self._group, 0 if order is None else len(order)
        )

    def _format_for(self, stored: Format | None) -> Format:
        """The layer's own, unless a stored one may take its place: an order of columns is data, not a setting."""
        own = self._format()
        if stored is None or not stored.is_possible() or (stored.rows, stored.columns) != (own.rows, own.columns):
            return own
        return stored if (stored.scheme, stored.group) in ((own.scheme, own.group), self._also_loads) else own

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else NAMES:
            if prefix + name in destination:
                destination[prefix + name] = as_tracked(destination[prefix + name])
        if integrations.is_saving_pretrained.get():  # a dense layer refuses this entry, where it would skip the others
            destination[prefix + "weight"] = torch.zeros(1)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # `state` is this layer's own copy of the dictionary.
        averaged = []
        for name in NAMES:
            if name not in self._parameters and isinstance(given := state.get(prefix + name), Tensor):
                exact = restored(given, getattr(self, name, given.new_empty(0)))
                state[prefix + name] = plain(given) if exact is None else exact
                averaged += [name] if exact is None else []
        format_ = self._format_for(Format.parse(state.get(prefix + "weight_format")))
        if any(prefix + name in state for name in NAMES):
            fault = format_.fault(state, prefix, self._floats_dtype())
        else:  # which is for `load_state_dict` to say, unless `strict=False` would drop a dense weight
            fault = "it is stored dense; load it before the layer is converted" if prefix + "weight" in state else None
        if averaged:
            fault = f"{fault or f'arithmetic has changed its {averaged[0]}'}; {ADVICE}"
        if fault:
            args[-1].append(f"warpgemm: {prefix}weight was not loaded: {fault}.")
            return
        if format_ != self._format():
            self._hold(format_.empty(self._dtype, self.weight_values.device), trains=False)
        if prefix + "weight_format" in state:
            state.pop(prefix + "weight", None)
        super()._load_from_state_dict(state, prefix, *args)
        self._protect_buffers()

    def _floats_dtype(self) -> torch.dtype:
        return self.weight_values.dtype if self._scheme == "sparse" else self._dtype

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Raises for `weight`."""
        if name == "weight":
            raise AttributeError(not_a_tensor("cannot be replaced or tied after it is packed"))
        super().register_parameter(name, param)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format_version": self._format().version}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        fault = version_fault(state.pop("_format_version", None))
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if fault := fault or self._format().fault({**self._parameters, **self._buffers}, "", self._floats_dtype()):
            raise ValueError(f"warpgemm.{type(self).__name__}: {fault}")
        self._protect_buffers()
        integrations.prepare()

    def _apply(self: Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.weight_values.device)).dtype

        def keeping_integers(tensor: Tensor) -> Tensor:  # which `Module.type` would cast
            result = fn(tensor)
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        format_ = self.weight_format
        super()._apply(keeping_integers, recurse)  # type: ignore[no-untyped-call]
        if self.weight_format is not format_:  # `to_empty` loses its numbers
            self.weight_format = torch.tensor(self._format().numbers(), device=self.weight_format.device)
        self._protect_buffers()
        return self

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Sets the weight and the bias to zero: such a layer is loaded, or made from a trained one."""
        self.weight_values.zero_()
        self.weight_metadata.fill_(sparsity.FIRST_TWO if self._scheme == "sparse" else 0)
        if (order := self._buffers.get("weight_order")) is not None:
            order.copy_(torch.arange(self.in_features).expand_as(order))
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, input: Tensor) -> Tensor:
        """Computes `input @ weight.T + bias`."""
        weight: Any = self.weight
        if isinstance(weight, Tensor):  # another library has kept this method, and calls it on a dense layer
            return nn.Linear.forward(self, input)
        if self._widens and weight.dtype == torch.float32 and input.dtype in (torch.float16, torch.bfloat16):
            input = input if torch.is_autocast_enabled(input.device.type) else input.float()
        y: Tensor = weight._linear(input, self.bias)
        return y

    def _start_empty(
        self, shape: tuple[int, int], bias: bool, device: Device, dtype: torch.dtype | None, scheme: str, group: int
    ) -> None:
        dtype = dtype or torch.get_default_dtype()
        check_dtype(dtype, type(self).__name__)
        own_bias = nn.Parameter(torch.empty(shape[0], dtype=dtype, device=device)) if bias else None
        self._start(Format(scheme, *shape, group).empty(dtype, device), own_bias, trains=True)
        self.reset_parameters()


class SparseLinear(PackedLinear):
    """`nn.Linear` with a 2:4 sparse weight. Training changes the parameter `weight_values`, and never the mask."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._start_empty((out_features, in_features), bias, device, dtype, "sparse", sparsity.WORD_COLUMNS)

    @classmethod
    def from_linear(cls, layer: nn.Linear, *, prune: bool = False) -> "SparseLinear":
        """A new layer, with its own parameters. Unless asked to `prune`, it raises if the weight is not 2:4 sparse."""
        _check_is_linear(layer)
        with torch.no_grad():
            weight = sparsity.compress(sparsity.prune(layer.weight) if prune else layer.weight)
        return cls._of(weight, layer.bias, layer.weight.requires_grad).train(layer.training)

    @property
    def weight(self) -> sparsity.SparseWeight:  # type: ignore[override]
        """It shares the layer's tensors."""
        return sparsity.unchecked(self.weight_values, self.weight_metadata, (self.out_features, self.in_features))


class QuantizedLinear(PackedLinear):
    """`nn.Linear` with a frozen weight in 8 or 4 bits. Gradients reach its input and its bias.

    The schemes "fp8", "fp8_block" and "int8" also quantize the input; those whose names end in "_weight" do not.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str,
        group_size: int = 128,
    ) -> None:
        group = quantization.group_of(scheme, group_size, "QuantizedLinear")
        self._start_empty((out_features, in_features), bias, device, dtype, scheme, group)

    @classmethod
    def from_linear(cls, layer: nn.Linear, scheme: str, *, group_size: int = 128) -> "QuantizedLinear":
        """A new layer, made without calibration data. `group_size` columns share a scale, if the scheme has groups."""
        _check_is_linear(layer)
        weight = quantization.quantized(
            layer.weight, scheme, quantization.group_of(scheme, group_size, "from_linear"), "from_linear"
        )
        return cls._of(weight, layer.bias).train(layer.training)

    @classmethod
    def from_quantized(
        cls,
        weight: Tensor,
        scale: Tensor | float,
        scheme: str,
        *,
        zero_point: Tensor | int | None = None,
        group_size: int | None = None,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedLinear":
        """The layer whose weight is `(weight - zero_point) * scale`, as another tool has calibrated them.

        Args:
            weight: `[out_features, in_features]`, one number in each element. In groups they may be signed or not.
            scale: One, or one for each row or block. In groups of 32, 64 or 128 columns, `[out_features, groups]`.
            scheme: As for `from_linear`.
            zero_point: For groups: whole numbers, one or as many as the scales.
            group_size: It is needed only if the groups do not divide a row.
            bias: `[out_features]`.
            dtype: Of the inputs. By default the bias's, or else that of the scales.
        """
        floats = [one.dtype for one in (bias, scale) if isinstance(one, Tensor) and one.is_floating_point()]
        dtype = dtype or next(iter(floats), torch.get_default_dtype())
        check_dtype(dtype, "from_quantized")
        packed = calibrated(weight, scale, zero_point, scheme, group_size, dtype)
        if bias is not None and bias.shape != packed.shape[:1]:
            raise ValueError(
                f"warpgemm.from_quantized: bias has shape {list(bias.shape)}, but weight has {packed.shape[0]} rows"
            )
        return cls._of(packed, None if bias is None else bias.to(packed.device, dtype))

    @property
    def scheme(self) -> str:
        """As it was asked for."""
        return self._scheme

    @property
    def weight(self) -> PackedWeight:  # type: ignore[override]
        """It shares the layer's tensors. `linear`, the blocks and `explain` take it as a weight."""
        buffers: Any = self._buffers  # as attributes they would cost the host a microsecond each
        dtype = self._dtype if (bias := self.bias) is None else bias.dtype
        tensors, shape = (buffers["weight_values"], buffers["weight_metadata"]), (self.out_features, self.in_features)
        return PackedWeight._of(*tensors, shape, dtype, self._scheme, self._group, buffers.get("weight_order"))

    def dequantize(self) -> Tensor:
        """The dense weight that the layer multiplies by, in its dtype."""
        return self.weight._dense()

    def extra_repr(self) -> str:
        """The constructor's arguments."""
        group = f", group_size={self._group}" if self._scheme in quantization.GROUPED_SCHEMES else ""
        return f"{super().extra_repr()}, scheme={self._scheme!r}{group}"
