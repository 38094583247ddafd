"""What a call does besides tensor ops: state in attributes, hooks, seeds, changes to arguments."""

import collections
import copy
import functools
import itertools
import os
import random
import types

import numpy
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.utils import prune
from torch.utils import _pytree as pytree

import torch_kiln
from comparing import assert_same
from torch_kiln import Input, InputError, MutableTorchTensorRTModule, Unsupported
from torch_kiln._model_state.snapshot import Snapshot

pytestmark = pytest.mark.filterwarnings("error:.*assigned during export")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Keeping(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.layer, self.step = nn.Linear(4, 4), step
        vars(self).update(attributes)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.step(self, *args, **kwargs)


def compiled(model, *inputs, device, **settings):
    settings |= dict(device=device, require_full_compilation=True)
    return torch_kiln.compile(model.to(device), inputs=inputs, **settings)


def line_of(function, offset):
    return f"test_state.py:{function.__code__.co_firstlineno + offset}"


def counting(model, x):
    model.calls += 1
    return x * model.calls


def warming_up(model, x):
    model.calls += 1
    return x * (2 if model.calls > 30 else 1)


def recurring(model, x):
    model.hidden = model.layer(x if model.hidden is None else x + model.hidden)
    return model.hidden


def averaging(model, x):
    model.past.append(x)
    return torch.stack(model.past).mean(0)


def comparing_with_first(model, x):
    model.first = x.sum() if model.first is None else model.first
    return x - model.first


def delaying(model, x):
    model.line = [x, *model.line[:-1]]
    return x if model.line[-1] is None else model.line[-1] + x


def stepping_an_array(model, x):
    model.array += 1
    return x * float(model.array[0] > 30)


def iterating(model, x):
    return x * (next(model.steps) > 30)


@pytest.mark.parametrize(
    ("step", "name", "start"),
    [
        (counting, "calls", 0),
        (warming_up, "calls", 0),
        (recurring, "hidden", None),
        (averaging, "past", []),
        (comparing_with_first, "first", None),
        (delaying, "line", [None] * 5),
        (stepping_an_array, "array", numpy.zeros(1)),
        (iterating, "steps", itertools.count()),
    ],
)
def test_other_state_is_refused_by_name_and_line(step, name, start, device):
    model = Keeping(step, **{name: start}).to(device)
    before = repr(start)
    with pytest.raises(Unsupported, match=f"earlier calls, which .* {name}") as refusal:
        compiled(model, torch.ones(2, 4), device=device)
    assert getattr(model, name) is start and repr(start) == before
    assert step is stepping_an_array or line_of(step, 1) in str(refusal.value)


class Slotted:
    __slots__ = ["last"]


def in_a_helper(model, x):
    before, model.memory.last = model.memory.last, x * 2
    return before


def in_a_tuple(model, x):
    model.pair = model.pair[1], model.layer(x + model.pair[0])
    return model.pair[0] + x


def in_a_deque(model, x):
    model.frames.append(x)
    return sum(model.frames)


def in_a_layers_buffer(model, x):
    before = model.layer.total
    model.layer.total = before + x
    return before[0], model.layer.total


def in_place(model, x):
    model.memory.last += x
    return model.memory.last * 1


def stateful(step, device):
    zeros = torch.zeros(2, 4, device=device)  # All the state starts as one tensor.
    model = Keeping(step, memory=Slotted(), pair=(zeros, zeros))
    model.memory.last, model.frames = zeros.clone(), collections.deque([zeros] * 3, maxlen=3)
    model.layer.register_buffer("total", zeros)
    return model.to(device), zeros


@pytest.mark.parametrize(
    "step", [in_a_helper, in_a_tuple, in_a_deque, in_a_layers_buffer, in_place]
)
@pytest.mark.parametrize("way", ["module", "mutable"])
def test_a_tensor_that_a_call_replaces_is_state(step, way, device):
    (model, zeros), (eager, _) = stateful(step, device), stateful(step, device)
    eager.load_state_dict(model.state_dict())
    if way == "module":
        fast = compiled(model, zeros, device=device)
    else:
        fast = MutableTorchTensorRTModule(model, device=device, require_full_compilation=True)
    built = set()
    for x in torch.randn(4, 2, 4, device=device):
        assert_same(fast(x), eager(x))
        built.add(getattr(fast, "gm", None))
    assert len(built) == 1 and not zeros.any()
    assert_same(model.memory.last, eager.memory.last)


@pytest.mark.parametrize("strict", [False, True])
def test_state_is_kept_when_dynamo_traces(strict, device):
    def step(model, x):
        model.layer.total = model.layer.total + x.sum(0) / len(x)
        model.pair = model.pair[1], model.layer.total
        return x + model.pair[0][0]

    (model, _), (eager, _) = stateful(step, device), stateful(step, device)
    rows = Input(min_shape=(2, 4), opt_shape=(4, 4), max_shape=(8, 4))
    fast = compiled(model, rows, device=device, strict=strict)
    for count in 4, 6, 2, 3:
        x = torch.randn(count, 4, device=device)
        assert_same(fast(x), eager(x))


def test_a_model_that_only_dynamo_traces_is_checked_too(device):
    def step(model, x, length):
        y = x[:length] if length.dim() else x.narrow(0, 0, int(length))
        model.calls += 1
        return y * model.calls

    with pytest.raises(Unsupported, match="calls"):
        compiled(Keeping(step, calls=0), torch.ones(4), torch.tensor(2), device=device, strict=True)


TABLES = {}


@functools.cache
def memoized(size, device):
    return torch.arange(float(size), device=device).cos()


def caching(model, x):
    model.calls += 1
    model.log.append(x.shape)
    if model.memory.table is None:
        model.memory.table = x.new_zeros(4)
        model.memory.table[::2] = model.layer.bias[:2].sin().type_as(x)
    if x.device not in TABLES:
        TABLES[x.device] = torch.arange(4.0, device=x.device)
    return model.layer(x) + model.memory.table + TABLES[x.device] + memoized(4, x.device)


def test_tables_and_logs_are_no_obstacle_and_keep_no_fake_tensor(device):
    TABLES.clear(), memoized.cache_clear()
    model = Keeping(caching, calls=0, log=[], memory=types.SimpleNamespace(table=None))
    x = torch.randn(2, 4, device=device)
    fast = compiled(model, x, device=device)
    assert (model.calls, model.log, model.memory.table, TABLES) == (0, [], None, {})
    assert not is_fake(expected := model(x))
    assert_same(fast(x), expected)


def test_a_trace_that_fails_leaves_the_model_as_it_was(device):
    def step(model, x):
        model.memory.table = model.total = x * 2
        raise KeyError("of the model")

    model = Keeping(step, memory=types.SimpleNamespace())
    model.register_buffer("total", torch.zeros(4))
    before = Snapshot(model.to(device))
    with pytest.raises(KeyError, match="of the model"):
        compiled(model, torch.ones(4), device=device)
    assert Snapshot(model).structure() == before.structure()
    model.total = torch.ones(4)


def test_layers_that_set_their_own_weights_compile(device, warnings):
    with pytest.warns(FutureWarning):
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.GRU(4, 4)).eval()
    x = torch.randn(3, 4, device=device)
    assert_same(compiled(model, x, device=device)(x), model(x))
    assert not warnings()


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).eval()


