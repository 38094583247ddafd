"""Records the Python objects that a model can reach, which may steer a trace or be changed by it.

These are its layers, attributes, helper objects, containers and hooks, and the closures, globals
and class attributes that its code names. Each has a path, such as `encoder.state.past[0]`.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._common.source_files import is_installed, is_pytorchs, is_the_models
from .._pytorch.internals import GLOBAL_HOOKS, HOOK_TABLES
from .places import MISSING, Contents, Fields, Place, slots_of, table_type, views_of
from .watch import SCALARS, Watch

PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device, type)
_REPR_IS_VALUE = (torch.SymInt, torch.SymFloat, torch.SymBool, enum.Enum, range, slice)
_FUNCTIONS = (types.FunctionType, staticmethod, classmethod, property, functools.cached_property)
_LRU_CACHE = type(functools.cache(len))


# No call's result depends on these attributes: of any module, of a model of transformers or
# diffusers, and of its configuration. A recurrent layer lists its weights again when they change.
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
_MODULE_RECORDS = _MODULE_TABLES | frozenset(
    "_compiled_call_impl _flat_weight_refs _flat_weights _is_hf_initialized _kiln".split()
)
_MODEL_RECORDS = _MODULE_RECORDS | frozenset(
    """
    _compiled_call _hf_peft_config_loaded _last_compile_config _output_capturing_hooks_installed
    _prepare_encoder_decoder_kwargs_for_generation _previous_max_cache_length _safe_fusing
    _weight_conversions generation_config lora_scale peft_config prepare_inputs_for_generation
    warnings_issued
    """.split()
)
_SET_BY_SAVING = frozenset({"architectures", "dtype", "transformers_version"})
# The objects of these packages hold nothing of a model's, but lead to much of the process.
_CLOSED_PACKAGES = frozenset(
    "_io _pytest asyncio concurrent logging multiprocessing numpy pathlib sympy threading torch "
    "torch_kiln weakref".split()
)
# Limits that keep a walk short where a model refers to its trainer or its data.
_DEEPEST, _MANY_VALUES, _MOST_OBJECTS, _LARGEST_ARRAY = 12, 64, 4096, 1 << 20


class Snapshot:
    """The objects that are reachable from `model` at one moment.

    `roots` are more objects to start from, by name. `replace` maps a layer to the one that is to be
    recorded in its place.
    """

    def __init__(
        self,
        model: nn.Module,
        roots: Mapping[str, Any] | None = None,
        *,
        replace: Callable[[nn.Module], nn.Module] = lambda layer: layer,
        with_own_hooks: bool = True,
    ) -> None:
        self.places: dict[str, Place] = {}
        # By path: something that is equal for equal values. Tensors have None.
        self.descriptions: dict[str, Any] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        # The first path of each parameter and buffer, by its id.
        self.weights: dict[int, str] = {}
        self.modules: dict[str, nn.Module] = {}

        self._contents: list[Contents] = []
        self._memos: dict[Any, int] = {}
        self.watch = Watch()

        self._seen: dict[Any, str] = {}
        self._queue: collections.deque[Place] = collections.deque()
        # Methods count once some code names them.
        self._named = {"forward", "encode", "decode"}
        self._unnamed: dict[str, list[Place]] = collections.defaultdict(list)
        self._model_files: set[str] = set()
        # Attributes come first, so that an object has the path by which its user knows it.
        self._outside: collections.deque[Place] = collections.deque()

        self._find_modules(model, "", replace)
        for path, module in self.modules.items():
            self._add_module(module, path and f"{path}.", None, with_own_hooks or bool(path))
        for name, value in (roots or {}).items():
            self._add(Place(name, roots, name, value))
        for table, name in zip(GLOBAL_HOOKS, HOOK_TABLES, strict=True):
            self._add_hooks(table, f"_global{name}", None)
        while self._queue or self._outside:
            place = (self._queue or self._outside).popleft()
            self.descriptions[place.path] = self._open(place)

        self.watch.begin(list(self.modules.values())[1:])

    def structure(self, state: Collection[str] = ()) -> dict[str, Any]:
        """A value that is equal for two snapshots if one trace is valid for both.

        It ignores the values in tensors. Weights, and the tensors at the paths in `state`, may also
        have been replaced by others of the same kind.
        """

        def identity(path: str, x: torch.Tensor) -> Any:
            return path if path in state else self.weights.get(id(x)) or _Same(x)

        return self.descriptions | {
            path: (identity(path, x), x.shape, x.dtype, x.device)
            for path, x in self.tensors.items()
        }

    def is_named(self, name: str) -> bool:
        """Whether the model's code mentions a variable or an attribute of this name."""
        return name in self._named

    def restore(self) -> None:
        """Puts every object back into its place. The values in tensors stay as they are."""
        for contents in self._contents:
            contents.restore()
        for place in self.watch.variables:
            if place.get() is not place.value:
                place.set(place.value)
        for array, saved in self.watch.arrays:
            if array.tobytes() != saved.tobytes():
                array[...] = saved
        for memo, misses in self._memos.items():
            if memo.cache_info().misses != misses:  # It has no way to forget only some results.
                memo.cache_clear()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[Snapshot]:
        try:
            yield self
        finally:
            self.restore()

    def _find_modules(self, module: nn.Module, path: str, replace: Callable[..., Any]) -> None:
        if self._seen.setdefault(id(module), path) != path:
            self.descriptions[path] = self._seen[id(module)]
            return
        self.modules[path], self.descriptions[path] = module, type(module)
        for name, child in module._modules.items():
            if child is not None:
                self._find_modules(replace(child), f"{path}.{name}".lstrip("."), replace)

    def _add(self, place: Place) -> None:
        value, path = place.value, place.path
        self.places[path] = place
        if type(value) in SCALARS:
            self.descriptions[path] = repr(value)
        elif issubclass(type(value), torch.Tensor):
            self.tensors[path], self.descriptions[path] = value, None
        else:
            (self._outside if place.is_outside else self._queue).append(place)

    def _keep(self, container: Any) -> None:
        self._contents.append(Contents(container))
        self.watch.add(container)

    def _add_variable(self, path: str, holder: Any, key: str, parent: Place, **more: Any) -> None:
        place = Place(path, holder, key, None, parent, **more)
        place.value = self.watch.add_variable(holder, key)
        self._add(place)

    def _add_module(self, module: Any, prefix: str, at: Place | None, with_hooks: bool) -> None:
        if isinstance(module, torch.jit.ScriptModule):  # Its attributes are in C++.
            named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            self.descriptions |= {prefix + name: (x.shape, x.dtype) for name, x in named}
            return
        fields, is_outside = vars(module), bool(at and at.is_outside)
        for name in _MODULE_TABLES:
            if isinstance(table := fields.get(name), dict | set):
                if name in ("_parameters", "_buffers", "_modules"):
                    self._keep(table)
                elif name not in HOOK_TABLES:
                    self._contents.append(Contents(table))
        for table in module._parameters, module._buffers, module._modules if at else {}:
            for name, value in table.items():
                self._add(Place(prefix + name, table, name, value, at, module, is_outside))
                if at is None and value is not None:
                    self.weights.setdefault(id(value), prefix + name)
        self.descriptions[f"{prefix}_modules"] = list(module._modules)
        for name in HOOK_TABLES if with_hooks else ():
            self._add_hooks(fields[name], prefix + name, at)
        if _package(type(module)) != "torch_kiln":
            is_model = hasattr(type(module), "save_pretrained")
            self._add_fields(module, prefix, at, _MODEL_RECORDS if is_model else _MODULE_RECORDS)

    def _add_hooks(self, table: dict[int, Any], path: str, at: Place | None) -> None:
        self._keep(table)
        for k, key in enumerate([key for key, hook in table.items() if is_users_hook(hook)]):
            self._add(Place(f"{path}[{k}]", table, key, table[key], at, is_outside=True))

    def _add_fields(self, value: Any, prefix: str, at: Place | None, skipped: Any) -> None:
        is_outside = bool(at and at.is_outside)
        if type(value).__dictoffset__:
            fields = object.__getattribute__(value, "__dict__")
            self._contents.append(Contents(fields))
            self.watch.views.append(dict.values(fields))
            for name, item in list(fields.items()):
                if name not in skipped:
                    self._add(Place(f"{prefix}{name}", fields, name, item, at, value, is_outside))
        if at is not None:
            for name in slots_of(type(value)):
                more = dict(owner=value, is_outside=is_outside)
                self._add_variable(prefix + name, Fields(value), name, at, **more)
        self._add_class(type(value))

    def _open(self, at: Place) -> Any:
        """Adds what the object in a place holds, and describes the object itself."""
        value, kind = at.value, type(at.value)
        if issubclass(kind, _REPR_IS_VALUE) or (kind is tuple and _are_scalars(value)):
            return repr(value)
        if issubclass(kind, int | float | str) or _is_numpys(kind, "generic"):
            return kind, repr(value)
        if kind is types.FunctionType:
            return self._open_function(at)
        if issubclass(kind, type):
            self._add_class(value)
            return value
        if parts := _parts_of_callable(value):
            for name, part in parts.items():
                self._add(Place(f"{at.path}.{name}", parts, name, part, at, None, at.is_outside))
            if kind is _LRU_CACHE:
                self._memos[value] = value.cache_info().misses
            return kind, getattr(value, "__name__", None)
        if not issubclass(kind, tuple) and self._seen.setdefault(id(value), at.path) != at.path:
            return "the object at", self._seen[id(value)]
        if sum(1 for _ in at.chain()) > _DEEPEST:
            return _Same(value)
        if issubclass(kind, dict | list | tuple | set | collections.deque):
            return self._open_container(at)
        if issubclass(kind, nn.Module):
            self._add_module(value, f"{at.path}.", at, with_hooks=True)
            return kind
        if _is_numpys(kind, "ndarray") and value.nbytes <= _LARGEST_ARRAY:
            self.watch.arrays.append((value, value.copy()))
            return value.shape, value.dtype.str, value.tobytes()
        is_closed = _package(kind) in _CLOSED_PACKAGES or issubclass(kind, types.ModuleType)
        if is_closed or not (kind.__dictoffset__ or slots_of(kind)):
            return _Same(value)
        self._add_fields(value, f"{at.path}.", at, _SET_BY_SAVING if _is_config(kind) else ())
        return kind

    def _open_container(self, at: Place) -> Any:
        container, kind = at.value, type(at.value)
        is_table = isinstance(container, dict)
        values = list(views_of(container)[-1])
        keys = list(table_type(container).keys(container)) if is_table else range(len(values))
        if kind in (dict, list, set) and len(values) > _MANY_VALUES and _are_scalars(values):
            self._contents.append(Contents(container))
            return self.watch.add_long(container)
        if len(values) > _MOST_OBJECTS:
            return _Same(container), len(values)
        if not isinstance(container, tuple):
            self._keep(container)
        if isinstance(container, set):
            return frozenset(x if type(x) in SCALARS else _Same(x) for x in values)
        labels = list(map(_label, keys))
        for label, key, item in zip(labels, keys, values, strict=True):
            self._add(Place(f"{at.path}[{label}]", container, key, item, at, None, at.is_outside))
        if kind.__dictoffset__ and _package(kind) != "collections":
            self._add_fields(container, f"{at.path}.", at, ())
        return kind, labels

    def _add_class(self, kind: type) -> None:
        """Adds a class's members. For an installed package, only if the class defines `forward`."""
        if ("class", kind) in self._seen:
            return
        self._seen["class", kind] = ""
        for base in kind.__bases__:
            self._add_class(base)
        home = sys.modules.get(kind.__module__)
        file = getattr(home, "__file__", None) or ""
        if kind.__module__ in sys.builtin_module_names or not is_the_models(file):
            return
        if is_installed(file) and "forward" not in vars(kind):
            return
        self._model_files.add(file)
        self._keep(kind)
        # Two classes may have one name.
        count = sum(f"{kind.__name__}{'+' * k}" in self._seen for k in range(8))
        self._seen[title := kind.__name__ + "+" * count] = ""
        for name, member in vars(kind).items():
            place = Place(f"{title}.{name}", Fields(kind), name, member, is_outside=True)
            is_special = name.startswith("__") and name.endswith("__")
            if isinstance(member, _FUNCTIONS) and not is_special and name not in self._named:
                self._unnamed[name].append(place)
            elif not is_special or (isinstance(member, _FUNCTIONS) and "init" not in name):
                self._add(place)

    def _open_function(self, at: Place) -> Any:
        function = at.value
        # While it traces, FX wraps the functions of `math` among the globals.
        if is_pytorchs(function.__code__.co_filename) and hasattr(function, "__wrapped__"):
            inner = function.__wrapped__
            return self._open(Place(at.path, at.holder, at.key, inner, at.parent, None, True))
        code = function.__code__
        if not is_the_models(code.co_filename) or id(function) in self._seen:
            return code
        self._seen[id(function)] = at.path
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if self._seen.setdefault(id(cell), at.path) == at.path:
                path = f"{at.path}.<closure>.{name}"
                self._add_variable(path, Fields(cell), "cell_contents", at, is_outside=True)
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self._add_variable(f"{at.path}.{name}", Fields(function), name, at, is_outside=True)
        if is_installed(code.co_filename) and code.co_filename not in self._model_files:
            return code
        names, variables = _names_in(code)
        self._named.update(names)
        for name in names:
            for method in self._unnamed.pop(name, ()):
                self._add(method)
        for name in variables:
            self._add_global(function.__globals__, name)
            module = function.__globals__.get(name)
            file = isinstance(module, types.ModuleType) and vars(module).get("__file__")
            if file and is_the_models(file) and not is_installed(file):
                for each in filter(vars(module).__contains__, names):
                    self._add_global(vars(module), each)
        return code

    def _add_global(self, table: dict[str, Any], name: str) -> None:
        if (id(table), name) not in self._seen:
            self._seen[id(table), name] = ""
            place = Place(f"{table.get('__name__')}:{name}", table, name, None, is_outside=True)
            place.value = self.watch.add_variable(table, name)
            self._add(place)


