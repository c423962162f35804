"""Our quantizer for transformers, which importing this module registers.

transformers builds the model on the meta device, and loads its dense tensors. The weights that are to be packed are
hidden from it meanwhile. Then each is read and packed in turn, so the dense model never exists.
"""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from warpgemm._checkpoints.methods import Own
from warpgemm._checkpoints.request import Request
from warpgemm._convert.conversion import convert
from warpgemm._packed.integrations import QUANTIZATION_METHOD, REFUSAL_START, WEIGHTS_KEY

# ruff: noqa: ANN401 - transformers' objects


@register_quantization_config(QUANTIZATION_METHOD)
class WarpgemmConfig(QuantizationConfigMixin):
    """It only names the method: each stored layer has its own format and version."""

    def __init__(self, request: object = None, **_: object) -> None:
        self.quant_method: Any = QUANTIZATION_METHOD
        self.request = request if isinstance(request, Request) else Request(Own(), may_be_other_task=True)

    def to_dict(self) -> dict[str, Any]:
        """Without the request."""
        return {"quant_method": QUANTIZATION_METHOD}


@register_quantizer(QUANTIZATION_METHOD)
class WarpgemmQuantizer(HfQuantizer):
    """It leaves a model just like one that `convert` has packed, and no trace of itself."""

    def __init__(self, quantization_config: Any, **_: object) -> None:
        super().__init__(quantization_config, pre_quantized=False)  # or renamed tensors would keep their stored dtype
        self._request: Request = quantization_config.request

    def update_device_map(self, device_map: Any) -> Any:
        """Raises for the meta device, where nothing can be checked or quantized."""
        if isinstance(device_map, dict) and "meta" in map(str, device_map.values()):
            raise ValueError(
                "warpgemm: device_map cannot name the meta device; build the model from its config instead"
            )
        return device_map

    def update_tp_plan(self, config: Any) -> Any:
        """This is the one hook that gets the config before its files are looked for."""
        if str(getattr(config, WEIGHTS_KEY, "")).startswith(REFUSAL_START):
            delattr(config, WEIGHTS_KEY)
        return config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._model, self._paths = model, kwargs["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: Any) -> Any:
        """This is the first hook that gets the renamings, with those that the caller asks for."""
        from warpgemm._checkpoints.loader import Loader  # which needs parts of transformers that import this module's

        model = self._model
        loader = Loader(model, self._paths, weight_conversions, self._request)

        def finish(loading_info: Any) -> None:  # the last step before transformers reports, and places its hooks
            del vars(model)["_adjust_missing_and_unexpected_keys"]
            model._adjust_missing_and_unexpected_keys(loading_info)
            loader.finish(loading_info)

        vars(model)["_adjust_missing_and_unexpected_keys"] = finish
        return weight_conversions

    def postprocess_model(self, model: Any, **_: object) -> Any:
        """It packs whatever could not be packed as it was read."""
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        del model.is_quantized
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
        request, packing = self._request, self._request.packing
        options: dict[str, Any] = {"filter": request.filter, "force": request.force, "fuse_loss": request.fuse_loss}
        if packing is not None:
            options.update(quantize=packing.scheme, group_size=packing.group or 128)
        return convert(model, **options)

    def is_serializable(self) -> bool:
        """With `save_pretrained`."""
        return True

    @property
    def is_trainable(self) -> bool:
        """With adapters."""
        return True
