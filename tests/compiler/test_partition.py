"""Ops that Kiln lacks, or is told to leave, run in PyTorch between engines."""

import copy
import inspect
import pickle
import random

import pytest
import torch
import torchvision
from torch import nn

import torch_kiln
from comparing import Function, assert_same, segments
from small_models import foreign, sandwich
from torch_kiln import Input


@torch.library.custom_op("kiln_tests::foreign_write", mutates_args=["x"])
def foreign_write(x: torch.Tensor) -> None:
    x.mul_(3)


@pytest.fixture
def x(device):
    return torch.randn(4, 6, device=device)


def build(function, x, **settings):
    model = function if isinstance(function, nn.Module) else Function(function)
    settings = {"min_block_size": 1, "device": x.device, "inputs": [x]} | settings
    compiled = torch_kiln.compile(model, **settings)
    ours, theirs = x.clone(), x.clone()
    assert_same((compiled(ours), ours), (model(theirs), theirs))
    return compiled


def test_one_warning_names_the_op_and_its_line(x, warnings):
    assert segments(build(sandwich, x)) == ["_run_on_acc_0", "_run_on_gpu_1", "_run_on_acc_2"]
    (warning,) = warnings()
    assert "kiln_tests.foreign" in warning


def test_the_warning_has_the_source_line(x, warnings):
    class Model(nn.Module):
        def forward(self, x):
            return foreign(x + 1)

    build(Model(), x)
    assert f"{__file__}:{inspect.getsourcelines(Model.forward)[1] + 1}" in warnings()[0]


def test_a_line_of_torchvision_is_the_models_own(capsys):
    block, x = torchvision.models.resnet.BasicBlock(4, 4).eval(), torch.ones(1, 4, 3, 3)
    torch_kiln.compile(block, inputs=[x], device="cpu", torch_executed_ops={"relu"}, dryrun=True)
    assert "torchvision/models/resnet.py:" in capsys.readouterr().out


def test_parallel_branches_share_segments(x):
    compiled = build(lambda x: sum(sandwich(x * k) for k in range(1, 5)), x)
    assert len(segments(compiled)) == 3


@pytest.mark.parametrize("cut", [lambda x: x.sort(1), lambda x: x.chunk(2)], ids=["sort", "chunk"])
def test_the_results_of_one_op_may_be_used_on_both_sides_of_a_foreign_one(cut, x):
    def function(x):
        first, second = cut(x * 2)
        return foreign(first + 1) + second

    assert len(segments(build(function, x))) == 3


def test_a_write_to_one_result_of_an_op_is_none_to_the_other(x):
    def function(x):
        values, order = x.sort(1)
        y = foreign(values + order)
        return values.mul_(y) + order

    assert len(segments(build(function, x))) == 3


