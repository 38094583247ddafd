"""Moves keys and values between transformers' KV caches and the tensors that engines use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers import cache_utils
from transformers.modeling_outputs import CausalLMOutputWithPast

from ._engines import Declined

# Of the argument and the result. Transformers 5.24 renames it.
NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"

_READABLE = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
)


def _parts(cache: Any) -> list[Any]:
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def read(cache: Any, has_encoder: bool) -> tuple[int, list[torch.Tensor], list[torch.Tensor]]:
    """Returns the number of cached tokens, and the keys and values of self- and cross-attention."""
    if cache is None:
        raise Declined("it generates without a cache of keys and values")
    parts = _parts(cache)
    for part in parts:
        if type(part) not in (cache_utils.DynamicCache, cache_utils.StaticCache):
            raise Declined(f"its cache is a {type(part).__name__}")
        if part.offloading:
            raise Declined("its cache is offloaded")
        for layer in part.layers:
            is_empty_ring = type(layer) is cache_utils.StaticSlidingWindowLayer and (
                not layer.get_seq_length()
            )
            if type(layer) not in _READABLE and not is_empty_ring:
                raise Declined(f"its cache has a {type(layer).__name__}")
    own, cross = [*map(_held, parts), []][:2]
    if len(parts) != 1 + has_encoder or len(cross) != len(own) * has_encoder:
        raise Declined("its caches of self-attention and cross-attention do not match")
    return own[0].shape[2] if own else 0, own, cross


def _held(cache: Any) -> list[torch.Tensor]:
    """The cache's keys and values, with masked zeros for those that left a sliding window."""
    return [
        torch.nn.functional.pad(x[:, :, :length], (0, 0, max(length - x.shape[2], 0), 0))
        for layer in cache.layers
        if (length := int(layer.get_seq_length()))
        for x in (layer.keys, layer.values)
    ]


def append(cache: Any, own: Sequence[torch.Tensor], cross: Sequence[torch.Tensor]) -> None:
    for part, tensors in zip(_parts(cache), (own, cross), strict=False):
        for k in range(0, len(tensors), 2):
            part.update(tensors[k], tensors[k + 1], k // 2)
    if cross:
        cache.is_updated.update(dict.fromkeys(range(len(cross) // 2), True))
