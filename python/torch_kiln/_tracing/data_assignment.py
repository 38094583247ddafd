"""Traces `x.data = y`, which `torch.export` ignores."""

from __future__ import annotations

import sys

from torch import Tensor

from .._common.source_files import line_of
from .._pytorch.internals import untraced
from .untraceable import Untraceable
from .value_numbering import Trace, layout_of


def set_data(x: Tensor, y: Tensor) -> None:
    trace = Trace()
    with untraced():
        if trace.is_same(x, y):  # As `x.data *= 2` ends.
            return
        is_given = trace.is_given(x)
        is_like_a_write = is_given and layout_of(x) == layout_of(y) and not trace.has_views(x)
    if not is_given:
        trace.rebind(x, y.detach())
    elif is_like_a_write:
        x.detach().copy_(y.detach().clone())
    else:
        raise Untraceable(
            f"the model assigns to the `data` of an input or a weight at {line_of(sys._getframe())}"
            ". An engine follows that only if the dtype and the shape stay, and no view of the "
            "tensor is in use."
        )
