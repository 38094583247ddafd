"""What the zoo knows of a model, and how its random weights are made to show faults."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Range = tuple[int, int, int]  # The least, the typical and the largest value of a size.


@dataclasses.dataclass
class Case:
    model: nn.Module
    # Makes random arguments from one value of each of `ranges`, passed by name.
    inputs: Callable[..., Sequence[Any]]
    ranges: Mapping[str, Range]
    # On a GPU. The host target always runs float32.
    dtype: torch.dtype = torch.half
    # For torch.export, where the sizes are not plain ranges.
    dynamic_shapes: Any = None
    # Whether the model takes that value of the named size.
    takes: Callable[[str, int], bool] = lambda name, size: True
    # A detector's results are sets of boxes.
    is_detector: bool = False
    # Whether it is compiled from TorchScript, and not from the plain module.
    is_scripted: bool = False
    # Whether axis 1 of the results is sorted by scores, whose near ties come in either order.
    is_ranked: bool = False

    def at(self, position: int) -> Sequence[Any]:
        """Arguments with every size at that position of its range."""
        return self.inputs(**{name: each[position] for name, each in self.ranges.items()})


# A recipe takes whether to keep the sizes small enough for a CPU.
Recipes = dict[str, Callable[[bool], Case]]


def batches(small: bool, typical: int = 8) -> dict[str, Range]:
    return {"batch": (1, 2, 3) if small else (1, typical, 2 * typical + 1)}


def planes(height: Range, width: Range) -> dict[str, Range]:
    return {"height": height, "width": width}


def images(batch: int, height: int, width: int) -> list[Tensor]:
    return [pictures(batch, 3, height, width)]


def pictures(*shape: int) -> Tensor:
    """Coarse patches under fine noise. Noise alone would average out to one answer."""
    coarse = torch.randn(*shape[:2], *[3] * len(shape[2:]))
    return F.interpolate(coarse, shape[2:]) * 0.8 + torch.randn(shape) * 0.5


def tokens(batch: int, length: int, vocabulary: int = 1000) -> tuple[Tensor, Tensor]:
    """Ids, and a mask that pads each row to a random length."""
    lengths = torch.randint(1, length + 1, (batch, 1))
    return torch.randint(3, vocabulary, (batch, length)), (torch.arange(length) < lengths).long()


class Fields(nn.Module):
    """Calls a model with named arguments, and returns the named parts of its result."""

    def __init__(self, model: nn.Module, takes: str, gives: str, **fixed: Any) -> None:
        super().__init__()
        self.model, self.takes, self.gives, self.fixed = model, takes.split(), gives.split(), fixed

    def forward(self, *args: Any) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self.takes, args, strict=True)), **self.fixed)
        return tuple(result[name] for name in self.gives)


class JoinedBoxes(nn.Module):
    """Joins a detector's results for a batch, since an engine has a fixed number of outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> dict[str, Tensor]:
        found = self.model(list(batch))
        owners = [torch.full_like(each["labels"], k) for k, each in enumerate(found)]
        joined = {key: torch.cat([each[key] for each in found]) for key in found[0]}
        return joined | {"picture": torch.cat(owners)}

    @staticmethod
    def split(joined: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        owners = joined["picture"]
        keys = [key for key in joined if key != "picture"]
        return [{key: joined[key][owners == k] for key in keys} for k in owners.unique()]


def shallow(model: nn.Module, repeats: int = 1) -> nn.Module:
    """Keeps the first `repeats` of each run of equal blocks."""
    for blocks in list(model.modules()):
        if not isinstance(blocks, nn.Sequential | nn.ModuleList):
            continue
        # Blocks of one kind differ in their rates of dropout.
        kinds = [re.sub(r"(DropPath|StochasticDepth|Identity)\(.*", "", repr(x)) for x in blocks]
        for k in reversed(range(repeats, len(blocks))):
            if len(set(kinds[k - repeats : k + 1])) == 1 and any(
                True for _ in blocks[k].children()
            ):
                del blocks[k]
    return model


@torch.no_grad()
def enliven(model: nn.Module, args: Sequence[Any]) -> None:
    """Makes every layer matter: no parameter stays uniform, and activations keep a unit scale."""
    for name, parameter in model.named_parameters():
        if parameter.min() != parameter.max():
            continue
        if parameter.dim() == 1 and not name.endswith("bias"):
            parameter.uniform_(0.5, 1.2)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)

    def rescale(layer: Any, operands: Any, result: Tensor) -> Tensor:
        hooks.pop(layer).remove()
        bias = 0 if layer.bias is None else layer.bias
        if not isinstance(layer, nn.Linear) and layer.bias is not None:
            bias = layer.bias.view(-1, *[1] * (result.dim() - 2))
        # A decoder's first queries may be all 0, and no weight gives those a unit scale.
        size = (result - bias).square().mean().sqrt()
        layer.weight /= size if size > 1e-6 else 1
        rescaled: Tensor = layer.forward(*operands)
        return rescaled

    def settle(norm: Any, operands: tuple[Tensor]) -> None:
        hooks.pop(norm).remove()
        variance, mean = torch.var_mean(operands[0].transpose(0, 1).flatten(1), 1, correction=0)
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance + 0.1 * operands[0].var() + 1e-4)

    hooks: dict[nn.Module, Any] = {}
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            hooks[layer] = layer.register_forward_hook(rescale)
        elif isinstance(layer, nn.modules.batchnorm._BatchNorm):
            hooks[layer] = layer.register_forward_pre_hook(settle)
    model(*args)
    for hook in hooks.values():
        hook.remove()
