"""The two functions of a language model that are traced. Both call its own `forward`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ._cache_transfer import NAME as CACHE

Tensors = Sequence[torch.Tensor]


class _FirstWrite(DynamicLayer):  # type: ignore[misc]
    """An empty layer of a KV cache, which keeps the keys and values that it is given."""

    is_initialized: bool

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Tensors:
        if self.is_initialized:
            raise NotImplementedError("the model writes to one layer of its cache twice")
        self.keys, self.values, self.is_initialized = keys, values, True
        return keys, values

    def get_seq_length(self) -> Any:
        return self.keys.shape[2] if self.is_initialized else 0


class _InPlace(DynamicLayer):  # type: ignore[misc]
    """A layer of a KV cache of fixed capacity, of which `filled` slots are in use."""

    is_compileable = True

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, filled: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.filled, self.is_initialized = keys, values, filled, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Tensors:
        slots = torch.arange(keys.shape[2], device=keys.device) + self.filled
        self.filled = self.filled + keys.shape[2]
        return self.keys.index_copy_(2, slots, keys), self.values.index_copy_(2, slots, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Any:
        return self.filled

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class Steps:
    """The prefill and decode functions. `arguments` are tensors that `forward` takes by name."""

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self._model, self._forward = model, forward
        self.has_encoder: bool = model.config.is_encoder_decoder
        prefix = "decoder_" * self.has_encoder
        self.ids, self.mask, self.positions = (
            prefix + name for name in ("input_ids", "attention_mask", "position_ids")
        )

    def prefill(self, arguments: Mapping[str, torch.Tensor]) -> Tensors:
        """The next token's logits, then each layer's keys and values.

        Those of cross-attention come last.
        """
        caches = [Cache(layer_class_to_replicate=_FirstWrite) for _ in range(1 + self.has_encoder)]
        logits = self._call(arguments, caches)
        if self.has_encoder and len(caches[0]) != len(caches[1]):
            raise NotImplementedError("only some layers of the decoder have cross-attention")
        layers = [layer for cache in caches for layer in cache.layers]
        return [logits, *(x.contiguous() for each in layers for x in (each.keys, each.values))]

    def extend(
        self,
        arguments: Mapping[str, torch.Tensor],
        filled: torch.Tensor,
        cached: Tensors,
        is_single: bool,
    ) -> Tensors:
        """The logits after more tokens, and after a single one also their argmax.

        It advances `filled` and the positions. The mask and the keys and values of self-attention
        have their slots in blocks, so that the engine knows their number to be a round one.
        """
        count = len(cached) // (1 + self.has_encoder)
        own, cross = [x.flatten(2, 3) for x in cached[:count]], cached[count:]
        layers = [_InPlace(*own[k : k + 2], filled) for k in range(0, count, 2)]  # type: ignore[call-arg]
        caches = [Cache(layers=layers)]
        if self.has_encoder:
            caches.append(Cache(layer_class_to_replicate=_FirstWrite))
            for k in range(0, count, 2):
                caches[1].update(cross[k], cross[k + 1], k // 2)
        length = arguments.get(self.ids, arguments.get("inputs_embeds")).shape[1]  # type: ignore[union-attr]
        mask = arguments[self.mask].flatten(1)
        mask = mask & (torch.arange(mask.shape[1], device=mask.device) < filled + length)
        logits = self._call({**arguments, self.mask: mask}, caches)
        filled.add_(length)
        if self.positions in arguments:
            arguments[self.positions].add_(length)
        return [logits, logits.argmax(-1, keepdim=True)] if is_single else [logits]

    def _call(self, arguments: Mapping[str, torch.Tensor], caches: Sequence[Any]) -> torch.Tensor:
        given: dict[str, Any] = dict(arguments)
        given[self.mask] = given[self.mask].long()
        if self.has_encoder:
            given["encoder_outputs"] = BaseModelOutput(last_hidden_state=given["encoder_outputs"])
        if self._model._supports_logits_to_keep():
            given["logits_to_keep"] = 1
        given[CACHE] = EncoderDecoderCache(*caches) if self.has_encoder else caches[0]
        output = self._forward(self._model, **given, use_cache=True, return_dict=True)
        logits: torch.Tensor = output.logits[:, -1]
        return logits.float().contiguous()
