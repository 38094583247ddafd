"""Takes over the decoding methods of `generate`, once it has worked out its settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import generation

from .._core import InternalError
from . import _cache_transfer as caches
from ._decode_state import Decoding
from ._engines import Declined
from ._subclass import Accelerated
from ._token_loop import generate_tokens

_STEP_METHODS = "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


class Generating(Accelerated):
    def _sample(self: Any, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        is_ours = _has_plain_steps(self) and input_ids.device == self.device
        method = _own_loop if is_ours else self._kiln_class._sample
        return _decode(self, method, self._kiln_class._sample, input_ids, kwargs)

    def _beam_search(self: Any, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        method = self._kiln_class._beam_search
        return _decode(self, method, method, input_ids, kwargs)


def _has_plain_steps(model: Any) -> bool:
    """Whether nothing is lost if the steps after the prompt go straight to the engine."""
    if model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model):
        return False
    return all(
        getattr(model._kiln_class, name) is getattr(generation.GenerationMixin, name)
        for name in _STEP_METHODS
    )


def _refuse_unfit(model: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("synced_gpus") or kwargs["generation_config"].prefill_chunk_size is not None:
        raise Declined("it generates with synced_gpus or prefill_chunk_size")
    if hasattr(model, "_reorder_cache") or not kwargs.get("use_cache", True):
        raise Declined("it generates without a plain cache of keys and values")
    for name in vars(model).keys() & _STEP_METHODS:
        # PEFT puts in a method of its own, which does more only for virtual tokens.
        owner = getattr(vars(model)[name], "__self__", None)
        adapter = getattr(owner, "active_peft_config", None)
        if owner is not model and getattr(adapter, "is_prompt_learning", True):
            raise Declined(f"its `{name}` has been replaced, as for prompt tuning")


def _decode(
    model: Any,
    method: Callable[..., Any],
    in_pytorch: Callable[..., Any],
    input_ids: torch.Tensor,
    kwargs: dict[str, Any],
) -> Any:
    engines = model._kiln_engines()
    if engines is None:
        return in_pytorch(model, input_ids, **kwargs)
    config, cache = kwargs["generation_config"], kwargs.get(caches.NAME)
    decoding = None
    try:
        _refuse_unfit(model, kwargs)
        embedded = kwargs.get("inputs_embeds")
        extra = 0 if embedded is None else embedded.shape[1]
        decoding = Decoding(model, engines, cache, config.max_length and config.max_length + extra)
        result = method(model, input_ids, **kwargs | {caches.NAME: decoding})
    except Declined as declined:
        if decoding is not None and decoding.has_begun:
            raise InternalError(f"generate() cannot go on, because {declined}") from None
        reason = Declined(str(declined))
    else:
        if not decoding.has_begun:  # The model has brought a cache of its own.
            return result
        if config.return_dict_in_generate:
            result[caches.NAME] = decoding.handed_back()
        elif getattr(cache, "_is_user_defined", False):
            decoding.handed_back()
        return result
    del decoding
    with engines.bypassed(reason):
        return in_pytorch(model, input_ids, **kwargs)


def _own_loop(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    config = generation_config
    model._prefill(input_ids, config, model_kwargs, is_first_iteration=not config.is_assistant)
    decoding = model_kwargs[caches.NAME]
    sequences, extras = generate_tokens(
        decoding, input_ids, logits_processor, stopping_criteria, config, streamer
    )
    if not config.return_dict_in_generate:
        return sequences
    if model.config.is_encoder_decoder:
        return generation.GenerateEncoderDecoderOutput(sequences=sequences, **extras)
    return generation.GenerateDecoderOnlyOutput(sequences=sequences, **extras)