@pytest.mark.parametrize(
    "cut", [lambda x: x.chunk(3)[-1], lambda x: torch.cat(x.split(2)[::-1])], ids=["chunk", "split"]
)
def test_the_traced_number_of_parts_is_checked_where_pytorch_cuts(cut, x):
    model = Function(lambda x: foreign(cut(x)))
    program = torch.export.export(model, (x,), dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    compiled = torch_kiln.dynamo.compile(program, device=x.device)
    assert segments(compiled) == ["_run_on_gpu_0"]
    assert_same(compiled(x), model(x))
    with pytest.raises(torch_kiln.InputError, match="as many parts"):
        compiled(torch.cat([x, x]))


@pytest.mark.parametrize("least", [1, 9])
def test_suppression_in_pytorch_may_keep_a_single_box(least, device):
    def kept(boxes):
        return boxes[torchvision.ops.nms(boxes, boxes[:, 2], 0.5)]

    boxes = torch.tensor([[0.0, 0, 1, 1]] * 3, device=device)
    compiled = build(kept, boxes, torch_executed_ops={"torchvision.nms"}, min_block_size=least)
    assert len(compiled(boxes)) == 1


def test_a_view_with_gaps_reaches_pytorch_with_its_axes_in_order(x):
    def function(x):
        columns_first = (x + 1).transpose(0, 1)[:3]
        return columns_first.sin().t().view(-1)

    build(function, x, torch_executed_ops={"sin", "t", "view"})


def test_min_block_size(x):
    assert segments(build(sandwich, x, min_block_size=3)) == ["_run_on_gpu_0"]
    longer = build(lambda x: sandwich(x).cos(), x, min_block_size=3)
    assert segments(longer) == ["_run_on_gpu_0", "_run_on_acc_1"]


def test_a_supported_graph_is_compiled_however_small(x):
    assert segments(build(torch.relu, x, min_block_size=50)) == ["_run_on_acc_0"]


@pytest.mark.parametrize(
    "op",
    [
        torch.ops.aten.add.Tensor,
        torch.ops.aten.add,
        "torch.ops.aten.add.Tensor",
        "aten::add",
    ],
    ids=repr,
)
def test_torch_executed_ops(op, x, warnings):
    compiled = build(lambda x: (x.exp() + 1).tanh(), x, torch_executed_ops={op})
    assert segments(compiled) == ["_run_on_acc_0", "_run_on_gpu_1", "_run_on_acc_2"]
    assert not warnings()


@pytest.mark.parametrize(
    "setting",
    [
        {"torch_executed_modules": ["torch.nn.modules.linear.Linear"]},
        {"torch_executed_ops": {torch.ops.aten.addmm.default}},
    ],
)
def test_a_layer_stays_in_pytorch(setting, x, device):
    compiled = build(nn.Sequential(nn.Linear(6, 3), nn.ReLU()).to(device), x, **setting)
    assert segments(compiled) == ["_run_on_gpu_0", "_run_on_acc_1"]


def test_require_full_compilation(x):
    with pytest.raises(AssertionError, match="kiln_tests.foreign"):
        build(sandwich, x, require_full_compilation=True)


@pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])
def test_sizes_cross_segments(ir, x, device):
    def function(x):
        rows = x.shape[0]
        return foreign(x.repeat(2, 1)).view(rows, -1) / rows + x[:, :1]

    spec = Input(min_shape=(1, 6), opt_shape=(4, 6), max_shape=(9, 6))
    compiled = build(function, x, inputs=[spec], ir=ir)
    for rows in (1, 9):
        y = torch.randn(rows, 6, device=device)
        assert_same(compiled(y), function(y))


@pytest.mark.parametrize("convert", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_of_a_partitioned_module(convert, x, device):
    def function(x):
        return foreign(torch.ones(6, device=device).mul_(2)) + sandwich(x)

    compiled = convert(build(function, x, torch_executed_ops={"aten.ones", "aten.mul"}))
    for _ in range(2):
        assert_same(compiled(x), function(x))


def test_dryrun_reports_and_builds_nothing(x, capsys, tmp_path):
    compiled = build(sandwich, x, dryrun=str(tmp_path / "report"))
    text = capsys.readouterr().out
    assert segments(compiled) == ["_run_on_gpu_0"]
    assert (tmp_path / "report").read_text() == text
    for part in ("Dry-Run Results", "80.00% coverage", "foreign", "Tensor: (4, 6)@float32"):
        assert part in text


def test_dryrun_says_that_it_keeps_an_existing_file(x, caplog, tmp_path):
    (report := tmp_path / "report").write_text("mine")
    build(sandwich, x, dryrun=report)
    assert report.read_text() == "mine" and "exists already" in caplog.text


def random_program(seed):
    """Views, writes and foreign ops in a random order, so that aliases cross segments."""

    def function(x):
        choose = random.Random(seed).choice
        values = [x, x + 1]
        for _ in range(10):
            a, b = choose(values), choose(values)
            match choose(range(9)):
                case 0:
                    values.append(a.t().t()[:])
                case 1:
                    values.append(a * 0.5 + b)
                case 2 | 3:
                    values.append(foreign(a))
                case 4:
                    a[1:3].add_(b[:2] * 2)
                case 5:
                    foreign_write(a[:, ::2])
                case 6:
                    values.append(a.neg_())
                case 7:
                    values.extend(torch.stack([a, b]).aminmax(dim=0))
                case 8:
                    first, second = a.chunk(2)
                    second.add_(foreign(first))
        return [value.cos() for value in values[::2]], values[-1] + 0, values[1]

    return function


@pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])
def test_writes_and_views_across_segments(ir, x):
    for seed in range(20):
        torch.compiler.reset()
        build(
            random_program(seed), x, ir=ir, optimization_level=0, pass_through_build_failures=True
        )
