"""The formats of quantized checkpoints. Each makes our weights from the stored tensors, and changes no value."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from warpgemm._checkpoints import integers
from warpgemm._checkpoints.files import StoredWeight
from warpgemm._checkpoints.integers import WORD, fields_of, group_count, words_for
from warpgemm._checkpoints.settings import Settings
from warpgemm._packed import formats, quantization
from warpgemm._packed.integrations import QUANTIZATION_METHOD
from warpgemm._packed.weight import PackedWeight

_BLOCK = [quantization.SCALED_BLOCK] * 2


class Method(Protocol):
    """One format, with a checkpoint's settings, which it checks when it is made."""

    # A layer is quantized if it has one of these tensors, or a weight in 8 bits.
    parts: tuple[str, ...]

    def read(self, stored: StoredWeight) -> PackedWeight:
        """Raises for a tensor that is missing, misshapen or damaged."""


class Gptq:
    """Its words run down the columns of the transposed weight."""

    parts: tuple[str, ...] = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._form_of(settings)
        settings.choice((False,), "is_marlin_format", default=False)
        self._stores_less = (
            settings.choice(("gptq", "gptq_v2"), "checkpoint_format", "format", default="gptq") == "gptq"
        )
        # The first format stores each zero point less one. GPTQModel subtracts from whole words, so it may borrow.
        self._borrows = "gptqmodel" in str(settings.inner("meta")("quantizer"))

    @staticmethod
    def _form_of(settings: Settings) -> tuple[int, int]:
        return int(settings.choice((4, 8), "bits")), settings.group_size("group_size")

    def _settings_of(self, layer: str) -> Settings:
        overrides = self._settings.inner("dynamic")
        for pattern in overrides.values:
            if not pattern.startswith("-:") and self._settings.matches("dynamic", pattern.removeprefix("+:"), layer):
                return self._settings.overridden_by(overrides.inner(pattern))
        return self._settings

    def read(self, stored: StoredWeight) -> PackedWeight:
        """As `Method` says."""
        settings, (rows, columns) = self._settings_of(stored.layer), stored.shape
        bits, group = self._form_of(settings)
        groups, middle = group_count(columns, group), 1 << bits - 1
        numbers = fields_of(stored.read("qweight", WORD, (words_for(columns, bits), rows)).T, bits)[:, :columns]
        words = stored.read("qzeros", WORD, (groups, words_for(rows, bits)))
        if self._stores_less and self._borrows:
            zero_points = fields_of(words + (0x11111111 if bits == 4 else 0x01010101), bits)
        else:
            zero_points = fields_of(words, bits) + int(self._stores_less) & 2 * middle - 1
        zero_points = zero_points[:, :rows]
        if settings("sym") and zero_points.eq(middle + 1 if self._stores_less else middle - 1).all():
            raise stored.error("qzeros", "is off by one, so checkpoint_format names the wrong one of gptq and gptq_v2")
        scales = stored.read_scales("scales", (groups, rows))
        if settings("desc_act") and group and not settings("static_groups") and not stored.has("g_idx"):
            raise stored.error("g_idx", "is missing, but desc_act needs it")
        order = integers.order_of(stored, "g_idx", group)
        return integers.weight_of(stored, numbers, scales.T, zero_points.T, bits, group, order)


class Awq:
    """Its words run along the rows of the transposed weight, and hold the even outputs before the odd ones."""

    parts: tuple[str, ...] = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        settings.choice((4,), "bits", "w_bit")
        settings.choice(("gemm",), "version", "format", default="gemm")
        settings.choice((True,), "zero_point", default=True)
        self._group = settings.group_size("group_size", "q_group_size")

    def read(self, stored: StoredWeight) -> PackedWeight:
        """As `Method` says."""
        rows, columns = stored.shape
        groups = group_count(columns, self._group)

        def outputs(part: str, count: int) -> torch.Tensor:
            fields = fields_of(stored.read(part, WORD, (count, words_for(rows, 4))), 4)
            return fields.view(count, -1, 2, 4).mT.flatten(1)[:, :rows].T

        numbers, scales = outputs("qweight", columns), stored.read_scales("scales", (groups, rows)).T
        return integers.weight_of(stored, numbers, scales, outputs("qzeros", groups), 4, self._group, None)