@pytest.mark.parametrize("kind", ["dict", "list", "count", "attribute", "global", "graph"])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_hook_that_records_is_refused(kind, is_warm, device):
    model, seen, kept = layers().to(device), {}, []
    model = torch.fx.symbolic_trace(model) if kind == "graph" else model
    hook = {
        "list": lambda _, __, y: kept.append(y),
        "count": lambda *_: kept.append(1),
        "attribute": lambda layer, _, y: setattr(layer, "output", y),
    }.get(kind, lambda _, __, y: seen.update(y=y))
    register = model.get_submodule("1").register_forward_hook
    x = torch.randn(2, 4, device=device)
    with (nn.modules.module.register_module_forward_hook if kind == "global" else register)(hook):
        if is_warm:
            model(x)
        with pytest.raises(Unsupported, match=r"a hook sets .* at .*test_state.py:\d+"):
            compiled(model, x, device=device)
    assert len(seen) + len(kept) <= is_warm and not any(map(is_fake, seen.values()))


def test_hooks_that_serve_the_result_are_compiled(device):
    features = {}
    model = Keeping(lambda model, x: model.layer(x).sin() + features["linear"])
    model.layer.register_forward_hook(lambda _, __, y: features.update(linear=y))
    x = torch.randn(2, 4, device=device)
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1):
        fast, expected = compiled(model, x, device=device), model(x)
    assert_same(fast(x), expected)


