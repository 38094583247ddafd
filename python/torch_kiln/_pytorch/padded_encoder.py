"""For inference, `nn.TransformerEncoder` drops the padded positions, and puts zeros there.

While it is traced it takes its path for training, which leaves other numbers in their place.
"""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

_original = nn.TransformerEncoder.forward


def encoders_as_in_inference() -> Any:
    """Returns a context in which a traced encoder gives zeros at padded positions."""
    return mock.patch.object(nn.TransformerEncoder, "forward", _forward)


def _forward(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    result = _original(self, src, mask, src_key_padding_mask, is_causal)
    if src_key_padding_mask is None or mask is not None or not _drops_padding(self, src):
        return result
    padded = src_key_padding_mask != 0
    is_at_the_ends = ((padded.cumsum(1) > 0) == padded).all()
    zeros = torch.zeros_like(result[:1, :1])
    filler = zeros if self.norm is None else self.norm(zeros)
    return torch.where((padded & is_at_the_ends)[..., None], filler, result)


def _drops_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        and torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not encoder.layers[0].training
        and src.dim() == 3
        and not torch.is_autocast_enabled()
    )
