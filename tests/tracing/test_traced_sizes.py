"""What tracing makes of sizes: it must keep them symbolic, or the engine must refuse other ones."""

import io
import math

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln
import torchscript
from comparing import Function, NoArithmetic, assert_same
from torch_kiln import Input, InputError

SHAPES = (2, 4, 12, 14), (1, 4, 9, 21), (3, 4, 30, 8), (1, 4, 13, 13)
WHOLE = dict(require_full_compilation=True, optimization_level=0, disable_tf32=True)


def spanning(shapes):
    low, high = ([pick(sizes) for sizes in zip(*shapes)] for pick in (min, max))
    return Input(min_shape=low, opt_shape=shapes[0], max_shape=high)


@torch.no_grad()
def check(model, device, shapes=SHAPES):
    compiled = torch_kiln.compile(model, inputs=[spanning(shapes)], device=device, **WHOLE)
    for shape in shapes:
        x = torch.randn(shape, device=device)
        with NoArithmetic():
            actual = compiled(x)
        assert_same(actual, model(x))


def test_what_an_op_asks_of_sizes_does_not_narrow_the_range(device):
    """`contiguous` asks in C++ whether a size is 1."""

    def traced_only(x):
        assert torch.compiler.is_exporting()
        return x.t().contiguous() + 1

    compiled = torch_kiln.compile(
        Function(traced_only), inputs=[spanning([(4, 8), (1, 8)])], device=device, **WHOLE
    )
    x = torch.randn(1, 8, device=device)
    assert_same(compiled(x), x.t() + 1)


def global_pools(x):
    rows = x.flatten(2)
    return (
        F.avg_pool2d(x, [x.size(2), x.size(3)]),
        F.max_pool2d(x, [1, x.size(3)], stride=[1, x.size(3)]),
        F.max_pool1d(rows, rows.size(2)),
        F.lp_pool2d(x.abs(), 3.0, [x.size(2), x.size(3)]),
        F.avg_pool3d(x[:, None], [4, x.size(2), 1]),
    )


