"""Random small models whose weights are tied, tiled, transposed, merged and folded."""

import random

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS = 4


class Maker:
    """Makes weights. `choices` decides the structure, and `generator` the values."""

    def __init__(self, seed, values, device, dtype):
        self.choices = random.Random(seed)
        self.width = self.choices.choice([16, 16, 64])
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(values)
        self._made = []

    def tensor(self, *shape):
        scale = (torch.Size(shape).numel() / shape[0]) ** -0.5
        return (torch.randn(shape, generator=self._generator) * scale).to(self.device, self.dtype)

    def order(self, count):
        return torch.randperm(count, generator=self._generator).to(self.device)

    def weight(self, *shape):
        """A new one, an earlier one, or a new one in the memory of an earlier one."""
        earlier = [x for x in self._made if x.shape == shape]
        if earlier and self.choices.random() < 0.5:
            tied = self.choices.choice(earlier)
            is_square = len(shape) == 2 and shape[0] == shape[1]
            return nn.Parameter(tied.t()) if is_square and self.choices.random() < 0.3 else tied
        self._made.append(nn.Parameter(self.tensor(*shape)))
        return self._made[-1]


# Each makes a matrix [n, n] from a weight with these fractions of its sizes.
MATRICES = {
    "plain": (1, 1, lambda w: w),
    "transposed": (1, 1, lambda w: w.t()),
    "symmetric": (1, 1, lambda w: (w + w.t()) / 2),
    "flipped": (1, 1, lambda w: w.flip(0)),
    "rolled": (1, 1, lambda w: w.roll(3, 1)),
    "shuffled": (1, 1, lambda w: w.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)),
    "half used": (1, 1, lambda w: torch.cat([w[::2], w[::2]])),
    "repeated": (2, 1, lambda w: w.repeat(2, 1)),
    "tiled": (2, 2, lambda w: w.tile(2, 2).t()),
    "interleaved": (1, 2, lambda w: w.repeat_interleave(2, 1)),
    "joined": (2, 1, lambda w: torch.cat([w, w.flip(1)])),
    "padded": (2, 1, lambda w: F.pad(w, (0, 0, 0, w.shape[0]))),
}


class Product(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.form = make.choices.choice(["plain"] * 3 + list(MATRICES))
        rows, columns, _ = MATRICES[self.form]
        self.weight = make.weight(make.width // rows, make.width // columns)
        self.tiles = make.choices.choice([1, 1, 2, 4])
        self.bias = make.weight(make.width // self.tiles)

    def extra_repr(self):
        return f"{self.form}, bias in {self.tiles} tiles"

    def forward(self, x):
        bias = self.bias.repeat(self.tiles) if self.tiles > 1 else self.bias
        return F.linear(x, MATRICES[self.form][2](self.weight), bias)


class Gated(nn.Module):
    """Two products of one input, which an engine merges."""

    def __init__(self, make):
        super().__init__()
        self.gate, self.up = Product(make), Product(make)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class Indexed(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.table = make.weight(make.width, make.width)
        self.register_buffer("order", make.order(make.width))

    def forward(self, x):
        return x @ self.table[self.order] + F.embedding(self.order[:1], self.table)


class Convolved(nn.Module):
    """With a batch norm, which is folded into the filter."""

    def __init__(self, make):
        super().__init__()
        self.weight, self.bias = make.weight(CHANNELS, CHANNELS, 3, 3), make.weight(CHANNELS)
        self.gain = make.weight(CHANNELS) if make.choices.random() < 0.5 else None
        self.register_buffer("mean", make.tensor(CHANNELS))
        self.register_buffer("variance", make.tensor(CHANNELS).abs() + 0.5)

    def forward(self, x):
        y = F.conv2d(x.unflatten(1, (CHANNELS, 2, -1)), self.weight, self.bias, padding=1)
        if self.gain is not None:
            y = F.batch_norm(y, self.mean, self.variance, self.gain, self.bias)
        return y.flatten(1)


class Upsampled(nn.Module):
    """Each phase of its output has its own part of the filter, and all of the bias."""

    def __init__(self, make):
        super().__init__()
        size = make.choices.choice([2, 3, 4])
        self.weight = make.weight(CHANNELS, CHANNELS, size, size)
        self.bias = make.weight(CHANNELS)

    def forward(self, x):
        y = F.conv_transpose2d(x.unflatten(1, (CHANNELS, 2, -1)), self.weight, self.bias, stride=2)
        width = x.shape[1] // 8
        return (y[:, :, :2, :width] - y[:, :, 1:3, 1 : width + 1] / 2).flatten(1)


class Remembering(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.register_buffer("state", make.tensor(make.width))

    def forward(self, x):
        self.state.copy_((self.state + x.mean(0)) / 2)
        return x + self.state


BLOCKS = [Product, Product, Gated, Indexed, Convolved, Upsampled, Remembering]


class Model(nn.Module):
    """Equal seeds give equal structures. It takes and gives [rows, width]."""

    def __init__(self, seed, values, device, dtype):
        super().__init__()
        make = Maker(seed, values, device, dtype)
        self.width = make.width
        kinds = [Product, *make.choices.choices(BLOCKS, k=make.choices.randint(1, 2))]
        make.choices.shuffle(kinds)
        self.blocks = nn.ModuleList(kind(make) for kind in kinds)
        self.eval()

    def forward(self, x):
        for block in self.blocks:
            x = torch.tanh(block(x))
        return x
