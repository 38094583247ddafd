"""Small models that the tests of several stages share."""

import torch
from torch import nn

from torch_kiln import Input

ROWS = dict(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(16, 8))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total.add_(x.sum(0))
        return self.total * 2


@torch.library.custom_op("kiln_tests::foreign", mutates_args=())
def foreign(x: torch.Tensor) -> torch.Tensor:
    return x.sin().contiguous()


foreign.register_fake(lambda x: x.new_empty(x.shape))


def sandwich(x):
    """Has an op that Kiln lacks between two that it has."""
    return foreign(x.exp() + 1).tanh() * 2


def batches(*rest):
    return Input(min_shape=(1, *rest), opt_shape=(2, *rest), max_shape=(8, *rest))