def pools_to_a_size(x):
    h, w = (x.size(2) + 1) // 2, (x.size(3) + 1) // 2
    return (
        F.adaptive_max_pool2d(x, [x.size(2) // 2, x.size(3) // 3], return_indices=True),
        F.adaptive_avg_pool1d(x[0], w),
        F.max_pool2d(x, [h, w], [h, w], [x.size(2) % 2, x.size(3) % 2]),
    )


def overhanging_pools(x):
    most = F.max_pool2d(x, 2, 2, 1, ceil_mode=True)
    mean = F.avg_pool2d(x, 3, 3, 1, ceil_mode=True)
    return most.sum(2) / most.size(2), mean.sum(3) / mean.size(3)


def sequences(x):
    n, device = x.size(3), x.device
    return (
        x * torch.linspace(-1, 1, n, device=device),
        x * torch.logspace(0, 1, n, device=device),
        x * torch.hann_window(n, device=device) + torch.hamming_window(n, False, device=device),
        x * torch.fft.fftfreq(n, device=device),
        torch.fft.rfftfreq(n, 0.5, device=device),
        F.one_hot(x.argmax(3), n),
    )


def warp(x):
    grid = F.affine_grid(x[:, :2, 0, :3] / 4, x.size(), align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


def waves(x):
    spectrum = torch.polar(x[:, :, :5].abs(), x[:, :, :5]).flatten(0, 1)
    window = torch.hann_window(8, device=x.device)
    return torch.istft(spectrum, 8, 2, window=window, length=x.size(3) + 3)


def by_operands(x):
    square = x[0, 0] @ x[0, 0].t()
    square.fill_diagonal_(0.0)
    first, second = x.tensor_split(2, 2)
    return (
        torch.take_along_dim(x, x[:, :1].argsort(2), 2),
        torch.cdist(x, x.flip(3) + 1),
        torch.kron(x[0, 0], x[0, 1, :2, :3]),
        square,
        first.sum(2) / first.size(2) + second.sum(2) / second.size(2),
    )


def filters_of_each_sample(x):
    batch = x.size(0)
    images = x.reshape(1, batch * 4, x.size(2), x.size(3))
    filters = x[:, None, :, :3, :3].repeat(1, 2, 1, 1, 1).flatten(0, 1)
    own = F.conv2d(images, filters, filters[:, 0, 0, 0], 2, 1, 2, batch)
    return own, F.conv1d(x[0], x[0, :, :1].repeat(1, x.size(2), 1), padding=x.size(3) - 1)


def constant_bounds(x):
    head, tail, rest = x[:, :, :13], x[:, :, :, -10:], x[:, :, 11:]
    return head.sum(2) / head.size(2), tail.sum(3) / tail.size(3), rest * rest.size(2)


def sizes_as_data(x):
    sizes = torch.tensor([x.size(2), x.size(3)], device=x.device)
    return x[0, 0, 0, :2] * sizes, x.flatten(1).topk(x.size(2))[1] % x.size(3)


def scripted(function):
    """A module that calls the function, as TorchScript."""

    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torchscript.script(Model())


@pytest.mark.parametrize("form", [Function, scripted], ids=["module", "script"])
@pytest.mark.parametrize(
    "function",
    [
        global_pools,
        pools_to_a_size,
        overhanging_pools,
        sequences,
        warp,
        waves,
        by_operands,
        filters_of_each_sample,
        constant_bounds,
        sizes_as_data,
    ],
)
def test_sizes_stay_symbolic(function, form, device):
    check(form(function), device)


def test_a_trace_takes_a_remainder_by_a_size(device):
    def column_of_peak(x):
        return x.flatten(2).argmax(2) % x.size(3), F.avg_pool2d(x, [x.size(2), x.size(3)])

    check(
        torchscript.trace(Function(column_of_peak), torch.randn(SHAPES[0], device=device)), device
    )


def test_a_scripted_module_returns_the_results_of_an_op_as_they_are(device):
    def largest(x):
        return x.topk(2, 1)

    check(scripted(largest), device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(len(x), -1) / math.sqrt(x.size(2)),
        lambda x: F.pad(x, (0, int(math.ceil(x.size(3) / 4)) * 4 - x.size(3))),
        lambda x: x[0, 0, 0, :2] * x.new_tensor(x.shape[2:]),
        lambda x: x * min(20 / x.size(2), 30 / x.size(3)),
    ],
    ids=["len", "int", "new_tensor", "min"],
)
def test_sizes_pass_through_pythons_own_functions(function, device):
    check(Function(function), device)


def test_a_derived_size_may_be_zero_or_one(device):
    def shifted(x):
        y = torch.zeros_like(x)
        y[:, 1:] = x[:, :-1]
        return y

    check(Function(shifted), device, [(2, 7, 3), (2, 2, 3), (2, 1, 3)])


def under_a_table(x):
    n, table = x.size(-1), torch.arange(2 * 12 * 12.0, device=x.device).view(2, 12, 12)
    return x + table[:, :n, :n], table[:, :n].reshape(-1, 12) * x.sum()


@pytest.mark.parametrize("form", [Function, scripted])
def test_the_typical_size_may_be_that_at_which_a_slice_is_whole(form, device, caplog):
    check(form(under_a_table), device, [(1, 12), (1, 1), (1, 7), (1, 11)])
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_such_a_model_may_take_only_multiples(device):
    in_threes = lambda x: under_a_table(x.view(-1, 3).flip(1).flatten())
    check(Function(in_threes), device, [(12,), (6,), (9,)])


@pytest.mark.parametrize("is_typical", [lambda n: n == 12, lambda n: n > 11])
def test_a_smaller_size_does_not_stand_in_if_it_takes_another_branch(is_typical, device):
    model = Function(lambda x: x + 1 if is_typical(x.size(0)) else x - 1)
    check(model, device, [(12,), (3,), (11,)])


def assert_refuses_other(compiled, function, device, traced, other):
    x = torch.randn(traced, device=device)
    assert_same(compiled(x), function(x))
    with pytest.raises(InputError, match="traced assuming"):
        compiled(torch.randn(other, device=device))


def test_a_branch_that_a_shape_rule_has_decided_has_both_sides(device):
    def by_halves(x):
        half = x[::2].contiguous().t().contiguous()
        return half * 2 if half.size(1) != 1 else half

    check(Function(by_halves), device, [(6, 3), (2, 3), (3, 3)])


def test_a_number_that_a_script_passes_is_checked(device):
    def off_diagonal(x):
        return x.diagonal(x.size(0) % 2) * 2

    inputs = [spanning([(6, 3), (9, 3)])]
    compiled = torch_kiln.compile(scripted(off_diagonal), inputs=inputs, device=device, **WHOLE)
    assert_refuses_other(compiled, off_diagonal, device, (8, 3), (9, 3))


def exported(function, device, **options):
    x, shapes = torch.randn(9, 9, device=device), (({0: Dim.AUTO, 1: Dim.AUTO},),)
    return torch.export.export(Function(function), (x,), dynamic_shapes=shapes, **options)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def by_parity(x):
    return x * 2 if x.size(0) % 2 else x * 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.diagonal(x.size(0) // 6),
        lambda x: F.adaptive_max_pool1d(x, x.size(0) // 3),
        lambda x: F.pad(x, (1, 1), value=x.size(0) // 3 * 0.5),
        lambda x: F.scaled_dot_product_attention(x, x, x, scale=1 / (x.size(0) // 3)),
        lambda x: x * math.log(x.size(0) // 3),
        lambda x: x * 2 if x.size(0) & 4 == 0 else x,
        lambda x: x * min(x.size(1) / 2, 100 / x.size(0) ** 1.5 + 1.5),
        lambda x: x * max(x.size(0), x.size(1) + 1, 3),
        by_parity,
    ],
    ids=["offset", "output", "fill", "scale", "log", "bits", "min", "max", "branch"],
)
@pytest.mark.parametrize("form", [lambda program: program, reloaded], ids=["fresh", "reloaded"])
def test_a_number_that_an_exported_program_holds_is_checked(function, form, device):
    compiled = torch_kiln.dynamo.compile(form(exported(function, device)), device=device, **WHOLE)
    assert_refuses_other(compiled, function, device, (9, 9), (14, 9))


def test_a_branch_that_dynamo_took_is_checked(device):
    program = exported(by_parity, device, strict=True)
    compiled = torch_kiln.dynamo.compile(program, device=device, **WHOLE)
    assert_refuses_other(compiled, by_parity, device, (9, 9), (14, 9))


def test_a_saved_program_without_examples_is_checked(device):
    program = exported(by_parity, device)
    program.example_inputs = None
    compiled = torch_kiln.dynamo.compile(reloaded(program), device=device, **WHOLE)
    assert_refuses_other(compiled, by_parity, device, (9, 9), (14, 9))


def test_a_path_that_a_decomposition_took_is_checked(device):
    def first_half(x):
        return x.tensor_split(2)[0] + 1

    program = exported(first_half, device).run_decompositions()
    compiled = torch_kiln.dynamo.compile(program, device=device, **WHOLE)
    assert_refuses_other(compiled, first_half, device, (9, 9), (14, 9))


def test_a_saved_program_is_not_held_to_the_guards_of_shape_rules(device):
    def pooled(x):
        return F.avg_pool2d(x[None], 2, 2, 1, ceil_mode=True) * 2

    compiled = torch_kiln.dynamo.compile(reloaded(exported(pooled, device)), device=device, **WHOLE)
    for shape in (14, 8), (3, 12), (1, 1):
        x = torch.randn(shape, device=device)
        assert_same(compiled(x), pooled(x))


@pytest.mark.parametrize(
    "is_single", [lambda x: x.size(0) * x.size(1) == 1, lambda x: x.shape[:2] == (1, 1)]
)
def test_a_branch_on_two_sizes_being_one_has_both_sides(is_single, device):
    def scaled(x):
        return x * 2 if is_single(x) else x * 3

    check(Function(scaled), device, [(3, 4, 5), (1, 1, 1), (1, 4, 1), (3, 1, 1), (1, 1, 5)])


def test_windows_of_a_padded_image_need_no_slow_algebra(device, monkeypatch):
    def through_windows(x):
        n, c, h, w = x.shape
        x = F.pad(x, (0, -w % 4, 0, -h % 4))
        rows, columns = x.size(2) // 4, x.size(3) // 4
        windows = x.view(n, c, rows, 4, columns, 4).permute(0, 2, 4, 3, 5, 1).reshape(-1, 16, c)
        image = windows.softmax(1).view(-1, rows, columns, 4, 4, c).permute(0, 5, 1, 3, 2, 4)
        return image.reshape(-1, c, 4 * rows, 4 * columns)[..., :h, :w]

    simplified, simplify = [], sympy.simplify
    monkeypatch.setattr(sympy, "simplify", lambda x: simplified.append(x) or simplify(x))
    check(Function(through_windows), device)
    assert not simplified
