"""A model to quantize, and a way to see which of its layers are."""

import re

from torch import nn


def stack(*widths):
    layers = [m for a, b in zip(widths, widths[1:]) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def products(compiled):
    """The dtypes of each matmul's or convolution's two operands."""
    listing = compiled._run_on_acc_0.engine.listing()
    return re.findall(
        r"run (?:matmul|conv).*\n(?:.*\n)*?\s*@\d+ (\w+)\[.*\n\s*@\d+ (\w+)\[", listing
    )
