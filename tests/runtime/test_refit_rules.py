"""A refit gives what a fresh compile does or is refused, from Python and from libkiln alike."""

import copy
import io
import json
import os
import shutil
import threading
import traceback

import pytest
import safetensors.torch
import torch
from torch import nn

import torch_kiln
import torchscript
from comparing import Function, assert_same
from torch_kiln import InputError

from .c_api import Engine
from .file_format import join, split
from .models import ROWS, Tally, classifier, compile_tally, deep, in_child, saved


class InPython:
    def __init__(self, content, device):
        self.module, self.device = torch_kiln.load(io.BytesIO(content), device=device), device

    def __call__(self, x):
        return self.module(x.to(self.device)).cpu()

    def refit(self, weights):
        torch_kiln.refit(self.module, weights)


class InLibrary:
    def __init__(self, content, device):
        self.engine, self.context = Engine(content, device), None

    def __call__(self, x):
        self.context = self.context or self.engine.context()
        return self.engine.run(self.context, [x])[0]

    def refit(self, weights):
        if isinstance(weights, dict):
            return self.engine.refit(weights)
        self.engine.call("refit_file", self.engine.handle, os.fsencode(weights))


@pytest.fixture(params=[InPython, InLibrary])
def deploy(request, device):
    """Compiles a model, saves it, and loads it with one of the two runtimes."""

    def deployed(model, x, weights=None, **settings):
        compiled = torch_kiln.compile(model, inputs=[x], device=device, **settings)
        return request.param(saved(compiled, weights=weights), device)

    return deployed


class Tiled(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.repeat(2, 1), self.bias.repeat(2))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.ConvTranspose2d(8, 4, 2, stride=2), (1, 8, 3, 3)),
        (lambda: nn.ConvTranspose1d(8, 5, 5, stride=3), (2, 8, 7)),
        (lambda: Tiled(16, 6), (4, 16)),
    ],
)
def test_a_weight_that_is_laid_out_twice_changes_in_both_places(make, shape, device):
    model, other, x = make().to(device), make().to(device), torch.randn(shape, device=device)
    compiled = torch_kiln.compile(model, inputs=[x], device=device)
    torch_kiln.refit(compiled, other.state_dict())
    assert_same(compiled(x), other(x))


class Quantizable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.first = nn.Conv2d(16, 16, 3), nn.Linear(64, 64)
        self.second, self.transposed = nn.Linear(64, 64), nn.Parameter(torch.randn(64, 32) / 8)
        self.second.weight = self.first.weight

    def forward(self, x):
        y = self.conv(x).flatten(1)[None]
        return self.second(self.first(y).relu()) @ self.transposed


@pytest.mark.parametrize("scheme", ["int8_weights", "int4_weights", "int8", "fp8"])
def test_quantized_weights_are_quantized_again(scheme, deploy, device):
    model, other, x = Quantizable(), Quantizable(), torch.randn(8, 16, 4, 4) + 1
    settings = {"quantize": scheme, "optimization_level": 0}
    if not (is_uncalibrated := "weights" in scheme):
        settings |= {"calibration": [x], "quantize_smoothing": 0.5}
    engine = deploy(model, x, **settings)
    before = engine(x)
    engine.refit(other.state_dict())
    assert (engine(x) - other(x)).norm() < 0.3 * other(x).norm()
    if is_uncalibrated:
        assert torch.equal(engine(x), deploy(other, x, **settings)(x))
    engine.refit(dict(model.named_parameters()))
    assert torch.equal(engine(x), before)


def test_libkiln_fills_a_quantized_file_without_weights(deploy):
    model, x = deep(32, 1), torch.randn(4, 32)
    bare, full = (deploy(model, x, weights=w, quantize="int4_weights") for w in (False, True))
    bare.refit(model.state_dict())
    assert torch.equal(bare(x), full(x))


