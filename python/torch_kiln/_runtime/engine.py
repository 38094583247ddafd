"""An engine as a `torch.nn.Module`, and as the op `kiln::run` for graphs that are traced again.

The op takes a program (a .kiln file without weights, on the engine's device), its weights, the
inputs that it writes, the other tensor inputs, the int inputs, and a `spec` in JSON. The spec says
how these interleave and what the outputs look like, since a shape function cannot read the program.
`kiln::call` is the same but writes nothing: the new values of the state follow its outputs.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import ctypes
import functools
import json
import re
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import _core
from .._pickles import stable_pickle
from .._pytorch.internals import count_dispatch_modes, increment_version, is_jit_tracing
from ..logging import _logger, _warn_once
from .cache import Cache, engine_key, program_of
from .debug_hooks import build_observed
from .output_shapes import describe_outputs, empty_outputs

_SPEC_VERSION = 1
_PACKED = "packed_"
# The kinds of an engine's inputs, as they are spelled in a spec.
WRITTEN, READ, SIZE = "wrs"

Run = Callable[..., tuple[Any, ...]]


@functools.cache
def library_dirs() -> list[str]:
    """The folders in which NVIDIA's libraries may be."""
    return _core.library_folders([entry for entry in sys.path if entry.isprintable()])


# For each engine that is not tuned yet: the function that gives its code to a custom cache.
_to_keep: weakref.WeakKeyDictionary[_core.Engine, Callable[[_core.Code | None], None]] = (
    weakref.WeakKeyDictionary()
)


def build_engine(
    graph: _core.Graph,
    device: torch.device,
    options: Mapping[str, Any],
    cache: Cache,
    code: _core.File | None = None,
) -> _core.Engine:
    """Builds an engine, reusing what fits of the kernels and tactics in `code`.

    Call `loaded` after its weights are loaded.
    """
    key = None if code or cache.custom is None else engine_key(graph, device, options)
    code = cache.recall(key) if key else code
    engine = build_observed(
        graph,
        target="cuda" if device.type == "cuda" else "host",
        device=device.index or 0,
        library_dirs=library_dirs(),
        code=code,
        **cache.arguments(),
        **options,
    )
    if device.type == "cuda":
        _warn_of_lacking_fp8(graph, device, options.get("arch"))
    if key and cache.writes and not code:
        _to_keep[engine] = lambda made: cache.keep(key, program_of(graph, options, [made]))
    return engine


def _warn_of_lacking_fp8(graph: _core.Graph, device: torch.device, arch: str | None) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    capability = int(arch.removeprefix("sm_").rstrip("a")) if arch else 10 * major + minor
    if capability < 89 and re.search(r"= (cast|input)\(\S*\) e4m3", graph.text(origins=False)):
        _warn_once(
            f"sm_{capability} has no FP8 tensor cores, so FP8 layers multiply in 16 bits. "
            "The results are as good, but no faster."
        )


def loaded(engine: _core.Engine) -> None:
    """Gives a custom cache the engine's code, which is complete once a load has tuned it."""
    if keep := _to_keep.pop(engine, None):
        keep(engine.code())


def tensor_of(content: bytes, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(content), dtype=torch.uint8).to(device, copy=True)


def content_of(program: torch.Tensor) -> bytes:
    here = program.cpu().contiguous()
    return ctypes.string_at(here.data_ptr(), here.nbytes)


def open_program(program: torch.Tensor) -> _core.File:
    return _core.File.from_bytes(content_of(program))


def announcing_writes(engine: _core.Engine, kinds: str) -> Run:
    """Wraps `engine` so that it bumps the versions of the inputs it writes, as in-place ops do."""
    written = [position for position, kind in enumerate(kinds) if kind == WRITTEN]
    if not written:
        return engine

    def run(*inputs: Any) -> tuple[Any, ...]:
        outputs = engine(*inputs)
        increment_version([inputs[position] for position in written])
        return outputs

    return run


def is_being_traced() -> bool:
    """Whether PyTorch is recording this thread's ops, and so would miss a direct call of an engine.

    `is_compiling` would also be true while another thread exports.
    """
    return is_dynamo_compiling() or is_jit_tracing() or count_dispatch_modes() > 0