def _read_scaled(stored: StoredWeight, scheme: str, scales_part: str) -> PackedWeight:
    """Of 8-bit values without zero points. Our layers find the scales of their inputs anew at each call."""
    rows, columns = stored.shape
    values = stored.read("weight", [torch.float8_e4m3fn if scheme.startswith("fp8") else torch.int8], stored.shape)
    shape = quantization.stored_shapes(scheme, rows, columns, quantization.groups_of(scheme)[0])[1]
    shapes = [shape] if scheme == "fp8_block" else [(rows, 1), shape, (), (1,), (1, 1)]
    scales = stored.read_scales(scales_part, *shapes)
    return quantization.of_scaled(
        values, scales if scheme == "fp8_block" else scales.flatten().expand(rows), stored.dtype, scheme
    )


class Float8:
    """DeepSeek-V3's blocks; or without a block size, one scale for a whole weight."""

    parts: tuple[str, ...] = ("weight_scale_inv", "weight_scale")

    def __init__(self, settings: Settings) -> None:
        settings.choice(("e4m3",), "fmt", default="e4m3")
        self._scheme = "fp8_block" if settings.choice((_BLOCK, None), "weight_block_size") else "fp8"

    def read(self, stored: StoredWeight) -> PackedWeight:
        """As `Method` says."""
        return _read_scaled(stored, self._scheme, "weight_scale" if stored.has("weight_scale") else "weight_scale_inv")


class _CompressedGroup:
    """The settings that some of a compressed-tensors checkpoint's layers share."""

    def __init__(self, settings: Settings) -> None:
        weights, inputs = settings.inner("weights"), settings.inner("input_activations")
        self.settings = settings
        self._is_float = weights.choice(("int", "float"), "type", default="int") == "float"
        self._bits = int(weights.choice((8,) if self._is_float else (4, 8), "num_bits", default=8))
        strategies = ("tensor", "channel", "block" if self._is_float else "group")
        self._strategy = weights.choice(strategies, "strategy")
        self._group = weights.group_size("group_size") if self._strategy == "group" else 0
        self._is_symmetric = weights.choice((True,) if self._is_float else (True, False), "symmetric", default=True)
        self._needs_order = weights("actorder") in ("group", "dynamic", True)
        self._has_8_bit_inputs = inputs("num_bits") == 8 and inputs("type") == weights("type")
        if self._strategy == "block":
            weights.choice((_BLOCK,), "block_structure")
        if self._is_float and not self._has_8_bit_inputs:
            raise settings.error(("input_activations",), "warpgemm multiplies fp8 weights only by fp8 inputs")

    def read(self, stored: StoredWeight) -> PackedWeight:
        if self._is_float:
            return _read_scaled(stored, "fp8_block" if self._strategy == "block" else "fp8", "weight_scale")
        (rows, columns), bits = stored.shape, self._bits
        is_packed = stored.has("weight_packed") or not stored.has("weight")
        if bits == 8 and self._is_symmetric and not self._group and not is_packed:
            return _read_scaled(stored, "int8" if self._has_8_bit_inputs else "int8_weight", "weight_scale")

        def unsigned(part: str, *shapes: tuple[int, ...]) -> torch.Tensor:
            return stored.read(part, [torch.int8], *shapes).view(torch.uint8) + (1 << bits - 1)

        groups = group_count(columns, self._group)
        shapes = [(rows, groups), *([(), (1,)] if self._strategy == "tensor" else [])]
        if is_packed:
            numbers = fields_of(stored.read("weight_packed", WORD, (rows, words_for(columns, bits))), bits)[:, :columns]
        else:
            numbers = unsigned("weight", stored.shape)
        scales = stored.read_scales("weight_scale", *shapes).expand(rows, groups)
        if self._is_symmetric:
            zero_points = numbers.new_full((rows, groups), 1 << bits - 1)
        elif stored.has("weight_zero_point") and stored.files.has_8_bits(stored.key("weight_zero_point")):
            zero_points = unsigned("weight_zero_point", *shapes).expand(rows, groups)
        else:
            words = stored.read("weight_zero_point", WORD, (words_for(rows, bits), groups))
            zero_points = fields_of(words.T, bits)[:, :rows].T
        if self._needs_order and not stored.has("weight_g_idx"):
            raise stored.error("weight_g_idx", "is missing, but actorder needs it")
        order = integers.order_of(stored, "weight_g_idx", self._group)
        return integers.weight_of(stored, numbers, scales, zero_points, bits, self._group, order)


