"""Shortens the two calls that transformers makes between our products: the cache's and attention's.

Each stands for a call in a fused program, and makes that very call unless it is to the function that it knows.
"""

from typing import Any

import torch
import torch.nn.attention
import torch.nn.functional as F
from torch import Tensor

from warpgemm._layer.norms import is_ordinary

# ruff: noqa: ANN401 - objects of another library

_append_to_cache = torch.ops.warpgemm._append_to_cache.default
_CUDNN = torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value  # the one fused backend that shares heads under a mask

# Beside a mask, these keywords do not change what `sdpa_attention_forward` computes.
_IDLE_KEYWORDS = frozenset(
    {
        "position_ids",
        "cache_position",
        "use_cache",
        "sliding_window",
        "is_causal",
        "output_hidden_states",
        "return_dict",
    }
)


def _is_named(function: Any, module: str, name: str) -> bool:
    """transformers is optional, so its functions are known by their names. A wrapper has globals of its own."""
    return getattr(function, "__qualname__", None) == name and function.__globals__.get("__name__") == module


def _layer_of(cache: Any, index: Any, kind: str) -> Any:
    """If it is of that class of transformers', and `cache.update` would only pass the call on to it."""
    layers = getattr(cache, "layers", None)
    if type(layers) is not list or type(index) is not int or index >= len(layers):
        return None
    layer = layers[index]
    is_known = (
        type(layer).__name__ == kind
        and _is_named(layer.update, "transformers.cache_utils", f"{kind}.update")
        and _is_named(cache.update, "transformers.cache_utils", "Cache.update")
    )
    return layer if is_known and not cache.offloading else None


def update_cache(cache: Any, keys: Any, values: Any, index: Any) -> Any:
    """`cache.update(keys, values, index)`: one launch if it is static, and no `cat` if it is dynamic and empty."""
    if torch.compiler.is_compiling() or not (is_ordinary(keys) and is_ordinary(values)):
        return cache.update(keys, values, index)
    if (layer := _layer_of(cache, index, "StaticLayer")) is not None and layer.is_initialized:
        tensors: tuple[Any, ...] = (layer.keys, layer.values, getattr(layer, "cumulative_length", None), keys, values)
        if (
            all(is_ordinary(tensor) and not tensor.requires_grad for tensor in tensors)
            and layer.keys.shape == layer.values.shape
            and not torch._C._are_functorch_transforms_active()
        ):
            _append_to_cache(*tensors)
            return layer.keys, layer.values
    elif keys.dim() == 4 and keys.shape[2] > 1 and (layer := _layer_of(cache, index, "DynamicLayer")) is not None:
        if not layer.is_initialized and keys.dtype == values.dtype:
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = (one.clone(memory_format=torch.contiguous_format) for one in (keys, values))
            return layer.keys, layer.values
        keys, values = keys.contiguous(), values.contiguous()  # `cat` copies transposed heads slowly
    return cache.update(keys, values, index)


def _shares_heads_under_mask(function: Any, q: Any, k: Any, mask: Any, keywords: dict[str, Any]) -> bool:
    """Whether transformers would copy each head of keys and values once for each query head that shares it."""
    return (
        isinstance(mask, Tensor)
        and not torch.compiler.is_compiling()
        and _is_named(function, "transformers.integrations.sdpa_attention", "sdpa_attention_forward")
        and all(map(is_ordinary, (q, k, mask)))
        and q.shape[1] > k.shape[1]
        and not keywords.get("dropout")
        and all(name in _IDLE_KEYWORDS or name in ("dropout", "scaling") for name in keywords)
    )


def attend(function: Any, module: Any, q: Any, k: Any, v: Any, mask: Any, keywords: dict[str, Any]) -> Any:
    """`function(module, q, k, v, mask, **keywords)`, without copies of the keys and values."""
    if _shares_heads_under_mask(function, q, k, mask, keywords):
        (sequences, heads, tokens, head_dim), scale = q.shape, keywords.get("scaling")
        if tokens == 1 and mask.dtype == torch.bool and not torch._C._are_functorch_transforms_active():
            mask = torch.log(mask, out=q.new_empty(mask.shape))  # 0 or -inf in one kernel; attention would take three
        if q.is_cuda and torch._fused_sdp_choice(q, k, v, mask, scale=scale, enable_gqa=True) == _CUDNN:
            attended = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
            return attended.transpose(1, 2).contiguous(), None
        if tokens == 1 and mask.shape[1:-1] == (1, 1):  # the queries that share a head become rows of one query
            attended = F.scaled_dot_product_attention(
                q.reshape(sequences, -1, heads // k.shape[1], head_dim), k, v, mask, scale=scale
            )
            return attended.reshape(sequences, 1, heads, -1), None
    return function(module, q, k, v, mask, **keywords)
