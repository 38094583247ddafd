"""Greedy decoding and sampling, with the host off the critical path.

Processors, criteria and streamers are called as transformers calls them, and in its order. The
difference is that each step is launched before the host waits for the token that the step takes.
If that token ends the text, the step is discarded.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import generation

from ._decode_state import Decoding


class _Stopping:
    """Which rows have finished. The usual criteria need no work on the device."""

    def __init__(self, criteria: Any, rows: int) -> None:
        self.finished = [False] * rows
        self.max_length = float("inf")
        self.others = generation.StoppingCriteriaList()
        self._ends: set[int] = set()
        self._deadline = float("inf")
        for each in criteria:
            if type(each) is generation.MaxLengthCriteria:
                self.max_length = min(self.max_length, each.max_length)
            elif type(each) is generation.EosTokenCriteria:
                self._ends.update(each.eos_token_id.flatten().tolist())
            elif type(each) is generation.MaxTimeCriteria:
                self._deadline = min(self._deadline, each.initial_timestamp + each.max_time)
            else:
                self.others.append(each)

    def note(self, rows: list[list[int]]) -> bool:
        """Takes each row's token and the verdict of `others`. Returns whether a row just ended."""
        before, is_late = self.finished, time.time() > self._deadline
        self.finished = [
            was or is_late or token in self._ends or any(verdict)
            for was, (token, *verdict) in zip(before, rows, strict=True)
        ]
        return self.finished != before


def _reader(device: torch.device) -> Callable[[torch.Tensor], Callable[[], Any]]:
    """Reads a tensor later, without waiting for what has been launched in between."""
    if device.type != "cuda":
        return lambda tensor: tensor.tolist
    main, ready = torch.cuda.current_stream(device), torch.cuda.Event()
    side = torch.cuda.Stream(device, priority=-1)  # PyTorch reuses streams; these are seldom busy.

    def mark(tensor: torch.Tensor) -> Callable[[], Any]:
        ready.record(main)

        def read() -> Any:
            ready.synchronize()
            with torch.cuda.stream(side):
                return tensor.tolist()

        return read

    return mark


def generate_tokens(
    decoding: Decoding,
    prompt: torch.Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> tuple[torch.Tensor, dict[str, Any]]:
    """The sequences, and their scores and logits if those are wanted."""
    prediction = decoding.prediction
    assert prediction is not None
    device = prompt.device
    stopping, later = _Stopping(criteria, len(prompt)), _reader(device)
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pieces, length, finished = [prompt], prompt.shape[1], None

    def sequences() -> torch.Tensor:
        pieces[:] = [torch.cat(pieces, 1)] if len(pieces) > 1 else pieces
        return pieces[0]

    while True:
        processed = processors(sequences(), prediction.logits) if processors else prediction.logits
        if scores is not None:
            scores += (processed,)
        if logits is not None:
            logits += (prediction.logits,)
        if config.do_sample:
            tokens = torch.multinomial(processed.softmax(-1), 1)
        elif processors or prediction.best is None:
            tokens = processed.argmax(-1, keepdim=True)
        else:
            tokens = prediction.best
        if finished is not None:
            tokens = torch.where(finished, config._pad_token_tensor, tokens)
        pieces.append(tokens)
        length += 1

        news = tokens
        if stopping.others:
            news = torch.cat((tokens, stopping.others(sequences(), scores)[:, None]), 1)
        read, kept = later(news), decoding.length
        is_last = length >= stopping.max_length
        # A full cache, or the end of a table of positions, is an error only if the text goes on.
        is_ahead = not is_last and decoding.length < min(decoding.limit, decoding.positions)
        if is_ahead:
            prediction = decoding.advance(tokens)
        rows = read()
        if streamer is not None:
            streamer.put(torch.tensor([row[0] for row in rows], device="cpu"))
        has_changed = stopping.note(rows)
        if is_last or all(stopping.finished):
            break
        if has_changed and pads:
            finished = torch.tensor(stopping.finished, device=device)[:, None]
        if not is_ahead:
            prediction = decoding.advance(tokens)
    decoding.length = kept
    if streamer is not None:
        streamer.end()
    return sequences(), {"scores": scores, "logits": logits}
