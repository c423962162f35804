"""`from_pretrained`. It imports transformers only when it is called."""

import json
import os
from pathlib import Path
from typing import Any

from warpgemm._convert.conversion import Filter, check_filter
from warpgemm._convert.packing import Packing

# ruff: noqa: ANN401 - transformers is optional

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

# Older checkpoints have some or all of their settings in one of these files, which may not name the method.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def _settings_in(name: str, source: str, hub_options: dict[str, Any]) -> dict[str, Any] | None:
    from transformers.utils.hub import cached_file

    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if (path := cached_file(source, name, **optional, **hub_options)) is None:
        return None
    try:
        return {"quant_method": _SETTINGS_FILES[name], **json.loads(Path(path).read_bytes())}
    except (TypeError, ValueError) as error:
        raise ValueError(f"warpgemm: {path} does not hold a JSON object: {error}") from None


def _take_settings(config: Any, source: str, hub_options: dict[str, Any]) -> tuple[Any, str]:
    """Removes the checkpoint's quantization settings from its config. Returns them, or None, and their file's name."""
    configs, keys = (config, config.get_text_config(decoder=True)), ("quantization_config", "compression_config")
    own = next(filter(None, [vars(one).pop(key, None) for one in configs for key in keys]), None)
    for name, method in _SETTINGS_FILES.items():
        may_add = own is None or (isinstance(own, dict) and own.get("quant_method") == method)
        if may_add and (more := _settings_in(name, source, hub_options)) is not None:
            if own is None:
                return more, name
            for key in ("bits", "group_size", "checkpoint_format", "format"):
                if own.get(key, more.get(key)) != more.get(key, own.get(key)):
                    raise ValueError(
                        f"warpgemm: {source}: {key} is {own[key]!r} in config.json, but {more[key]!r} in {name}"
                    )
            return more | own, "config.json"
    return own, "config.json"


def _class_of(config: Any, source: str) -> Any:
    import transformers

    name = next(iter(config.architectures or ()), "")
    if isinstance(kind := getattr(transformers, name, None), type) and issubclass(kind, transformers.PreTrainedModel):
        return transformers.AutoModelForCausalLM if config._auto_class else kind
    if not name.endswith("CausalLM") and not getattr(config, "auto_map", None):
        raise ValueError(
            f"warpgemm: {source}: architectures in config.json is {config.architectures}, "
            "but must name a class of transformers"
        )
    return transformers.AutoModelForCausalLM


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    group_size: int = 128,
    filter: Filter | None = None,
    force: bool = False,
    fuse_loss: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads one of transformers' models, converted, as the class that its config names.

    The checkpoint may be dense, ours, GPTQ, AWQ, compressed-tensors or fp8. Its quantized linear layers and experts
    keep their stored integers and scales. Anything in it that cannot run raises, and is named.

    Args:
        name_or_path: A model on the Hugging Face Hub, or a folder.
        quantize: For a dense checkpoint: as for `convert`, but each layer is quantized as it is read.
        group_size: As for `convert`.
        filter: As for `convert`. With `quantize`, it is first asked before the weights are loaded, so it cannot read
            their values. Layers that are stored quantized are not asked about.
        force: As for `convert`.
        fuse_loss: As for `convert`.
        kwargs: For transformers' own `from_pretrained`, such as `dtype`, `device_map` and `revision`.
    """
    import transformers

    from warpgemm._checkpoints.methods import method_for
    from warpgemm._checkpoints.quantizer import WarpgemmConfig
    from warpgemm._checkpoints.request import Request

    source = os.fspath(name_or_path)
    check_filter(filter, "from_pretrained")
    packing = Packing.asked_by(quantize, False, group_size, "from_pretrained")
    for name in (
        "quantization_config",
        "config",
        "gguf_file",
        "distributed_config",
        "tp_plan",
        "ignore_mismatched_sizes",
    ):
        if kwargs.get(name) not in (None, False):
            raise TypeError(
                f"warpgemm.from_pretrained: {name} cannot be given; load with transformers, and call convert"
            )

    # As for transformers, a keyword that the config knows changes the config.
    shared = {
        name: kwargs.pop(name)
        for name in (*_HUB_OPTIONS, "trust_remote_code", "dtype", "torch_dtype")
        if name in kwargs
    }
    hub_options = {name: shared[name] for name in _HUB_OPTIONS if name in shared}
    config, others = transformers.AutoConfig.from_pretrained(
        source, return_unused_kwargs=True, trust_remote_code=shared.get("trust_remote_code"), **hub_options, **kwargs
    )
    others.pop("name_or_path", None)
    settings, file = _take_settings(config, source, hub_options)
    method = None if settings is None else method_for(settings, f"{source}: {file}")
    request = Request(method, packing, filter, bool(force), bool(fuse_loss))
    return _class_of(config, source).from_pretrained(
        source, config=config, quantization_config=WarpgemmConfig(request=request), **shared, **others
    )
