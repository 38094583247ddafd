"""Warns of a model that is compiled before `eval()`, if that changes what it computes."""

from __future__ import annotations

import inspect

from torch import nn
from torch.export import ExportedProgram

from .._graph.aliasing import bound_arguments
from ..logging import _logger

# In a program's metadata: a layer that was traced in training mode, and whose code asks for that.
_TRAINING_LAYER = "kiln_training_layer"


def note_training(program: ExportedProgram, model: nn.Module) -> None:
    for name, layer in model.named_modules():
        forward = inspect.unwrap(inspect.getattr_static(type(layer), "forward"))
        if layer.training and "training" in getattr(
            getattr(forward, "__code__", 0), "co_names", ()
        ):
            program.graph_module.meta[_TRAINING_LAYER] = f"'{name}'" if name else "its forward"
            return


def warn_of_training(program: ExportedProgram) -> None:
    if where := program.graph_module.meta.get(_TRAINING_LAYER) or _training_op(program):
        _logger.warning(
            "The model is in training mode, which changes what %s does, and the compiled module "
            "stays so: dropout draws, and norms update their statistics. For inference, call "
            "eval() on the model before compiling it.",
            where,
        )


def _training_op(program: ExportedProgram) -> str | None:
    for node in program.graph.nodes:
        given = {argument.name: value for argument, value in bound_arguments(node)}
        drops = given.get("train") and (given.get("p") or given.get("dropout"))
        if drops or (given.get("training") and given.get("running_mean") is not None):
            return str(node.target)
    return None