def streaming(model, x, cache, past):
    cache["tail"] = y = x + cache["tail"]
    cache["steps"].append(past.pop(0))
    past.append({"y": y * 2})
    cache["steps"].pop(0)
    return y.sin(), cache


def test_changes_to_lists_and_dicts_reach_the_caller(device, tmp_path):
    def arguments():
        x, tail, step, first = torch.randn(4, 4, device=device)
        return x, {"tail": tail, "steps": [step]}, [first, first + 1]

    model = Keeping(streaming)
    fast = compiled(model, *arguments(), device=device)
    torch_kiln.save(fast, tmp_path / "model.kiln", output_format="kiln")
    for each in fast, copy.deepcopy(fast), torch_kiln.load(tmp_path / "model.kiln", device=device):
        theirs = copy.deepcopy(ours := arguments())
        steps, second = ours[1]["steps"], ours[2][1]
        assert_same((each(*ours), ours), (model(*theirs), theirs))
        assert ours[1]["steps"] is steps and ours[2][0] is second
    for output_format in "exported_program", "torchscript":
        with pytest.raises(Unsupported, match="changes a list or a dict"):
            torch_kiln.save(fast, tmp_path / "other", output_format=output_format)
    with pytest.raises(Unsupported, match="changes a list or a dict"):
        torch_kiln.dynamo.trace(model, arguments())


def test_the_order_of_keys_counts_only_if_the_model_reads_it(device):
    a, b = torch.randn(2, 4, device=device)
    by_name = compiled(Keeping(lambda _, x: x["a"] - x["b"]), dict(a=a, b=b), device=device)
    assert_same(by_name(dict(b=b, a=a)), a - b)
    joining = Keeping(lambda _, x: torch.cat([*x.values()]))
    by_order = compiled(joining, dict(a=a, b=b), device=device)
    assert_same(by_order(dict(a=a, b=b)), torch.cat([a, b]))
    with pytest.raises(InputError, match=r"order \['b', 'a'\]"):
        by_order(dict(b=b, a=a))
    mutable = MutableTorchTensorRTModule(
        Keeping(lambda _, **x: torch.cat([*x.values()])).to(device)
    )
    assert_same([mutable(a=a, b=b), mutable(b=b, a=a)], [torch.cat([a, b]), torch.cat([b, a])])


def seeding(model, x):
    torch.manual_seed(0)
    return x + torch.rand_like(x) + torch.empty_like(x).normal_()


def seeding_its_own(model, x):
    generator = torch.Generator(x.device).manual_seed(3)
    return x + torch.randn(4, generator=generator, device=x.device)


@pytest.mark.parametrize("step", [seeding, seeding_its_own])
def test_a_seed_in_the_model_gives_eagers_numbers(step, device):
    model, x = Keeping(step), torch.randn(4, device=device)
    state = torch.get_rng_state()
    fast = compiled(model, x, device=device)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same([fast(x), fast(x)], [model(x)] * 2)


def test_a_seed_ends_with_its_fork(device):
    def step(model, x):
        with torch.random.fork_rng():
            fixed = seeding(model, x)
        return fixed, torch.rand_like(x)

    model, x = Keeping(step), torch.randn(4, device=device)
    fast = compiled(model, x, device=device)
    first, second = fast(x), fast(x)
    assert_same([first[0], second[0]], [model(x)[0]] * 2)
    assert not torch.equal(first[1], second[1])


