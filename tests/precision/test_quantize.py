"""`quantize=`: what is quantized, how well, and that the result saves, loads and refits."""

import copy
import io
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.ops import SqueezeExcitation

import torch_kiln
import torchscript
from comparing import Function, assert_same, randomise_norms, relative_error, segments
from torch_kiln import Input, InputError, ptq
from torch_kiln._runtime import engine as engine_module
from torch_kiln._runtime.weight_encoding import WeightEncoding

from .models import products, stack

# Each scheme's weights as a listing spells them, and the error that its rounding explains.
SCHEMES = {
    "int8": ("i8", 0.03),
    "fp8": ("e4m3", 0.09),
    "int8_weights": ("i8", 0.015),
    "fp8_weights": ("e4m3", 0.06),
    "int4_weights": ("u8", 0.18),
}


class Gated(nn.Module):
    """With a tied table, a weight that lies transposed, and one that is cut into parts."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(96, 64), nn.LayerNorm(64)
        self.both = nn.Parameter(torch.randn(256, 64) / 8)
        self.down = nn.Parameter(torch.randn(128, 64) / 11)
        self.head = nn.Linear(64, 96, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        gate, up = (F.linear(self.norm(x), w) for w in self.both.chunk(2))
        return self.head(x + (F.silu(gate) * up) @ self.down)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_saves_loads_and_refits(scheme, dtype, device, tmp_path):
    model = Gated().eval().to(device, dtype)
    # Calibration still has to fit it, as it would a model that is tuned further.
    other = copy.deepcopy(model)
    other.down.neg_(), other.both.copy_(other.both.flip(0))
    other.table.weight.copy_(other.table.weight.flip(0))
    batches = [torch.randint(96, (rows, 9), device=device) for rows in (8, 30, 30)]
    ids = Input(min_shape=(1, 9), opt_shape=(2, 9), max_shape=(64, 9), dtype=torch.long)
    compiled = torch_kiln.compile(
        model, inputs=[ids], device=device, quantize=scheme, calibration=iter(batches[1:])
    )
    code, limit = SCHEMES[scheme]
    assert segments(compiled) == ["_run_on_acc_0"]
    *inner, head = (w for _, w in products(compiled))
    assert set(inner) == {code} and head == ("i8" if "weights" in scheme else code)
    assert all((x == code) != ("weights" in scheme) for x, _ in products(compiled))
    for x in batches[0], batches[0][:1, :]:
        assert 0 < relative_error(compiled(x), model(x)) < limit

    torch_kiln.save(compiled, tmp_path / "model.kiln")
    loaded = torch_kiln.load(tmp_path / "model.kiln", device=device)
    for each in compiled, loaded, copy.deepcopy(compiled):
        assert torch.equal(each(x), loaded(x)) or device == "cuda"
    for each in compiled, loaded:
        torch_kiln.refit(each, other.state_dict())
        assert relative_error(each(x), other(x)) < 1.5 * limit


def test_a_refit_gives_what_compiling_does_and_a_bad_one_changes_nothing(device):
    model, other = stack(64, 128, 32).to(device), stack(64, 128, 32).to(device)
    x = torch.randn(4, 64, device=device)
    settings = {
        "inputs": [x],
        "device": device,
        "quantize": "int4_weights",
        "optimization_level": 0,
    }
    compiled, fresh = (torch_kiln.compile(each, **settings) for each in (model, other))
    before = compiled(x)
    with pytest.raises(InputError, match=r"'2.weight' has shape \(3, 3\)"):
        torch_kiln.refit(compiled, other.state_dict() | {"2.weight": torch.ones(3, 3)})
    assert torch.equal(compiled(x), before)
    refitted = torch_kiln.dynamo.refit_module_weights(compiled, torch.export.export(other, (x,)))
    assert torch.equal(refitted(x), fresh(x))


@pytest.mark.parametrize("output_format", ["exported_program", "torchscript"])
def test_pytorchs_formats_hold_codes(output_format, tmp_path):
    model, x = stack(64, 64, 32), torch.randn(4, 64)
    compiled = torch_kiln.compile(model, inputs=[x], device="cpu", quantize="fp8", calibration=[x])
    torch_kiln.save(compiled, tmp_path / "saved", output_format=output_format)
    loaded = torch_kiln.load(tmp_path / "saved")
    loaded = loaded.module() if output_format == "exported_program" else loaded
    assert torch.equal(loaded(x), compiled(x))


def test_a_file_without_weights_takes_them_from_a_refit(tmp_path):
    model, x = stack(64, 64, 32), torch.randn(4, 64)
    compiled = torch_kiln.compile(model, inputs=[x], device="cpu", quantize="int8", calibration=[x])
    torch_kiln.save(compiled, tmp_path / "bare.kiln", weights=False)
    loaded = torch_kiln.load(tmp_path / "bare.kiln", device="cpu")
    torch_kiln.refit(loaded, model.state_dict())
    assert relative_error(loaded(x), compiled(x)) < 0.005


@pytest.mark.parametrize(("scheme", "share"), [("int8_weights", 0.55), ("int4_weights", 0.44)])
def test_weights_exist_once_as_codes(scheme, share):
    """Half of this model is the tied table, which stays 8-bit."""
    model = Gated().eval().bfloat16()
    model.table.weight = model.head.weight = nn.Parameter(torch.randn(384, 64).bfloat16())
    ids = torch.zeros(1, 1, dtype=torch.long)
    compiled = torch_kiln.compile(model, inputs=[ids], device="cpu", quantize=scheme)
    storages = {x.untyped_storage() for x in compiled._run_on_acc_0.weights()}
    held = sum(each.nbytes() for each in storages)
    assert held < share * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize("method", ["max", "percentile", "entropy"])
def test_a_resnet_stays_8_bit_between_its_layers(method, device):
    model = ResNet(Bottleneck, [2, 1, 1, 1], 16).eval().to(device)
    randomise_norms(model)
    x, *batches = torch.randn(4, 2, 3, 64, 64, device=device)
    compiled = torch_kiln.compile(
        model,
        inputs=[x],
        device=device,
        quantize="int8",
        calibration=batches,
        calibration_method=method,
    )
    assert relative_error(compiled(x), model(x)) < 0.05
    # The stem, the two layers after it and the classifier take wide activations.
    assert [x for x, _ in products(compiled)].count("i8") == 17
    steps = compiled._run_on_acc_0.engine.listing().split("\nrun ")[1:]
    stored = [set(re.findall(r"store (\w+)", x)) for x in steps if re.search(r"in layer[123]", x)]
    assert stored.count({"i8"}) == 15 and len(stored) <= 16, stored


def test_a_max_pool_works_on_codes(device):
    layers = [nn.Conv2d(16, 32, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(32, 16, 1)]
    model, x = nn.Sequential(*layers).to(device), torch.randn(4, 16, 12, 12, device=device)
    compiled = torch_kiln.compile(
        model, inputs=[x], device=device, quantize="int8", calibration=[x]
    )
    assert relative_error(compiled(x), model(x)) < 0.02
    steps = compiled._run_on_acc_0.engine.listing().split("\nrun ")[1:]
    assert [re.findall(r"store (\w+)", x) for x in steps] == [["i8"], ["i8"], ["i8"], ["f32"]]


def test_clipping_beats_the_maximum_on_rare_outliers():
    model, x = stack(64, 64), torch.randn(4096, 64)
    spoiled = x.clone()
    spoiled[0, 0] = 60
    settings = {"inputs": [x], "device": "cpu", "quantize": "int8", "quantize_smoothing": 0}
    plain, *clipped = (
        relative_error(
            torch_kiln.compile(model, **settings, calibration=[spoiled], calibration_method=m)(x),
            model(x),
        )
        for m in ("max", "percentile", "entropy", None)
    )
    assert max(clipped) < plain / 4


def test_few_pixels_leave_room_for_what_calibration_did_not_see(device):
    model = nn.Conv2d(128, 16, 1, bias=False).to(device)
    errors = []
    for side in 2, 16:
        x = torch.rand(8, 128, side, side, device=device)
        settings = {"inputs": [x], "device": device, "quantize": "int8", "calibration": [x]}
        errors.append(
            relative_error(torch_kiln.compile(model, **settings)(2.5 * x), model(2.5 * x))
        )
    assert errors[0] < 0.02 and errors[1] > 0.2


def test_a_gate_on_pooled_features_stays_wide(device):
    gate = SqueezeExcitation(64, 16)
    model = nn.Sequential(nn.Conv2d(32, 64, 1), gate, nn.Conv2d(64, 32, 1)).to(device)
    x = torch.randn(2, 32, 8, 8, device=device)
    compiled = torch_kiln.compile(
        model, inputs=[x], device=device, quantize="int8", calibration=[x]
    )
    assert [w for _, w in products(compiled)] == ["i8", "f32", "f32", "i8"]


def test_smoothing_tames_loud_channels(device):
    model, x = stack(64, 64).to(device), torch.randn(256, 64, device=device)
    x[:, 5] *= 100
    model[0].weight[:, 5] /= 100
    settings = {"inputs": [x], "device": device, "quantize": "int8", "calibration": [x]}
    plain, smooth = (torch_kiln.compile(model, **settings, quantize_smoothing=s) for s in (0, 0.5))
    assert relative_error(smooth(x), model(x)) < relative_error(plain(x), model(x)) / 10


def test_a_bias_cancels_the_rounding_of_filters_and_follows_a_refit(device):
    model, other = (nn.Conv2d(32, 32, 3, groups=2, bias=False).to(device) for _ in range(2))
    x = 4 + torch.randn(8, 32, 12, 12, device=device) / 4
    # Filters that sum to 0 take the input's mean away, but once rounded they do not.
    for each in model, other:
        each.weight -= each.weight.mean((1, 2, 3), keepdim=True)
    compiled = torch_kiln.compile(
        model, inputs=[x], device=device, quantize="int8", calibration=[x]
    )
    for each in model, other:
        torch_kiln.refit(compiled, each.state_dict())
        error = compiled(x) - each(x)
        assert error.mean((0, 2, 3)).abs().max() < error.std() / 4


def test_the_rounding_errors_of_a_filters_taps_cancel():
    weight = torch.randn(32, 16, 3, 3) * (torch.rand(32, 16, 3, 3) > 0.5)
    codes, scale = WeightEncoding("weight", weight.shape, "float32", "int8").encode(weight)
    errors = weight / scale - codes
    assert errors.sum((2, 3)).abs().max() < 0.66 and errors.abs().max() < 1
    assert not codes[weight == 0].any()


def test_quiet_channels_get_finer_steps_in_a_large_image_than_in_a_small_one():
    model = nn.Conv2d(16, 16, 1, bias=False)
    model.weight.copy_(torch.eye(16).view(16, 16, 1, 1))
    errors = []
    for shape in (4, 16, 32, 32), (256, 16, 4, 4):
        x = torch.rand(shape) * torch.logspace(0, 1.5, 16).view(16, 1, 1)
        compiled = torch_kiln.compile(
            model, inputs=[x], device="cpu", quantize="int8", calibration=[x]
        )
        errors.append(relative_error(compiled(x)[:, 0], x[:, 0]))
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("rectifies", [True, False])
def test_a_shortcut_spends_no_codes_on_what_a_relu_drops(rectifies, device):
    def block(x, main, shortcut, last):
        total = main(x) + shortcut(x)
        return last(total.relu() if rectifies else total)

    layers = {name: nn.Conv2d(16, 16, 1) for name in ("main", "shortcut", "last")}
    layers["shortcut"].bias[:8] = -100
    model, x = Function(block, **layers).to(device), torch.randn(4, 16, 16, 16, device=device)
    settings = {"device": device, "quantize": "int8", "quantize_smoothing": 0}
    compiled = torch_kiln.compile(model, inputs=[x], calibration=[x], **settings)
    assert relative_error(compiled(x), model(x)) < 0.025


def test_other_readers_of_a_quantized_value_see_it_at_its_own_scale(device):
    def forward(image, rows, first, second, square):
        pooled = F.max_pool2d(first(image).relu(), 2)
        return torch.cat([second(pooled), pooled], 1), pooled, torch.addmm(rows, rows, square)

    layers = {"first": nn.Conv2d(16, 16, 1), "second": nn.Conv2d(16, 16, 1)}
    args = torch.randn(4, 16, 8, 8), torch.randn(64, 32) * torch.logspace(0, 1, 32)
    model = Function(forward, **layers, square=torch.randn(32, 32) / 20).to(device)
    alone = Function(lambda rows, square: torch.addmm(rows, rows, square), square=model.square)
    for each, given in (model, args), (alone, args[1:]):
        given = [x.to(device) for x in given]
        settings = {"device": device, "quantize": "int8", "calibration": [given]}
        results = torch_kiln.compile(each, inputs=given, **settings)(*given), each(*given)
        assert all(1e-4 < relative_error(*pair) < 0.03 for pair in zip(*map(tree_leaves, results)))


def test_what_calibration_only_saw_as_zero_stays_wide():
    model, x = stack(32, 32), torch.randn(4, 32)
    settings = {"inputs": [x], "device": "cpu", "quantize": "int8", "calibration": [x * 0]}
    assert relative_error(torch_kiln.compile(model, **settings)(x), model(x)) < 0.01


def test_fp8_is_said_to_run_wide_only_where_it_does(monkeypatch, warnings):
    x = torch.randn(4, 32)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    for scheme, arch in ("fp8", None), ("fp8_weights", "sm_80"), ("fp8", "sm_86"):
        settings = {"inputs": [x], "device": "cpu", "quantize": scheme, "calibration": [x]}
        program = torch_kiln.compile(stack(32, 32), **settings)._run_on_acc_0.program
        engine_module._warn_of_lacking_fp8(engine_module.open_program(program).graph, None, arch)
    assert len(warnings()) == 1 and "sm_86 has no FP8" in warnings()[0]


def test_a_value_that_is_written_later_is_read_as_each_layer_sees_it(device):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, padding=1)

        def forward(self, x):
            y = x * 1
            before = self.first(y)
            y[:, :8].mul_(-9)
            return before + self.second(y) + y

    model, x = Twice().to(device), torch.rand(2, 16, 8, 8, device=device)
    compiled = torch_kiln.compile(
        model, inputs=[x], device=device, quantize="int8", calibration=[x]
    )
    assert relative_error(compiled(x), model(x)) < 0.01


@pytest.mark.parametrize("names", [["1"], ["1.*"], "1.0.weight"])
def test_layers_are_excluded_by_name(names):
    model, x = nn.Sequential(stack(32, 32), stack(32, 48), stack(48, 16)), torch.randn(4, 32)
    settings = {"inputs": [x], "device": "cpu", "quantize": "int8_weights"}
    compiled = torch_kiln.compile(model, **settings, quantize_exclude=names)
    assert [w for _, w in products(compiled)] == ["i8", "f32", "i8"]
    with pytest.raises(InputError, match="'fc', which names no layer"):
        torch_kiln.compile(model, **settings, quantize_exclude=["fc"])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.body = nn.Linear(64, 64), nn.ModuleDict({"a": stack(64, 64)})

    def forward(net, x):  # Dynamo's names begin with this argument's.
        return net.router(x), net.body["a"](x)


@pytest.mark.parametrize(
    ("name", "kept"), [("router", 0), ("router.weight", 0), ("body.a.0", 1), ("body.*", 1)]
)
def test_layers_are_excluded_by_name_under_torch_compile(name, kept):
    model, x = Branches().eval(), torch.randn(8, 64)
    options = {"device": "cpu", "quantize": "int4_weights", "quantize_exclude": [name]}
    actual, expected = torch.compile(model, backend="kiln", options=options)(x), model(x)
    assert_same(actual[kept], expected[kept])
    assert relative_error(actual[1 - kept], expected[1 - kept]) > 0.01


def test_modules_stay_float32_by_their_paths_under_torch_compile(caplog):
    model, x = Branches().eval(), torch.randn(8, 64) * 1e5
    options = {"device": "cpu", "enabled_precisions": {torch.half}}
    options["autocast_excluded_nodes"] = [r"body\.a\.0", "misspelled"]
    lowered, kept = torch.compile(model, backend="kiln", options=options)(x)
    assert_same(kept, model(x)[1])
    assert not lowered.isfinite().all()
    assert "'misspelled', which names nothing" in caplog.text and "body" not in caplog.text


def test_the_budget_keeps_the_most_sensitive_layer_wide():
    model, batches = stack(64, 64, 64, 64), list(torch.randn(3, 64, 64))
    # A dead channel with huge weights takes the middle layer's whole range.
    model[0].bias[7], model[2].weight[:, 7] = -100, 30
    x = torch.cat(batches)[:64]
    settings = {"inputs": [x], "device": "cpu", "quantize": "int8_weights", "calibration": batches}
    assert relative_error(torch_kiln.compile(model, **settings)(x), model(x)) > 0.1
    compiled = torch_kiln.compile(model, **settings, quantize_error_budget=0.02)
    assert relative_error(compiled(x), model(x)) < 0.02
    assert [w for _, w in products(compiled)] == ["i8", "f32", "i8"]
    assert re.fullmatch(r"  '2.weight': .* 0\.\d+", torch_kiln.profile(compiled, [x]).kept_wide)
    assert_same(torch_kiln.compile(model, **settings, quantize_error_budget=0)(x), model(x))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (None, "needs calibration"),
        ([], "empty: it has no batch 0"),
        ([torch.ones(4, 32), torch.ones(4, 31)], r"batch 1: input 'input' has shape \(4, 31\)"),
        ([torch.ones(4, 32)] * 2 + [torch.full((4, 32), torch.nan)], "batch 2: .* holds NaN"),
        ([torch.full((4, 32), torch.inf)], "batch 0 makes .* infinite"),
    ],
)
def test_bad_calibration_data_is_named(batches, message):
    settings = {"inputs": [torch.ones(4, 32)], "device": "cpu", "quantize": "int8"}
    with pytest.raises(InputError, match=message):
        torch_kiln.compile(stack(32, 32), **settings, calibration=batches)


@pytest.mark.parametrize(
    "settings",
    [
        {"quantize": "int3"},
        {"quantize": "int8", "calibration_method": "mean"},
        {"quantize": "int4_weights", "quantize_group_size": 48},
        {"quantize": "int8_weights", "quantize_error_budget": 0.1},
        {"quantize": "int8", "quantize_smoothing": 2},
        {"calibration": []},
    ],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        torch_kiln.compile(stack(32, 32), inputs=[torch.ones(4, 32)], **settings)


def test_the_old_calibrators_and_their_cache(tmp_path, warnings):
    model, x = stack(32, 64, 32), torch.randn(8, 32)
    data = torch.utils.data.TensorDataset(torch.randn(64, 32), torch.zeros(64))
    loader, cache = torch.utils.data.DataLoader(data, 8), tmp_path / "ranges.cache"

    def compiled(calibrator):
        settings = {"enabled_precisions": {torch.float, torch.int8}, "calibrator": calibrator}
        return torch_kiln.compile(torchscript.script(model), inputs=[x], device="cpu", **settings)(
            x
        )

    minmax = ptq.CalibrationAlgo.MINMAX_CALIBRATION
    first = compiled(ptq.DataLoaderCalibrator(loader, algo_type=minmax, cache_file=str(cache)))
    assert 1e-4 < relative_error(first, model(x)) < 0.03
    assert torch.equal(compiled(ptq.CacheCalibrator(str(cache))), first)
    again = ptq.DataLoaderCalibrator([], cache_file=str(cache), use_cache=True)
    assert torch.equal(compiled(again), first) and not warnings()

    cache.write_text(theirs := "TRT-8601-EntropyCalibration2\ninput_0: 3c010a14\n")
    assert_same(compiled(ptq.CacheCalibrator(str(cache))), model(x))
    assert "TensorRT's cannot be used" in warnings()[0] and "not quantized" in warnings()[1]
    again.dataloader = loader
    assert 1e-4 < relative_error(compiled(again), model(x)) < 0.1
    assert cache.read_text() == theirs


def test_a_calibration_cache_serves_only_what_it_was_made_for(tmp_path, warnings):
    model, x, cache = stack(32, 64, 32), torch.randn(64, 32), str(tmp_path / "ranges.json")

    def result(calibrator):
        settings = {"enabled_precisions": {torch.int8}, "calibrator": calibrator}
        return torch_kiln.compile(model, inputs=[x], device="cpu", **settings)(x)

    def calibrator(algo=ptq.CalibrationAlgo.MINMAX_CALIBRATION, **options):
        return ptq.DataLoaderCalibrator([x], algo_type=algo, **options)

    result(calibrator(cache_file=cache))
    model[0].weight.mul_(10)
    assert_same(result(ptq.CacheCalibrator(cache)), model(x))
    assert "other weights" in warnings()[0]
    for algo in ptq.CalibrationAlgo.MINMAX_CALIBRATION, ptq.CalibrationAlgo.LEGACY_CALIBRATION:
        cached = result(calibrator(algo, cache_file=cache, use_cache=True))
        assert torch.equal(cached, result(calibrator(algo)))
    assert "another calibration method" in warnings()[-1]


@pytest.mark.parametrize("scheme", ["int8_weights", "int4_weights"])
def test_torch_compile_quantizes_weights_and_follows_them(scheme, device, engine_calls):
    model, x = stack(64, 128, 32).to(device), torch.randn(4, 64, device=device)
    options = {"quantize": scheme, "device": device, "require_full_compilation": True}
    compiled = torch.compile(model, backend="kiln", options=options)
    for _ in range(2):
        assert 1e-4 < relative_error(compiled(x), model(x)) < SCHEMES[scheme][1]
        model[2].weight.mul_(-3)
    assert f" {SCHEMES[scheme][0]}[1, 128, " in engine_calls[0].engine.listing()


def test_verify_blames_quantization():
    model, x = stack(64, 64), torch.randn(4, 64)
    compiled = torch_kiln.compile(model, inputs=[x], device="cpu", quantize="int4_weights")
    assert torch_kiln.verify(compiled, model, [x]).cause == "quantization"
    assert torch_kiln.verify(compiled, model, [x], tolerance=0.2)


def prune(model):
    for weight in (x for x in model.parameters() if x.dim() > 1):
        fours = weight.unflatten(1, (-1, 4))
        fours *= fours.abs().argsort(2).argsort(2) >= 2


@pytest.mark.parametrize("convolves", [False, True])
def test_sparse_weights(convolves, device, warnings):
    make = lambda: nn.Conv2d(128, 32, 3) if convolves else nn.Linear(128, 32)
    model, other, dense = (make().to(device).half() for _ in range(3))
    prune(model), prune(other)
    x = torch.randn(2, 128, 5, 128, device=device).half()
    settings = {"inputs": [x], "device": device, "sparse_weights": True}
    compiled = torch_kiln.compile(model, **settings)
    has_positions = lambda m: " i32[" in m._run_on_acc_0.engine.listing()
    assert has_positions(compiled) and not has_positions(torch_kiln.compile(dense, **settings))
    file = io.BytesIO()
    torch_kiln.save(compiled, file, output_format="kiln")
    compiled = torch_kiln.load(io.BytesIO(file.getvalue()), device=device)
    for each in model, other, dense:
        torch_kiln.refit(compiled, each.state_dict())
        assert_same(compiled(x), each(x))
        assert has_positions(compiled) == (each is not dense)
    assert warnings() == ["'weight' no longer has the 2:4 pattern, so dense engines are built."]


if torch.cuda.is_available():

    @pytest.mark.cuda
    @pytest.mark.parametrize("scheme", SCHEMES)
    def test_the_gpu_agrees_with_host(scheme):
        model, ids = Gated().eval(), torch.randint(96, (16, 9))
        settings = {"quantize": scheme, "calibration": [ids], "enabled_precisions": {torch.half}}
        compiled = torch_kiln.compile(model, inputs=[ids], device="cpu", **settings)
        on_host = compiled(ids)
        on_gpu = compiled.to("cuda")(ids.cuda()).cpu()
        # A code may flip where the two round differently, which is rare.
        assert relative_error(on_gpu, on_host) < relative_error(on_host, model(ids)) / 4

    @pytest.mark.cuda
    def test_a_gpu_without_fp8_runs_wide_and_says_so(warnings):
        model, x = stack(64, 128, 32).cuda().half(), torch.randn(64, 64).cuda().half()
        settings = {"inputs": [x], "quantize": "fp8", "calibration": [x]}
        wide = torch_kiln.compile(model, **settings, _engine_options={"arch": "sm_80"})
        assert products(wide) == [("f16", "f16")] * 2
        assert "sm_80 has no FP8 tensor cores" in warnings()[0]
        assert relative_error(wide(x), torch_kiln.compile(model, **settings)(x)) < 0.01
