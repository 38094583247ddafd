"""The state of one call of `generate`: a KV cache that engines write in place, and its length."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from .._core import InputError
from .._runtime.checked_calls import checked_calls
from . import _cache_transfer as caches
from ._engines import Declined, Engines, run
from ._method_dispatch import longest_sequence, ranged
from ._program import UNBOUNDED, Function, Program
from ._traced_steps import Steps

# The cache has a whole number of blocks. It is kept small, since each step reads all of its mask.
_BLOCK, _LEAST_BLOCKS, _TYPICAL_BLOCKS, _HEADROOM = 128, 2, 4, 512
_TYPICAL_PROMPT, _TYPICAL_SOURCE = 256, 128
# Decoding has an engine for each of these ranges of batches. Norms fuse into matmuls of 16 rows.
_BATCHES = (1, 1, 1), (2, 4, 16), (17, 32, UNBOUNDED)

Range = tuple[int, int, int]


@dataclasses.dataclass
class Prediction:
    logits: torch.Tensor  # [batch, vocabulary], in float32.
    best: torch.Tensor | None = None  # [batch, 1], where the engine has found it.


class Decoding(Cache):  # type: ignore[misc]
    """Takes the place of transformers' KV cache, so that the model's calls with it come here."""

    is_linear = [False]  # Transformers 5.24 passes the whole text again if all layers are.

    def __init__(self, model: Any, engines: Engines, cache: Any, most_tokens: int | None) -> None:
        super().__init__(layers=[])
        # Other models take positions from the length of the keys, which here is the capacity.
        if not model._can_compile_fullgraph:
            raise Declined("transformers does not support a static cache for this model")
        self._engines, self._inventory = engines, engines.inventory(generates=True)
        self._steps = Steps(model, model._kiln_class.forward)
        self._cache, self._most_tokens = cache, most_tokens or UNBOUNDED
        self.positions = longest_sequence(model.config) or UNBOUNDED
        self.limit = engines.max_cache_len or self.positions
        self.length, own, self._cross = caches.read(cache, self._steps.has_encoder)
        self._own = [x.unsqueeze(2) for x in own]  # [batch, heads, blocks, slots, depth]
        self._inherited, self._capacity = self.length, 0
        self._beams: torch.Tensor | None = None  # The row that each has come from.
        self.prediction: Prediction | None = None
        self.has_begun = False

    def __len__(self) -> int:
        return len(self._cache)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.limit

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Reorders the beams. Beams of one input share cross-attention, so that is left alone."""
        for x in self._own:
            used = x.flatten(2, 3)[:, :, : self.length]
            used.copy_(used.index_select(0, beam_idx.to(x.device)))
        if self._inherited:
            self._beams = beam_idx if self._beams is None else self._beams[beam_idx]

    def kiln_forward(self, **kwargs: Any) -> Any:
        """Does what `forward` would, for the last position."""
        steps, arguments = self._steps, self._arguments_among(kwargs)
        first = arguments.get(steps.ids, arguments.get("inputs_embeds"))
        assert first is not None
        batch, count = first.shape[:2]
        self._check_room(count)
        mask = arguments.get(steps.mask, first.new_ones((batch, self.length + count)))
        if count == 0 or mask.shape != (batch, self.length + count):
            raise Declined("its attention mask does not cover just the cache and the new tokens")
        arguments[steps.mask] = mask.bool()
        if steps.ids in arguments:
            arguments[steps.ids] = first.long()
        if (positions := arguments.get(steps.positions)) is not None:
            arguments[steps.positions] = positions.expand(batch, count).long()
        arguments = dict(sorted(arguments.items()))  # One engine, whether a mask came or not.

        if self.length == 0:
            self._prefill(arguments, count)
        else:
            self._adopt(arguments, count)
            inputs = [*self._arguments.values(), self._filled, *self._own, *self._cross]
            if not self.has_begun:
                program = self._extension(count > 1)
                with checked_calls():
                    self.prediction = Prediction(*run(program, *inputs))
            else:
                self.prediction = Prediction(*self._decode(*inputs))
            self.length += count
        if not self.has_begun:
            # Anything that may raise `Declined` must do so now, before a token is emitted.
            self._prepare_decoding(arguments)
            self.has_begun = True
        assert self.prediction is not None
        return CausalLMOutputWithPast(logits=self.prediction.logits[:, None], **{caches.NAME: self})

    def advance(self, tokens: torch.Tensor) -> Prediction:
        """Decodes one token. The engine advances the positions, so nothing else is launched."""
        self._check_room(1)
        if self.length == self._capacity:
            self._reserve(self.length + 1)
        self._arguments[self._steps.ids] = tokens
        inputs = *self._arguments.values(), self._filled, *self._own, *self._cross
        prediction = Prediction(*self._decode(*inputs))
        self.length += 1
        return prediction

    def handed_back(self) -> Any:
        """Appends the new tokens to transformers' own cache, and returns that."""
        if self._beams is not None:
            self._cache.reorder_cache(self._beams)
        own = [x.flatten(2, 3)[:, :, self._inherited : self.length] for x in self._own]
        caches.append(self._cache, own, [] if self._inherited else self._cross)
        return self._cache

    def _arguments_among(self, kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
        steps = self._steps
        given = {name: x for name, x in kwargs.items() if x is not None and x is not False}
        # `generate` passes its tokenizer on, and no model looks at it.
        for name in caches.NAME, "use_cache", "return_dict", "logits_to_keep", "tokenizer":
            given.pop(name, None)
        ranks = {steps.ids: 2, steps.mask: 2, steps.positions: 2}
        if steps.has_encoder:
            ranks |= {"encoder_outputs": 3, "attention_mask": 2}
            given["encoder_outputs"] = given["encoder_outputs"][0]
            given.pop("inputs_embeds", None)  # The encoder has had them.
        else:
            ranks["inputs_embeds"] = 3
        for name, value in given.items():
            if not isinstance(value, torch.Tensor) or value.dim() != ranks.get(name):
                raise Declined(f"generate() is given `{name}`")
        device = next(iter(self._inventory.devices))
        return {name: given[name].to(device) for name in ranks if name in given}

    def _check_room(self, count: int) -> None:
        if self.length + count <= self.limit:
            return
        if not self.has_begun:
            problem = f"the prompt has {self.length + count} tokens"
            remedy = "Shorten it"
        else:
            problem = f"the text has reached {self.length + count} tokens without stopping"
            remedy = "Lower max_new_tokens"
        source = "max_cache_len" if self._engines.max_cache_len else "the model's positions"
        raise InputError(
            f"{problem}, but the cache holds {self.limit} ({source}).\n"
            f"  {remedy}, or give accelerate() a larger max_cache_len if the model allows it."
        )

    def _prefill(self, arguments: dict[str, torch.Tensor], count: int) -> None:
        def recipe() -> tuple[Function, Sequence[Any]]:
            batch, length = (1, 1, UNBOUNDED), (1, min(_TYPICAL_PROMPT, self.limit), UNBOUNDED)
            inputs = [self._described(name, x, batch, length) for name, x in arguments.items()]
            return lambda xs: self._steps.prefill(dict(zip(arguments, xs, strict=True))), inputs

        key = "prefill", _kinds(arguments)
        program = self._engines.program(self._inventory, key, recipe, generates=True)
        with checked_calls():  # A bad token in the prompt costs this call alone.
            logits, *cached = run(program, *arguments.values())
        own = len(cached) // (1 + self._steps.has_encoder)
        self._own, self._cross = [x.unsqueeze(2) for x in cached[:own]], cached[own:]
        self.length, self.prediction = count, Prediction(logits)

    def _adopt(self, arguments: dict[str, torch.Tensor], count: int) -> None:
        """Makes these the arguments of the next step, with room for `count` more tokens."""
        mask = arguments[self._steps.mask]
        self._arguments = dict(sorted({**arguments, self._steps.mask: mask[:, None]}.items()))
        if (name := self._steps.positions) in arguments:  # The engine advances them.
            self._arguments[name] = arguments[name].clone(memory_format=torch.contiguous_format)
        self._filled = torch.full((), self.length, device=mask.device)
        self._reserve(self.length + count)

    def _reserve(self, slots: int) -> None:
        if slots > self._capacity:
            ahead = min(slots + max(_HEADROOM, slots // 4), self._most_tokens, self.limit)
            self._capacity = max(-(-max(slots, ahead) // _BLOCK), _LEAST_BLOCKS) * _BLOCK
            for k, x in enumerate(self._own):
                grown = pad(x.flatten(2, 3), (0, 0, 0, self._capacity - x.shape[2] * x.shape[3]))
                self._own[k] = grown.unflatten(2, (-1, _BLOCK))
        mask = self._arguments[self._steps.mask].flatten(1)
        mask = pad(mask, (0, self._capacity - mask.shape[1]), value=True)
        self._arguments[self._steps.mask] = mask.unflatten(1, (-1, _BLOCK))

    def _prepare_decoding(self, prompt: dict[str, torch.Tensor]) -> None:
        steps = self._steps
        rest = {name: x for name, x in prompt.items() if name != steps.ids}
        if not steps.has_encoder:
            rest.pop("inputs_embeds", None)
        if steps.positions in rest:
            rest[steps.positions] = rest[steps.positions][:, -1:] + 1
        tokens = torch.zeros_like(prompt[steps.mask][:, :1], dtype=torch.long)
        self._adopt({steps.ids: tokens, **rest}, 0)
        self._decode = self._extension(has_length=False)

    def _extension(self, has_length: bool) -> Program:
        """The program for the present arguments: for several tokens if `has_length`, else one."""
        arguments, rows = self._arguments, len(self._own[0])
        batch = (1, 1, UNBOUNDED) if has_length else next(x for x in _BATCHES if rows <= x[2])

        def function(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            filled, *cached = inputs[len(arguments) :]
            named = dict(zip(arguments, inputs, strict=False))
            return self._steps.extend(named, filled, cached, is_single=not has_length)

        def recipe() -> tuple[Function, Sequence[Any]]:
            length = (2, min(_BLOCK // 2, self.limit), UNBOUNDED) if has_length else (1, 1, 1)
            blocks = _LEAST_BLOCKS, _TYPICAL_BLOCKS, UNBOUNDED
            inputs = [
                ranged(x, {0: batch, 1: blocks}, {0: "batch", 1: "blocks"})
                if name == self._steps.mask
                else self._described(name, x, batch, length)
                for name, x in arguments.items()
            ]
            own = [ranged(x, {0: batch, 2: blocks}, {0: "batch", 2: "blocks"}) for x in self._own]
            cross = [
                ranged(x, {0: batch, 2: _source(x.shape[2])}, {0: "batch", 2: "source"})
                for x in self._cross
            ]
            return function, [*inputs, ranged(self._filled, {}), *own, *cross]

        key = "extend", _kinds(arguments), batch, has_length, self._own[0].dtype
        return self._engines.program(self._inventory, key, recipe, generates=True)

    def _described(self, name: str, tensor: torch.Tensor, batch: Range, length: Range) -> Any:
        if name == "encoder_outputs":
            return ranged(
                tensor, {0: batch, 1: _source(tensor.shape[1])}, {0: "batch", 1: "source"}
            )
        if name == "attention_mask" and self._steps.has_encoder:  # Whisper's counts frames.
            return ranged(tensor, {0: batch, 1: _source(tensor.shape[1])}, {0: "batch"})
        return ranged(tensor, {0: batch, 1: length}, {0: "batch", 1: "length"})


def _source(length: int) -> Range:
    return 1, max(length, _TYPICAL_SOURCE), UNBOUNDED


def _kinds(arguments: dict[str, torch.Tensor]) -> tuple[Any, ...]:
    return tuple((name, x.dtype) for name, x in arguments.items())
