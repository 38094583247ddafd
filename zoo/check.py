"""Compiles one model of the zoo as one engine, and compares it with eager and with a refit."""

from __future__ import annotations

import contextlib
import copy
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision.models.detection.roi_heads import paste_masks_in_image

import torch_kiln
from torch_kiln._pytorch import jit
from torch_kiln._runtime.engine import open_program

from .case import Case, JoinedBoxes, enliven
from .points import points_of

LEAST, TYPICAL, LARGEST = range(3)
_FLOAT32_LIMIT = 1e-4
_LEAST_BOXES = 10

Found = dict[str, Tensor]


class Mismatch(Exception):
    pass


class Subject:
    """A model with its engine. Both take arguments in `dtype`, and `exact` takes float32."""

    def __init__(
        self, recipe: Callable[[bool], Case], device: str, level: int | None = None
    ) -> None:
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        self.device = device
        with torch.device(device):
            self.case = recipe(device == "cpu")
        self.exact = self.case.model.eval().to(device).requires_grad_(False)
        sizes = {name: each[TYPICAL] for name, each in self.case.ranges.items()}
        # Statistics of too few samples make a model amplify the differences of the next ones.
        sizes |= {"batch": 8} if sizes.get("batch", 1) > 1 else {}
        with torch.device(device):
            args = self.case.inputs(**sizes)
        enliven(self.exact, args)
        self.dtype = torch.float32 if device == "cpu" else self.case.dtype
        self.eager = self.exact
        if self.dtype != torch.float32:
            self.eager = copy.deepcopy(self.exact).to(self.dtype)
            self.exact.load_state_dict(self.eager.state_dict())
        start = time.perf_counter()
        self._level = level
        self._source, self._inputs = self._traced()
        self.module, self.compiled = self._compile(self._source)
        self.build_seconds = time.perf_counter() - start

    def arguments(self, position: int, dtype: torch.dtype | None = None) -> Any:
        with torch.device(self.device):
            return _cast(self.case.at(position), dtype or self.dtype)

    def _traced(self) -> tuple[Any, Any]:
        """A form of the model that shares its weights, and the inputs to compile that for."""
        case = self.case
        if case.is_scripted:
            return jit.script(self.eager), self.arguments(TYPICAL)
        with torch.device("meta"):
            examples = [_cast(case.at(k), self.dtype) for k in (LEAST, TYPICAL, LARGEST)]
        inputs = [
            torch_kiln.Input(
                min_shape=low.shape, opt_shape=opt.shape, max_shape=high.shape, dtype=opt.dtype
            )
            for low, opt, high in zip(*examples, strict=True)
        ]
        if not case.dynamic_shapes:
            return self.eager, inputs
        # Export takes a size of 1 for a constant.
        args = tuple(torch.zeros_like(x, device=self.device) for x in examples[LARGEST])
        return torch.export.export(self.eager, args, dynamic_shapes=case.dynamic_shapes), inputs

    def _compile(self, source: Any) -> tuple[Any, Callable[..., Any]]:
        """The compiled module, and a function that gives what the model does."""
        compiled = torch_kiln.compile(
            source,
            inputs=self._inputs,
            device=self.device,
            require_full_compilation=True,
            optimization_level=self._level,
        )
        if self.case.is_scripted:
            return compiled._kiln_module, lambda *args: compiled(*args)[1]
        return compiled, compiled

    def check(self) -> dict[str, Any]:
        """The errors at the typical size. Raises if there is a mismatch at any size."""
        names = [name for name, _ in self.module.named_children() if name.startswith("_run_on_")]
        if names != ["_run_on_acc_0"]:
            raise Mismatch(f"it is not one engine but {names}")
        for position in (LEAST, LARGEST) if self.case.ranges else ():
            self._measure(self.compiled, self.arguments(position))
        return self._measure(self.compiled, self.arguments(TYPICAL))

    def check_points(self) -> dict[str, Any]:
        """Calls the engine all over its range, and also a copy that has been in a .kiln file."""
        with tempfile.TemporaryDirectory(prefix="kiln-zoo-") as folder:
            torch_kiln.save(self.module, path := f"{folder}/model.kiln")
            loaded = torch_kiln.load(path, device=self.device, optimization_level=self._level)
            points = points_of(self.case)
            for sizes in points:
                with torch.device(self.device):
                    args = _cast(self.case.inputs(**sizes), self.dtype)
                with _saying(f"at {sizes}"):
                    self._compare(actual := self.compiled(*args), args)
                with _saying(f"from a .kiln file, at {sizes}"):
                    again = loaded(*args)[1] if self.case.is_scripted else loaded(*args)
                    if not _are_equal(again, actual):
                        self._compare(again, args)
        programs = open_program(self.module.engines()[0].program).graph.program_count()
        return {"points": len(points), "programs": programs}

    def check_refit(self) -> dict[str, Any]:
        """Compiles the model with other weights, refits that, and compares it with `compiled`."""
        with _other_weights(self.eager):
            source = self._source
            # Tracing takes most of the time, and only the typical sizes' program is called here.
            if source is self.eager and not self.case.is_detector:
                source = torch_kiln.dynamo.trace(source, self._inputs)
            module, refitted = self._compile(source)
        args = self.arguments(TYPICAL)
        fresh = self.compiled(*args)
        # With other weights a detector may find nothing, which its engine refuses.
        if not self.case.is_detector and _are_equal(refitted(*args), fresh):
            raise Mismatch("other weights give the same results")
        torch_kiln.refit(module, self.eager.state_dict())
        if not (is_equal := _are_equal(refitted(*args), fresh)):
            # On a GPU the two may have other kernels, and some kernels add up in no fixed order.
            if self.device == "cpu":
                raise Mismatch("a refit gives other results than a fresh compile")
            with _saying("after a refit"):
                self._measure(refitted, args)
        return {"refit": "the same bits" if is_equal else "the same within rounding"}

    def _measure(self, compiled: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
        return self._compare(compiled(*args), args, inputs_must_matter=True)

    def _compare(
        self, actual: Any, args: Sequence[Any], inputs_must_matter: bool = False
    ) -> dict[str, Any]:
        if self.case.is_detector:
            return self._compare_boxes(actual, args)
        eager = self.eager(*args)
        if _describe(actual) != _describe(eager):
            raise Mismatch(f"the results are {_describe(actual)}, not {_describe(eager)}")
        if self.case.is_ranked:
            actual = _in_order_of(eager, actual)
        wide = _cast(args, torch.float32)
        exact = eager if self.eager is self.exact else self.exact(*wide)
        error, eager_error = _error(actual, exact), _error(eager, exact)
        if not math.isfinite(eager_error):
            raise Mismatch(f"eager's own results are not finite in {self.dtype}")
        limit = _FLOAT32_LIMIT if self.eager is self.exact else 1.5 * eager_error
        if not error <= limit:
            raise Mismatch(f"the error at {_describe(args)} is {error:.1e}, above {limit:.1e}")
        if inputs_must_matter and args[0].shape[0] > 1:
            for y in tree_leaves(exact):
                if not (spread := _error(y.roll(1, 0), y)) > max(3 * limit, 0.01):
                    raise Mismatch(f"the results of different inputs differ by only {spread:.1e}")
        return {"error": error, "eager_error": eager_error}

    def _compare_boxes(self, actual: Any, args: Sequence[Any]) -> dict[str, Any]:
        eager, unpasted = _detections(self.eager, args)
        actual = _by_picture(actual)
        if len(eager) > 1 and torch.equal(*(each["scores"][:_LEAST_BOXES] for each in eager[:2])):
            raise Mismatch("different pictures give the same scores")
        errors = _errors_of_boxes(actual, eager, unpasted)
        results = [(error, 0.0) for error in errors.values() if error <= _FLOAT32_LIMIT]
        if beyond := [key for key, error in errors.items() if not error <= _FLOAT32_LIMIT]:
            # Eager's own rounding may be as large, so float64 decides.
            exact = _detections(copy.deepcopy(self.eager).double(), _cast(args, torch.float64))
            ours, theirs = (_errors_of_boxes(each, *exact) for each in (actual, eager))
            for key in beyond:
                if not ours[key] <= 1.5 * theirs[key]:
                    raise Mismatch(f"the {key} are off by {ours[key]:.1e}, not {theirs[key]:.1e}")
                results.append((ours[key], theirs[key]))
        error, eager_error = max(results)
        return {"error": error, "eager_error": eager_error, "boxes": len(eager[-1]["boxes"])}


@contextlib.contextmanager
def _saying(where: str) -> Iterator[None]:
    try:
        yield
    except (Mismatch, torch_kiln.InputError) as error:
        raise Mismatch(f"{where}, {error}") from error


@contextlib.contextmanager
def _other_weights(model: torch.nn.Module) -> Iterator[None]:
    """Changes each float of the state dict, and keeps its sign."""
    own = copy.deepcopy(model.state_dict())
    for x in model.state_dict().values():
        if x.is_floating_point():
            x *= 0.25 + torch.rand_like(x) / 2
    try:
        yield
    finally:
        for name, x in model.state_dict().items():
            x.copy_(own[name])


def _are_equal(a: Any, b: Any) -> bool:
    return _describe(a) == _describe(b) and all(map(torch.equal, tree_leaves(a), tree_leaves(b)))


def _in_order_of(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> list[Tensor]:
    """For each expected row along axis 1, the nearest actual one."""
    theirs, ours = (torch.cat(list(each), 2).double() for each in (expected, actual))
    order = torch.cdist(theirs, ours).argmin(2, keepdim=True)
    return [x.take_along_dim(order, 1) for x in actual]


def _by_picture(found: Found | list[Found]) -> list[Found]:
    return JoinedBoxes.split(found) if isinstance(found, dict) else found


def _detections(model: Any, args: Sequence[Any]) -> tuple[list[Found], list[Tensor]]:
    """What a detector finds in each picture, and any masks before they are pasted."""
    unpasted: list[Tensor] = []

    def keep_masks(_: Any, __: Any, found: Any) -> None:
        unpasted.extend(each["masks"] for each in found[0])

    with contextlib.ExitStack() as stack:
        if heads := getattr(model, "roi_heads", None):
            stack.enter_context(heads.register_forward_hook(keep_masks))
        return _by_picture(model(*args)), unpasted


def _errors_of_boxes(
    actual: list[Found], expected: list[Found], unpasted: list[Tensor]
) -> dict[str, float]:
    errors: dict[str, float] = {}
    for k, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        counts = [len(each["boxes"]) for each in (ours, theirs)]
        if counts[0] != counts[1] or counts[1] < _LEAST_BOXES:
            raise Mismatch("{} boxes are found, and {} expected".format(*counts))
        # Boxes whose scores are within rounding of each other come in either order.
        order = (_signatures(theirs)[:, None] - _signatures(ours)).abs().amax(2).argmin(1)
        ours = {key: ours[key][order] for key in theirs}
        if unpasted:
            # Pasting rounds a box to whole pixels, so its last bit can move a whole mask.
            size = theirs["masks"].shape[-2:]
            theirs = theirs | {"masks": paste_masks_in_image(unpasted[k], ours["boxes"], size)}
        errors |= {f"{key} of picture {k}": _error(ours[key], theirs[key]) for key in theirs}
    return errors


def _signatures(found: Found) -> Tensor:
    kinds = torch.stack([found["labels"], found["scores"]], 1)
    return torch.cat([found["boxes"], 1000 * kinds], 1)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)


def _describe(value: Any) -> list[str]:
    return [f"{x.dtype}{list(x.shape)}" for x in tree_leaves(value)]


def _error(actual: Any, exact: Any) -> float:
    """The largest relative L2 error of any tensor, or NaN."""
    pairs = zip(tree_leaves(actual), tree_leaves(exact), strict=True)
    errors = [(a.double() - e).norm() / e.double().norm() for a, e in pairs]
    return float(torch.stack(errors).max())