def test_draws_that_an_engine_cannot_repeat_are_refused(device):
    def seeded(model, x):
        torch.manual_seed(1)
        return torch.bernoulli(x)

    x = torch.rand(4, device=device)
    with pytest.raises(Unsupported, match=f"bernoulli at .*{line_of(seeded, 2)}"):
        compiled(Keeping(seeded), x, device=device)
    with pytest.raises(Unsupported, match="other random numbers"):
        compiled(Keeping(lambda _, x: x * random.random()), x, device=device)
    with pytest.raises(Unsupported, match="other random numbers"):
        compiled(Keeping(lambda _, x: x if random.random() < 1e-6 else -x), x, device=device)
    layer_drop = Keeping(lambda model, x: x if numpy.random.random() < 0 else x * 2)
    assert_same(compiled(layer_drop, x, device=device)(x), x * 2)


def test_a_draw_that_is_ignored_costs_one_more_call(device):
    def layer_drop(model, x):
        draw = numpy.random.uniform(0, 1)
        os.write(counter, b".")
        return x if model.training and draw < 0.5 else x * 2

    x, (calls, counter) = torch.rand(4, device=device), os.pipe()
    assert_same(compiled(Keeping(layer_drop), x, device=device)(x), x * 2)
    assert len(os.read(calls, 100)) == 3  # The first, the one without draws, and the final trace.
    os.close(calls), os.close(counter)


@pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])
def test_a_size_is_rounded_to_tens(ir, device):
    model = Keeping(lambda _, x: x * round(x.shape[0], -1)).to(device)
    if ir == "dynamo":
        fast = compiled(
            model, Input(min_shape=(2,), opt_shape=(14,), max_shape=(64,)), device=device
        )
    else:
        fast = torch.compile(model, backend="kiln", dynamic=True)
    for size in 14, 5, 15, 25, 36:
        assert_same(fast(x := torch.ones(size, device=device)), model(x))


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_write_after_contiguous_never_reaches_a_strided_input(is_exported, device):
    model, x = Keeping(lambda _, x: x.contiguous().clamp_(min=0) * 2), torch.randn(4, 4).to(device)
    source = torch.export.export(model, (x.clone(),)) if is_exported else model.to(device)
    fast = torch_kiln.compile(source, inputs=[x], device=device)
    ours, theirs = x.clone(), x.clone()
    assert_same([fast(ours), ours], [model(theirs), theirs])
    with pytest.raises(InputError, match="has strides"):
        fast(x.T)


def test_training_mode_gets_a_warning_where_it_counts(device, warnings):
    x = torch.randn(2, 4, device=device)
    compiled(layers().train(), x, device=device)
    assert not warnings()
    compiled(nn.Sequential(nn.Dropout()), x, device=device)
    torch_kiln.dynamo.compile(
        torch.export.export(nn.BatchNorm1d(4).to(device), (x,)), device=device
    )
    assert ["training mode" in each for each in warnings()] == [True, True]


def test_an_unused_parameter_elsewhere_does_not_decide_the_device(device):
    model, x = Keeping(lambda model, x: model.layer(x)).to(device), torch.randn(2, 4, device=device)
    model.spare = nn.Parameter(torch.zeros(1, device="cpu"))
    assert_same(torch_kiln.compile(model, inputs=[x], device=device)(x), model(x))


def fading(model, x):
    before = model.layer(x.data)
    model.layer.weight.data *= 0.5
    return before + model.layer(x)


def fading_by_method(model, x):
    before = model.layer(x.data)
    model.layer.weight.data.mul_(0.5)
    return before + model.layer(x)


@pytest.mark.parametrize(
    ("step", "ir"),
    [(fading, "dynamo"), (fading_by_method, "dynamo"), (fading_by_method, "torch_compile")],
)
@torch.no_grad()
def test_a_write_through_data_reaches_the_weight(step, ir, device):
    model, x = Keeping(step).to(device), torch.randn(2, 4, device=device)
    eager = copy.deepcopy(model)
    compiled = torch_kiln.compile(model, ir, [x], device=device, require_full_compilation=True)
    for x in torch.randn(3, 2, 4, device=device):
        assert_same(compiled(x), eager(x))
    assert_same(model.layer.weight, eager.layer.weight)


