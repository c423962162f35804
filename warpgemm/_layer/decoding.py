"""Shortens the two calls of a decoding step that transformers makes between our products: the cache's and attention's.

Each stands for a call in a fused program, and makes that very call unless it is to the function that it knows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgemm._layer.norms import is_ordinary

# ruff: noqa: ANN401 - objects of another library

_append_to_cache = torch.ops.warpgemm._append_to_cache.default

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


def _static_layer(cache: Any, index: Any) -> Any:
    layers = getattr(cache, "layers", None)
    if type(layers) is not list or type(index) is not int or index >= len(layers):
        return None
    layer = layers[index]
    is_static = (
        type(layer).__name__ == "StaticLayer"
        and _is_named(layer.update, "transformers.cache_utils", "StaticLayer.update")
        and _is_named(cache.update, "transformers.cache_utils", "Cache.update")
    )
    return layer if is_static and layer.is_initialized and not cache.offloading else None


def update_cache(cache: Any, keys: Any, values: Any, index: Any) -> Any:
    """`cache.update(keys, values, index)`, in one launch if the cache is static."""
    if not torch.compiler.is_compiling() and (layer := _static_layer(cache, index)) is not None:
        tensors = (layer.keys, layer.values, getattr(layer, "cumulative_length", None), keys, values)
        if (
            all(is_ordinary(tensor) and not tensor.requires_grad for tensor in tensors)
            and layer.keys.shape == layer.values.shape
            and not torch._C._are_functorch_transforms_active()
        ):
            _append_to_cache(*tensors)
            return layer.keys, layer.values
    return cache.update(keys, values, index)


def _attends_to_shared_heads(function: Any, q: Any, k: Any, mask: Any, keywords: dict[str, Any]) -> bool:
    """Whether it is one token's attention under a mask, for which transformers would copy each key for each query."""
    return (
        isinstance(mask, Tensor)
        and not torch.compiler.is_compiling()
        and _is_named(function, "transformers.integrations.sdpa_attention", "sdpa_attention_forward")
        and is_ordinary(q)
        and q.shape[2] == 1
        and q.shape[1] > k.shape[1]
        and mask.dim() == 4
        and mask.shape[1:3] == (1, 1)
        and not keywords.get("dropout")
        and all(name in _IDLE_KEYWORDS or name in ("dropout", "scaling") for name in keywords)
    )


def attend(function: Any, module: Any, q: Any, k: Any, v: Any, mask: Any, keywords: dict[str, Any]) -> Any:
    """`function(module, q, k, v, mask, **keywords)`. The queries that share a key head become rows of one query."""
    if not _attends_to_shared_heads(function, q, k, mask, keywords):
        return function(module, q, k, v, mask, **keywords)
    sequences, heads, _, head_dim = q.shape
    rows = q.reshape(sequences, k.shape[1], -1, head_dim)
    if mask.dtype == torch.bool:  # its logarithm is 0 or -inf: one kernel, where attention's own conversion takes three
        mask = torch.log(mask, out=q.new_empty(mask.shape))
    attended = F.scaled_dot_product_attention(rows, k, v, attn_mask=mask, scale=keywords.get("scaling"))
    return attended.reshape(sequences, 1, heads, -1), None