def test_the_first_release_kept_its_codings_elsewhere():
    model, other, x = deep(32, 1), deep(32, 1), torch.randn(4, 32)
    settings = {"inputs": [x], "device": "cpu", "quantize": "int8_weights"}
    manifest, data = split(saved(torch_kiln.compile(model, **settings)))
    codings = manifest.pop("refit")["codings"]
    manifest["python"] = json.dumps(json.loads(manifest["python"]) | {"codings": codings})
    for runtime in InPython, InLibrary:
        engine = runtime(join(manifest, data), "cpu")
        engine.refit(other.state_dict())
        assert torch.equal(engine(x), torch_kiln.compile(other, **settings)(x))


def test_a_mutable_module_follows_quantized_weights_and_untying(device):
    model, x = Quantizable().to(device), torch.randn(2, 16, 4, 4, device=device)
    mutable = torch_kiln.MutableTorchTensorRTModule(model, device=device, quantize="int8_weights")
    for change in (
        lambda: None,
        lambda: model.transposed.data.neg_(),
        lambda: setattr(model.second, "weight", nn.Parameter(-model.first.weight)),
    ):
        change()
        assert (mutable(x) - model(x)).norm() < 0.05 * model(x).norm()


def test_values_that_a_cast_would_spoil_are_refused(deploy):
    model, x = deep(32, 1), torch.randn(4, 32)
    engine = deploy(model, x, quantize="int8_weights")
    before, codes = engine(x), (model[0].weight * 500).to(torch.int8)
    for weights, cause in [
        ({"0.weight": codes}, "'0.weight' has dtype int8"),
        ({"0.bias": codes[0]}, "'0.bias' has dtype int8"),
        ({"0.weight.codes": codes.float()}, "'0.weight.codes' has dtype float32"),
        ({}, "at least one weight"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            engine.refit(weights)
        assert torch.equal(engine(x), before)


def test_plain_values_for_a_weight_that_torchao_quantized_are_refused(deploy):
    import torchao.quantization as ao

    model, x = deep(32, 1), torch.randn(4, 32)
    ao.quantize_(model, ao.Int8WeightOnlyConfig(set_inductor_config=False))
    with pytest.raises(RuntimeError, match="'0.weight' was quantized by another tool"):
        deploy(model, x).refit(deep(32, 1).state_dict())


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8_weights"}], ids=str)
def test_tied_weights_cannot_be_given_different_values(settings, deploy):
    model, x = Quantizable(), torch.randn(2, 16, 4, 4)
    with pytest.raises(RuntimeError, match="'first.weight' and 'second.weight' are one tensor"):
        untied = model.state_dict() | {"second.weight": -model.first.weight}
        deploy(model, x, **settings).refit(untied)


class Caching(nn.Linear):
    """Its first call makes a table from a weight."""

    def __init__(self):
        super().__init__(4, 4)
        self.table, self.memo = nn.Parameter(torch.randn(4)), {}

    def forward(self, x):
        if not self.memo:
            self.memo["table"] = self.table[[0, 1, 1, 3]]
        return super().forward(x) + self.memo["table"]


def test_a_weight_that_only_a_cached_table_stands_for_cannot_change(deploy):
    model, other, x = Caching(), Caching(), torch.randn(2, 4)
    model(x)
    engine = deploy(model, x)
    with pytest.raises(RuntimeError, match="never reads weight 'table'"):
        engine.refit(other.state_dict())
    assert_same(engine(x), model(x))
    other.table.copy_(model.table)
    engine.refit(other.state_dict())
    assert_same(engine(x), other(x))


def test_a_program_brings_its_cached_table_along():
    model, other, x = Caching(), Caching(), torch.randn(2, 4)
    expected = [model(x), other(x)]
    compiled = torch_kiln.dynamo.compile(torch.export.export(model, (x,)), device="cpu")
    refitted = torch_kiln.dynamo.refit_module_weights(compiled, torch.export.export(other, (x,)))
    assert_same([compiled(x), refitted(x)], expected)
    with pytest.raises(InputError, match="never reads"):
        torch_kiln.refit(refitted, model.state_dict())


def test_a_weight_that_is_only_unused_is_accepted(deploy):
    def make():
        model = Function(lambda x, body, head: body(x) * torch.tensor([2.0]), **parts())
        model.body.register_buffer("constant", torch.ones(3), persistent=False)
        return model

    parts = lambda: {"body": classifier(), "head": nn.Linear(5, 5)}
    other, x = make(), torch.randn(4, 8)
    engine = deploy(make(), x)
    engine.refit(other.state_dict())
    assert_same(engine(x), other(x))


def test_a_weight_cannot_change_without_its_view(deploy):
    class Viewing(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.back = nn.Parameter(self.weight.t())

        def forward(self, x):
            return nn.functional.linear(super().forward(x), self.back)

    other, x = Viewing(), torch.randn(2, 4)
    engine = deploy(Viewing(), x)
    with pytest.raises(RuntimeError, match="'weight' shares memory with 'back'"):
        engine.refit({"weight": other.weight})
    engine.refit(other.state_dict())
    assert_same(engine(x), other(x))


def branching(factor):
    sides = lambda fc: (lambda x: fc(x) * factor, lambda x: fc(x) - 1)
    return Function(lambda x, fc: torch.cond(x.sum() > 0, *sides(fc), (x,)), fc=nn.Linear(4, 4))


def looping(factor):
    def loop(x, fc):
        step = lambda k, x: (k + 1, fc(x) * factor)
        return torch.while_loop(lambda k, x: k < 3, step, (torch.tensor(0), x))[1]

    return Function(loop, fc=nn.Linear(4, 4))


def reordered(factor):
    """The same graph, in which the weights swap their names."""
    layers = {name: nn.Linear(4, 4) for name in ("ab" if factor == 2 else "ba")}
    return Function(lambda x, **named: nn.Sequential(*named.values())(x), **layers)


@pytest.mark.parametrize("make", [branching, looping, reordered])
def test_a_program_that_computes_something_else_is_refused(make):
    x, other = torch.rand(2, 4), make(2)
    compiled = torch_kiln.dynamo.compile(torch.export.export(make(2), (x,)), device="cpu")
    with pytest.raises(AssertionError, match="differs"):
        torch_kiln.dynamo.refit_module_weights(compiled, torch.export.export(make(5), (x,)))
    program = torch.export.export(other, (x,))
    assert_same(torch_kiln.dynamo.refit_module_weights(compiled, program)(x), program.module()(x))


def test_the_prefixes_of_wrappers_are_understood(deploy):
    engine = deploy(classifier(), x := torch.randn(4, 8))
    for rename in (
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.module.{name}",
        lambda name: name.replace(".", "._orig_mod."),
    ):
        other = classifier()
        engine.refit({rename(name): x for name, x in other.state_dict().items()})
        assert_same(engine(x), other(x))
    with pytest.raises(RuntimeError, match="no weight named 'module.9.bias'"):
        engine.refit({"module.0.bias": other[0].bias, "module.9.bias": other[0].bias})


def write_shards(model, folder, has_index):
    folder.mkdir()
    items, places = list(model.state_dict().items()), {}
    for k in range(2):
        name = f"model-0000{k + 1}-of-00002.safetensors"
        safetensors.torch.save_file(dict(items[k::2]), folder / name)
        places |= dict.fromkeys(dict(items[k::2]), name)
    if has_index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder / name


def test_a_folder_of_shards_must_be_whole(deploy, tmp_path):
    engine = deploy(classifier(), x := torch.randn(4, 8))
    for has_index, cause in (True, "is not there"), (False, "one of 2 shards"):
        last = write_shards(other := classifier(), folder := tmp_path / cause, has_index)
        engine.refit(folder)
        last.write_bytes(b"")  # The engine has its own copy.
        last.unlink()
        with pytest.raises(RuntimeError, match=cause):
            engine.refit(folder)
        engine.refit({"3.bias": other[3].bias})
        assert_same(engine(x), other(x))
    with pytest.raises(RuntimeError, match="no safetensors file"):
        engine.refit(tmp_path)
    for name in "ab":
        safetensors.torch.save_file(other.state_dict(), tmp_path / f"{name}.safetensors")
    with pytest.raises(RuntimeError, match="several files"):
        engine.refit(tmp_path)


def test_a_file_of_torch_save_gives_weights_and_runs_nothing(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    compiled = torch_kiln.compile(classifier(), inputs=[ROWS], device="cpu")
    x, path = torch.randn(4, 8), tmp_path / "weights.pt"
    for save in (
        lambda state: torch.save(state, path),
        lambda state: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state: torch.save({"epoch": 3, "model": state, "optimizer": {"lr": 0.1}}, path),
    ):
        save((other := classifier()).state_dict())
        torch_kiln.refit(compiled, path)
        assert_same(compiled(x), other(x))
    state = classifier().state_dict()
    for content, cause in [
        (state | {"more": Planted()}, "mkdir"),
        (classifier(), "more than weights"),
        ({"model": state, "ema": state}, "several state dicts"),
        (x, "not a state dict"),
    ]:
        torch.save(content, path)
        with pytest.raises(InputError, match=cause):
            torch_kiln.refit(compiled, path)
    assert not (tmp_path / "ran").exists()
    assert_same(compiled(x), other(x))


@pytest.mark.parametrize("overwrite", [shutil.copyfile, lambda _, path: path.write_bytes(b"")])
def test_a_file_that_is_overwritten_does_not_reach_a_live_engine(overwrite, device, tmp_path):
    model, other, path = Tally(), Tally(), tmp_path / "live.kiln"
    torch_kiln.save(compile_tally(model, device), path)
    torch_kiln.save(compile_tally(other, device), tmp_path / "other.kiln")
    engine, x, gain = Engine(path, device), torch.randn(4, 8), torch.ones(8)

    def agrees():
        expected = copy.deepcopy(model)(x, gain=gain, flip=True)["y"]
        total = model.total - expected.sum(0)
        assert_same(engine.run(engine.context(), [x, gain], 3)[:2], [expected, 2 * total])

    model.first.bias.neg_()
    engine.refit({"first.bias": model.first.bias})
    overwrite(tmp_path / "other.kiln", path)
    with pytest.raises(RuntimeError, match="live.kiln' was overwritten"):
        engine.refit({"first.bias": other.first.bias})
    agrees()
    model.load_state_dict(other.state_dict())
    engine.refit(model.state_dict() | {"offset": model.offset})
    agrees()


def calling(function):
    """Starts a thread that calls it until the result is called."""
    is_done = threading.Event()

    def call():
        while not is_done.is_set():
            function()

    (thread := threading.Thread(target=call)).start()
    return lambda: (is_done.set(), thread.join())


@pytest.mark.parametrize(
    "settings",
    [
        {"torch_executed_ops": {"aten.tanh"}},
        {"torch_executed_ops": {"aten.batch_norm"}},
        {"quantize": "int8_weights"},
    ],
    ids=str,
)
def test_calls_never_see_a_mix_of_weights(settings, device):
    models, x = [deep(32, 4).to(device) for _ in range(2)], torch.randn(4, 32, device=device)
    compiled = torch_kiln.compile(
        models[0], inputs=[x], device=device, min_block_size=1, **settings
    )
    results = []
    stops = [calling(lambda: results.append(compiled(x))) for _ in range(2)]
    try:
        for k in range(1, 30):
            torch_kiln.refit(compiled, models[k % 2].state_dict())
    finally:
        for stop in stops:
            stop()
    expected = torch.stack([model(x) for model in models])
    errors = (torch.stack(results)[:, None] - expected).abs().amax((2, 3)).amin(1)
    assert errors.max() < (5e-3 if "quantize" in settings else 1e-4)


def test_a_refit_does_not_nest_one_call_for_each_engine():
    model, other, x = deep(8, 24), deep(8, 24), torch.randn(4, 8)
    settings = {"torch_executed_ops": {"aten.tanh"}, "min_block_size": 1, "device": "cpu"}
    compiled, depths = torch_kiln.compile(model, inputs=[x], **settings), set()
    for engine in compiled.engines():

        def reload(*args, real=engine.reload):
            depths.add(len(traceback.extract_stack()))
            real(*args)

        engine.reload = reload
    torch_kiln.refit(compiled, other.state_dict())
    assert len(compiled.engines()) == 24 and len(depths) <= 2
    assert_same(compiled(x), other(x))


@pytest.mark.parametrize("runtime", ["one engine", "segments", "libkiln"])
def test_a_child_that_is_forked_during_a_call_can_refit(runtime):
    model, other, x = deep(256, 2), deep(256, 2), torch.randn(64, 256)
    left = {"aten.tanh"} if runtime == "segments" else set()
    settings = {"torch_executed_ops": left, "min_block_size": 1, "device": "cpu"}
    engine = torch_kiln.compile(model, inputs=[x], **settings)
    refit, expected = lambda weights: torch_kiln.refit(engine, weights), other(x)
    if runtime == "libkiln":
        engine = InLibrary(saved(engine), "cpu")
        refit = engine.refit

    def in_the_child():
        torch.set_num_threads(1)  # PyTorch's pool of threads does not survive a fork.
        refit(other.state_dict())
        engine.context = None  # The thread that is gone was using libkiln's.
        assert_same(engine(x), expected)

    stop = calling(lambda: engine(x))
    try:
        assert [in_child(in_the_child) for _ in range(3)] == [0, 0, 0]
    finally:
        stop()


def test_a_forked_child_refits_although_the_parent_has_used_several_threads():
    model, other, x = deep(1024, 1), deep(1024, 1), torch.randn(4, 1024)
    compiled, expected = torch_kiln.compile(model, inputs=[x], device="cpu"), other(x)

    def in_the_child():
        torch_kiln.refit(compiled, other.state_dict())
        assert torch.get_num_threads() == 2
        torch.set_num_threads(1)  # For the comparison.
        assert_same(compiled(x), expected)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.ones(1 << 20).clone()
        assert in_child(in_the_child) == 0
    finally:
        torch.set_num_threads(threads)


class TiedAndSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.spare = (nn.Linear(4, 4) for _ in range(3))
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).relu())


@torch.no_grad()
def test_torchscript_takes_its_whole_state_dict(device):
    old, new = TiedAndSpare().to(device), TiedAndSpare().to(device)
    x = torch.randn(2, 4, device=device)
    fast = torch_kiln.ts.compile(torchscript.trace(old, x), inputs=[x], device=device)
    torch_kiln.refit(fast, new.state_dict())
    assert_same(fast(x), new(x))


class Tempered(nn.Module):
    def __init__(self, logarithm):
        super().__init__()
        self.logarithm, self.factor = nn.Parameter(torch.tensor(logarithm)), None

    def forward(self, x):
        self.factor = self.factor or self.logarithm.exp().item()
        return x * self.factor


def test_a_weight_that_was_cached_as_a_number_is_refused(device):
    model, x = Tempered(1.0).to(device), torch.ones(4, device=device)
    model(x)
    fast = torch_kiln.compile(model, inputs=[x], device=device)
    torch_kiln.refit(fast, model.state_dict())
    with pytest.raises(torch_kiln.InputError, match="never reads weight 'logarithm'.*'factor'"):
        torch_kiln.refit(fast, Tempered(2.0).state_dict())


@torch.no_grad()
def test_a_folder_whose_names_transformers_changes(device, tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = dict(hidden_size=32, intermediate_size=32, image_size=16, patch_size=8)
    config = ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    old, new = (ViTModel(config).eval().to(device) for _ in range(2))
    x = torch.randn(1, 3, 16, 16, device=device)
    fast = torch_kiln.compile(old, inputs=[x], device=device)
    new.save_pretrained(tmp_path)
    torch_kiln.refit(fast, tmp_path)
    assert_same(fast(x).pooler_output, new(x).pooler_output)
