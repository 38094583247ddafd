"""The error for a model that does something in Python which no engine can repeat."""

from __future__ import annotations

from .._core import Unsupported

STATE_ADVICE = (
    "An engine keeps only tensors of a fixed shape from call to call. Start that state as such a "
    "tensor, or pass it in and out. If just the first call sets the model up, make it beforehand."
)


class Untraceable(Unsupported):
    """A call of the model does something that no engine would do again."""


def refusal(problem: str, advice: str = STATE_ADVICE) -> Untraceable:
    return Untraceable(f"{problem}\n  {advice}")
