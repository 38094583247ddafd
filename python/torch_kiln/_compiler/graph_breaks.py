"""The module for a model that is no single graph. It runs under `torch.compile`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from typing import Any

import torch

from .._common.settings import CompilationSettings
from .._core import Unsupported
from .._frontend.other_ways import NoSingleGraph, examples_for
from .._pytorch.export_internals import leaving_failed_frames_to_python
from .._pytorch.internals import pytree
from .._pytorch.quiet import quietly, without_logs
from .._runtime.compare import same_draws
from .._tracing.checked_tracer import keeping_attributes
from ..logging import _logger
from .dynamo_backend import backend
from .pipeline import IncompleteCompilation


class GraphBreakModule(torch.nn.Module):
    """Runs the model's Python code, and engines for the graphs between its graph breaks.

    It reads the weights and the state of `model`, of which it holds no copy.
    """

    def __init__(self, model: torch.nn.Module, settings: CompilationSettings, reason: str) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self._settings = settings
        # `compiled_module_of` gives this as its reason for refusing the module.
        self._kiln_graph_breaks = reason
        # Where the caller's inputs may be, if the model has been moved from there.
        self._home: torch.device | None = None

    @functools.cached_property
    def _run(self) -> Any:
        fields = dataclasses.fields(self._settings)
        options = {each.name: getattr(self._settings, each.name) for each in fields}
        compiled: Any = torch.compile(
            self.model, backend=functools.partial(backend, options=options)
        )
        return compiled.__call__  # Not the module itself, which would become a second child.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._home is not None:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._moved, (args, kwargs))
        is_lenient = not self._settings.pass_through_build_failures
        with torch.no_grad(), without_logs(), leaving_failed_frames_to_python(is_lenient):
            return self._run(*args, **kwargs)

    def _moved(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self._settings.device) if x.device == self._home else x

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_run"}


def with_graph_breaks(
    model: torch.nn.Module,
    given: tuple[tuple[Any, ...], dict[str, Any]],
    settings: CompilationSettings,
    reason: NoSingleGraph,
) -> GraphBreakModule:
    """Builds the engines that the example inputs reach. Later calls build any others."""
    problem = f"the model cannot be one graph, because {reason}"
    if settings.require_full_compilation:
        raise IncompleteCompilation(f"require_full_compilation is set, but {problem}") from None
    if setting := _setting_for_one_graph(settings):
        raise Unsupported(f"{setting} needs one graph, but {problem}") from None
    _logger.warning(
        "The model runs in Python with graph breaks, and cannot be saved, because %s", reason
    )

    tensors = *model.parameters(), *model.buffers(), *pytree.tree_leaves(examples_for(model, given))
    homes = [x.device for x in tensors if torch.is_tensor(x)]
    is_elsewhere = bool(homes) and settings.device not in homes
    if is_elsewhere:
        model = copy.deepcopy(model).to(settings.device)
    module = GraphBreakModule(model, settings, str(reason))
    module._home = homes[0] if is_elsewhere else None

    args, kwargs = examples_for(model, given)
    # Random examples may be invalid. Any other error comes again with the first call.
    ignored = () if settings.pass_through_build_failures else (Exception,)
    with quietly(), same_draws(), keeping_attributes(model, roots=dict(args=args, kwargs=kwargs)):
        with contextlib.suppress(*ignored):
            module(*args, **kwargs)
    return module


def _setting_for_one_graph(settings: CompilationSettings) -> str | None:
    if settings.output_format not in (None, "graph_module", "fx"):
        return f"output_format={settings.output_format!r}"
    is_calibrated = settings.quantize in ("fp8", "int8") or settings.calibrator
    return "calibration" if is_calibrated or settings.quantize_error_budget is not None else None