def is_users_hook(hook: Any) -> bool:
    """False for the hooks that transformers installs, which also work in a traced model."""
    return getattr(hook, "__module__", "") != "transformers.utils.output_capturing"


class _Same:
    """Compares by the identity of an object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def _are_scalars(values: Iterable[Any]) -> bool:
    return SCALARS.issuperset(map(type, values))


def _label(key: Any) -> str:
    if type(key) is tuple:
        return f"({', '.join(map(_label, key))})"
    if isinstance(key, (*PLAIN, torch.Size, *_REPR_IS_VALUE)):
        return repr(key)
    return f"<{type(key).__name__} {id(key):#x}>"


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_numpys(kind: type, name: str) -> bool:
    return "numpy" in sys.modules and issubclass(kind, getattr(sys.modules["numpy"], name))


def _is_config(kind: type) -> bool:
    return hasattr(kind, "model_type")


def _parts_of_callable(value: Any) -> dict[str, Any]:
    kind = type(value)
    names: tuple[str, ...] = ()
    if kind is types.MethodType:
        names = "__func__", "__self__"
    elif kind is types.BuiltinMethodType and isinstance(value.__self__, list | dict | set):
        names = ("__self__",)
    elif issubclass(kind, functools.partial):
        names = "func", "args", "keywords"
    elif kind in (staticmethod, classmethod, _LRU_CACHE):
        names = ("__wrapped__",)
    elif kind in (property, functools.cached_property):
        names = ("fget",) if kind is property else ("func",)
    return {name: getattr(value, name, MISSING) for name in names}


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """All the names in a function, and those of its globals."""
    names = list(code.co_names)
    variables = [x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += _names_in(inner)[0]
            variables += _names_in(inner)[1]
    return tuple(dict.fromkeys(names)), tuple(dict.fromkeys(variables))