def test_a_changed_list_does_not_exclude_size_one(device):
    def step(model, x, past):
        past[0] = y = x + past[0] if x.shape[0] > 1 else past[0] + x
        return y * 2

    rows = Input(min_shape=(1, 4), opt_shape=(4, 4), max_shape=(8, 4))
    fast, x = compiled(Keeping(step), rows, [rows], device=device), torch.ones(1, 4, device=device)
    assert_same([fast(x, past := [x]), past], [x * 4, [x * 2]])


def limiting(model, x):
    model.layer.weight.data = torch.renorm(model.layer.weight.data, 2, 0, 0.2)
    return model.layer(x)


def binarizing(model, x):
    flat = x.view(-1, 4)
    flat.data = flat.data.sign()
    return model.layer(flat) + x.view(-1, 4)


@pytest.mark.parametrize("step", [limiting, binarizing])
def test_an_assignment_to_data_is_traced(step, device):
    model, x = Keeping(step).to(device), torch.randn(2, 2, 4, device=device)
    eager = copy.deepcopy(model)
    assert_same(compiled(model, x, device=device)(x), eager(x))


def test_an_assignment_to_data_beside_a_view_is_refused(device):
    def step(model, x):
        before = model.layer.bias.data
        model.layer.bias.data = before + 1
        return x + before

    with pytest.raises(Unsupported, match=f"`data` .* at .*{line_of(step, 2)}"):
        compiled(Keeping(step), torch.ones(4), device=device)


def test_a_pruned_layer_compiles(device):
    model, x = layers().to(device), torch.randn(2, 4, device=device)
    prune.l1_unstructured(model[0], "weight", 0.5)
    assert_same(compiled(model, x, device=device)(x), model(x))


def test_a_generator_that_the_model_keeps_is_refused(device):
    step = lambda model, x: x + torch.randn(4, generator=model.own, device=device)
    with pytest.raises(Unsupported, match="generator of its own"):
        compiled(Keeping(step, own=torch.Generator(device)), torch.ones(4), device=device)


class Pair(tuple):
    """Like the outputs of diffusers, it does not name its parts to PyTorch."""


pytree.register_pytree_node(Pair, lambda pair: (list(pair), None), lambda parts, _: Pair(parts))


def test_a_model_with_a_log_may_return_any_registered_class(device):
    def step(model, x):
        model.calls += 1
        return Pair([x + 1, x * 2])

    x = torch.ones(4, device=device)
    assert_same(list(compiled(Keeping(step, calls=0), x, device=device)(x)), [x + 1, x * 2])


def keeping_the_first_size(model, x):
    model.size = model.size or x.shape[0]
    return x / model.size


def rebuilding_for_each_size(model, x):
    if model.size != x.shape[0]:
        model.size, model.table = x.shape[0], torch.arange(x.shape[0], device=x.device)
    return x * model.table


def test_a_remembered_size_is_refused_and_a_table_for_each_size_is_not(device):
    rows = Input(min_shape=(2,), opt_shape=(6,), max_shape=(20,))
    with pytest.raises(Unsupported, match="sizes of its earlier inputs"):
        compiled(Keeping(keeping_the_first_size, size=None), rows, device=device)
    fast = compiled(Keeping(rebuilding_for_each_size, size=None), rows, device=device)
    eager, model = (Keeping(keeping_the_first_size, size=None).to(device) for _ in range(2))
    mutable = MutableTorchTensorRTModule(model, device=device, require_full_compilation=True)
    for size in 6, 6, 12, 3:
        x = torch.randn(size, device=device)
        assert_same([fast(x), mutable(x)], [x * torch.arange(size, device=device), eager(x)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_tensor_literal_is_no_state(dtype, device):
    def reading(_, x):
        return x * torch.tensor([1.0, 2, 3, 4], dtype=dtype, device=device) * torch.tensor(2.0)

    def writing(_, x):
        return torch.tensor([1.0, 2, 3, 4], dtype=dtype, device=device).add_(x) * 2

    x = torch.randn(4, device=device)
    assert not compiled(Keeping(reading), x, device=device)._state()
    for step in reading, writing:
        fast = compiled(Keeping(step), x, device=device)
        assert_same([fast(x), fast(x)], [step(None, x)] * 2)