def make_spec(
    kinds: str,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    options: Mapping[str, Any],
    keeps_strides: bool,
) -> str:
    """The spec of an engine with these example inputs and outputs."""
    described = describe_outputs(inputs, outputs, keeps_strides)
    spec = {"version": _SPEC_VERSION, "inputs": kinds, "outputs": described, "options": options}
    return json.dumps(spec, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def read_spec(text: str) -> Any:
    spec = json.loads(text)
    if spec["version"] > _SPEC_VERSION:
        raise _core.Unsupported("this module was saved by a newer Kiln. Upgrade torch-kiln.")
    return spec


_may_write = contextvars.ContextVar("may_write", default=True)


@contextlib.contextmanager
def without_writes() -> Iterator[None]:
    """Traces engines that have state as `kiln::call`, since Inductor cannot take `kiln::run`."""
    token = _may_write.set(False)
    try:
        yield
    finally:
        _may_write.reset(token)


@stable_pickle
class EngineModule(torch.nn.Module):
    """One engine with its weights. It takes flat inputs, and returns one output or a tuple."""

    program: torch.Tensor

    def __init__(
        self,
        graph: _core.Graph,
        weights: Callable[[Collection[int]], Sequence[Any]],
        spec: str,
        device: torch.device,
        cache: Cache,
        file: _core.File | None = None,
        missing: Collection[int] = (),
    ) -> None:
        """Builds the engine and loads its weights.

        `weights(packed)` returns the tensors for the module to keep. Those at the positions
        `packed` are only read, and may be on the CPU or be `file` itself: the engine copies them
        into its own layout, and the module keeps views of that. The module cannot be called until a
        refit has supplied the weights at the positions `missing`.
        """
        super().__init__()
        self.spec, self.missing = spec, set(missing)
        self.kinds: str = read_spec(spec)["inputs"]
        self.returns_size = [each is None for each in read_spec(spec)["outputs"]]
        self.register_load_state_dict_post_hook(reload_after_loading)

        options = read_spec(spec)["options"]
        self.engine = build_engine(graph, device, options, cache, file)
        self.run = announcing_writes(self.engine, self.kinds)
        given = weights(() if missing else self.engine.packed())
        self.weight_names = [f"weight_{index}" for index in range(len(given))]
        self._start(given)
        is_extended = file and file.graph.program_count() < graph.program_count()
        if file and not is_extended and (note := self.engine.rebuild_note()):
            _logger.warning("%s", note)
        kept = file.manifest().code if file and not is_extended else ()
        code = [*kept, None if missing else self.engine.code()]
        program = tensor_of(program_of(graph, options, code), device)
        self.register_buffer("program", program, persistent=False)
        _engines[program.untyped_storage()] = self.engine, self.run

    def weights(self) -> list[torch.Tensor]:
        """The weight buffers. A view of a packed weight may have more axes than in the model."""
        return [getattr(self, name) for name in self.weight_names]

    @torch.inference_mode(False)
    def _start(self, given: Sequence[Any]) -> None:
        packed = set(() if self.missing else self.engine.packed())
        shapes = enumerate(self.engine.weight_shapes())
        given = [given[k] if k in packed else _dense(given[k], shape) for k, shape in shapes]
        self._buffers.update(zip(self.weight_names, given, strict=True))
        self.reload()

    def reload(
        self, changed: Collection[int] = (), overwrite: Callable[[], None] | None = None
    ) -> None:
        """Prepares the weights again, after `overwrite` has written those with ids in `changed`."""
        weights = self.weights()
        missing = {k for k in self.missing if id(weights[k]) not in changed}
        if not missing:
            self.engine.load(weights, borrow=True, overwrite=overwrite)
            loaded(self.engine)
            with torch.inference_mode(False):
                views = dict(zip(self.engine.packed(), self.engine.views(), strict=True))
                # From a GPU, torch.export.save stores views wrongly unless it also has their whole.
                storages = {view.untyped_storage(): view for view in views.values()}
                for k, (storage, view) in enumerate(storages.items()):
                    if f"{_PACKED}{k}" not in self._buffers:
                        self._buffers[f"{_PACKED}{k}"] = view.new_empty(0).set_(storage)
            if any(weights[k] is not view for k, view in views.items()):
                self._buffers.update((self.weight_names[k], view) for k, view in views.items())
                self.engine.load(self.weights(), borrow=True)
        elif overwrite:
            overwrite()
        self.missing = missing

    def dense(self) -> EngineModule:
        """A copy that assumes no 2:4 pattern in its weights."""
        graph = open_program(self.program).graph.without_sparsity()
        return self.on(self.program.device, lambda x: x, graph)

    def on(
        self, device: torch.device, moved: Callable[[Any], Any], graph: _core.Graph | None = None
    ) -> EngineModule:
        """A copy for another device. Weights that are streamed stay where they are."""
        held, file = self.weights(), open_program(self.program)

        def weights(packed: Collection[int]) -> list[torch.Tensor]:
            stays = lambda k: self.engine.budget is not None or (k in packed and held[k].is_cpu)  # noqa: E731
            return [x if stays(k) else moved(x) for k, x in enumerate(held)]

        graph, code = (graph, None) if graph else (file.graph, file)
        return EngineModule(graph, weights, self.spec, device, Cache.of(), code, self.missing)

    def forward(self, *inputs: Any) -> Any:
        outputs = self._as_op(inputs) if is_being_traced() else self.run(*inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _as_op(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        state, tensors, sizes = sort_by_kind(inputs, self.kinds)
        op = torch.ops.kiln.run if state and _may_write.get() else torch.ops.kiln.call
        results = op(self.program, self.weights(), state, tensors, sizes, self.spec)
        for old, new in zip(state, results[len(self.returns_size) :], strict=False):
            old.copy_(new)
        pairs = zip(results, self.returns_size, strict=False)
        return tuple(result.item() if is_size else result for result, is_size in pairs)

    def __getstate__(self) -> dict[str, Any]:
        kept = {key: value for key, value in vars(self).items() if key not in ("engine", "run")}
        buffers = {name: x for name, x in self._buffers.items() if not name.startswith(_PACKED)}
        # The hook would be pickled by its path.
        hooks = copy.copy(self._load_state_dict_post_hooks)
        for key in [key for key, hook in hooks.items() if hook is reload_after_loading]:
            del hooks[key]
        return kept | {
            "_buffers": buffers,
            "_load_state_dict_post_hooks": hooks,
            "budget": self.engine.budget,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        budget = state.pop("budget")
        super().__setstate__(state)
        if reload_after_loading not in self._load_state_dict_post_hooks.values():
            self.register_load_state_dict_post_hook(reload_after_loading)
        self.engine, self.run = _engine_for(self.program, self.spec)
        if budget is not None:
            self.engine.budget = min(budget, self.engine.budget or 0)
        self._start(self.weights())


def _dense(weight: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return (weight if weight.dim() == len(shape) else weight.reshape(shape)).contiguous()


def reload_after_loading(module: EngineModule, _keys: Any) -> None:
    module.reload()


def sort_by_kind(inputs: Sequence[Any], kinds: str) -> list[list[Any]]:
    """Splits an engine's inputs into the op's `state`, `inputs` and `sizes`."""
    pairs = list(zip(inputs, kinds, strict=True))
    return [[each for each, kind in pairs if kind == wanted] for wanted in (WRITTEN, READ, SIZE)]


def _interleave(kinds: str, *groups: Sequence[Any]) -> list[Any]:
    queues = dict(zip((WRITTEN, READ, SIZE), map(iter, groups), strict=True))
    return [next(queues[kind]) for kind in kinds]


# An engine lives as long as the memory of its program.
_engines: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[_core.Engine, Run]] = (
    weakref.WeakKeyDictionary()
)


_copies: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()
_building = threading.RLock()


def _engine_for(program: torch.Tensor, spec: str) -> tuple[_core.Engine, Run]:
    storage = program.untyped_storage()
    with _building:
        if storage not in _engines:
            file, read = open_program(program), read_spec(spec)
            engine = build_engine(file.graph, program.device, read["options"], Cache.of(), file)
            if note := engine.rebuild_note():
                _logger.warning("%s", note)
            _engines[storage] = engine, announcing_writes(engine, read["inputs"])
        return _engines[storage]


def _run(
    program: torch.Tensor,
    weights: list[torch.Tensor],
    state: list[torch.Tensor],
    inputs: list[torch.Tensor],
    sizes: list[int],
    spec: str,
) -> list[torch.Tensor]:
    engine, run = _engines.get(program.untyped_storage()) or _engine_for(program, spec)
    if not engine.refresh(weights):
        # That engine holds its module's weights, so others need an engine of their own.
        with _building:
            if (storage := program.untyped_storage()) not in _copies:
                _copies[storage] = program.clone()
        return _run(_copies[storage], weights, state, inputs, sizes, spec)
    outputs = run(*_interleave(read_spec(spec)["inputs"], state, inputs, sizes))
    return [torch.tensor(x, device="cpu") if isinstance(x, int) else x for x in outputs]


def _run_fake(
    program: torch.Tensor,
    weights: list[torch.Tensor],
    state: list[torch.Tensor],
    inputs: list[torch.Tensor],
    sizes: list[int],
    spec: str,
) -> list[torch.Tensor]:
    read = read_spec(spec)
    given = _interleave(read["inputs"], state, inputs, sizes)
    # A program whose outputs have other ranks than the first one's is known by its fixed sizes.
    for fixed, outputs in read.get("other_ranks", ()):
        if not fixed:
            raise _core.Unsupported("the ranks of this module's results depend on a branch")
        if all(type(n := given[k].shape[axis]) is int and n == size for k, axis, size in fixed):
            return empty_outputs(outputs, given, program.device)
    return empty_outputs(read["outputs"], given, program.device)


def _on_copies(run: Callable[..., list[torch.Tensor]]) -> Callable[..., list[torch.Tensor]]:
    def call(program: Any, *operands: Any) -> Any:
        # AOTInductor passes None for an empty list.
        weights, state, inputs, sizes, spec = (each or [] for each in operands)
        copies = [each.clone() for each in state]
        return run(program, weights, copies, inputs, sizes, spec) + copies

    return call


_library = torch.library.Library("kiln", "DEF")
for _name, _mark, _real, _fake in (
    ("run", "(a!)", _run, _run_fake),
    ("call", "", _on_copies(_run), _on_copies(_run_fake)),
):
    _library.define(
        f"{_name}(Tensor program, Tensor[] weights, Tensor{_mark}[] state, Tensor[] inputs, "
        "SymInt[] sizes, str spec) -> Tensor[]"
    )
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    # Outputs have no gradient, whatever the inputs require.
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"kiln::{_name}", _fake, lib=_library)