class CompressedTensors:
    """Its list of ignored layers may miss renamed ones, so the stored tensors alone say which are quantized."""

    parts: tuple[str, ...] = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")

    def __init__(self, settings: Settings) -> None:
        for name in ("transform_config", "sparsity_config"):
            if settings(name) and settings.inner(name)("format") != "dense":
                raise settings.error((name,), "warpgemm runs no transforms and no sparse formats")
        settings.choice(("compressed", "frozen"), "quantization_status", default="compressed")
        known = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
        settings.choice(known, "format")
        groups = settings.inner("config_groups")
        self._groups = [_CompressedGroup(groups.inner(name)) for name in groups.values]
        if not self._groups:
            raise settings.error(("config_groups",), "must describe the quantized layers")

    def read(self, stored: StoredWeight) -> PackedWeight:
        """As `Method` says. A layer's own name comes before a pattern, and that before a class."""
        targets = [(str(target), group) for group in self._groups for target in group.settings("targets", default=())]
        named = [group for target, group in targets if target == stored.layer]
        matched = [
            group
            for target, group in targets
            if target.startswith("re:") and group.settings.matches("targets", target[3:], stored.layer)
        ]
        of_class = [group for target, group in targets if target == "Linear"]
        if not (found := named or matched or of_class or self._groups * (len(self._groups) == 1)):
            raise stored.error("weight_scale", "belongs to a layer that none of config_groups targets")
        return found[0].read(stored)


class Own:
    """What `save_pretrained` writes for our layers."""

    parts: tuple[str, ...] = formats.NAMES

    def read(self, stored: StoredWeight) -> PackedWeight:
        """As `Method` says."""
        state = {
            name: stored.files.read(key).to(stored.device)
            for name in formats.NAMES
            if (key := f"{stored.layer}.{name}") in stored.files.keys
        }
        given = formats.Format.parse(state.get("weight_format"))
        format_ = given if given is not None and given.is_possible() else formats.Format("int8", 0, 0, 0)
        format_ = format_._replace(rows=stored.shape[0], columns=stored.shape[1])
        if fault := format_.fault(state, "", stored.dtype):
            raise stored.files.error(f"{stored.layer}.weight_format", f"cannot be loaded: {fault}")
        values = state["weight_values"]
        values = values.to(stored.dtype) if values.is_floating_point() else values
        form = stored.shape, stored.dtype, format_.scheme, format_.group
        return PackedWeight._of(values, state["weight_metadata"], *form, state.get("weight_order"))


_METHODS: dict[str, Callable[[Settings], Method]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Float8,
}


def method_for(values: Any, file: str) -> Method:  # noqa: ANN401
    """From a checkpoint's settings. Raises for those that we cannot run."""
    settings = Settings(
        values, f"{file}: quantization_config" if file.endswith(": config.json") else f"{file}: settings"
    )
    name = settings.choice((*_METHODS, QUANTIZATION_METHOD), "quant_method")
    return Own() if name == QUANTIZATION_METHOD else _METHODS[name](settings)
