"""A declared range holds, also where the model branches on a size."""

import copy
import io
import itertools
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kiln
from torch_kiln import Input, InputError, Unsupported, _core
from torch_kiln._runtime.engine import open_program
from torch_kiln._tracing.checked_tracer import CheckedTracer


class Net(nn.Module):
    """`body(self, *args)` as a module. Plain tensors among `parts` become buffers."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        self.eval()

    def forward(self, *args):
        return self.body(self, *args)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def between(low, typical, high, **more):
    return Input(min_shape=low, opt_shape=typical, max_shape=high, **more)


def build(model, device, *inputs, **settings):
    return torch_kiln.compile(model.to(device), inputs=inputs, device=device, **settings)


def graph_of(fast):
    return open_program(fast.engines()[0].program).graph


def check(fast, model, device, shapes):
    for shape in shapes:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4, msg=str(shape))


def reloaded(fast, path, device, **options):
    torch_kiln.save(fast, path, **options)
    loaded = torch_kiln.load(path, device=device)
    return loaded.module() if hasattr(loaded, "module") else loaded


def padding_to_eight(m, x):
    if x.shape[-1] % 8:
        x = F.pad(x, (0, 8 - x.shape[-1] % 8))
    return m.second(m.first(x).relu()).unflatten(-1, (-1, 8)).sum(-1)


def padder():
    return Net(padding_to_eight, first=nn.Conv1d(4, 32, 3, padding=1), second=nn.Conv1d(32, 8, 1))


LENGTHS = between((1, 4, 1), (2, 4, 16), (3, 4, 40))
ALL_LENGTHS = [(1 + n % 3, 4, n) for n in range(1, 41)]


def test_both_sides_of_a_branch_hold_in_every_format(device, tmp_path, warnings):
    model = padder()
    fast = build(model, device, LENGTHS)
    assert not warnings()
    check(fast, model, device, ALL_LENGTHS)
    torch.save(fast, pickled := io.BytesIO())
    copies = [
        reloaded(fast, tmp_path / "m.kiln", device),
        reloaded(fast, tmp_path / "m.ep", device),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
    ]
    for each in copies:
        check(each, model, device, [(2, 4, 16), (1, 4, 13), (3, 4, 40)])
    with pytest.raises(InputError, match=r"accepts \(1..3, 4, 1..40\)"):
        fast(torch.randn(1, 4, 41, device=device))


def test_the_programs_hold_their_weights_once(device):
    model = padder()
    one = build(model, device, torch.randn(2, 4, 16))
    several = build(model, device, LENGTHS)
    assert graph_of(several).program_count() > 1
    held = [x.engines()[0].engine for x in (one, several)]
    assert held[0].weight_bytes() == held[1].weight_bytes()
    assert held[0].packed() == held[1].packed() != []


def native_or_resized(m, x):
    if x.shape[-2:] == (8, 8):
        return m.native(x) + m.table
    table = F.interpolate(m.table, x.shape[-2:], mode="bilinear")
    return m.other(x) + table + torch.tensor([1.0, 2.0], device=x.device).view(2, 1, 1)


def test_a_refit_reaches_the_weights_of_every_program(device, tmp_path):
    def make():
        layers = dict(native=nn.Conv2d(2, 2, 1), other=nn.Conv2d(2, 2, 3, padding=1))
        return Net(native_or_resized, table=torch.randn(1, 2, 8, 8), **layers).to(device)

    model, other = make(), make()
    fast = build(model, device, between((1, 2, 4, 4), (1, 2, 8, 8), (1, 2, 12, 12)))
    shapes = [(1, 2, h, w) for h, w in itertools.product((4, 7, 8, 12), repeat=2)]
    check(fast, model, device, shapes)
    for each in fast, reloaded(fast, tmp_path / "m.kiln", device, weights=False):
        torch_kiln.refit(each, other.state_dict())
        check(each, other, device, shapes)


def in_threes_if_possible(_, x):
    try:
        return x.view(2, -1, 3).sum(2)
    except RuntimeError:
        return x + 1


def test_an_error_that_the_model_catches_holds_only_for_its_size(device):
    model = Net(in_threes_if_possible)
    fast = build(model, device, between((2, 2), (2, 4), (2, 6)))
    check(fast, model, device, [(2, 4), (2, 6), (2, 3)])


def by_orientation(_, x):
    h, w = x.shape
    return x + torch.tensor(1.0) if h > w else x.t() * torch.tensor(2.0) if h < w else -x


@pytest.mark.parametrize(
    "body, low, typical, high",
    [
        (by_orientation, (1, 1), (6, 4), (7, 9)),
        (lambda _, x: x * len(x) if x.shape[0] == x.shape[1] else x, (2, 2), (4, 4), (6, 6)),
        (lambda _, x: x if x.shape[1] % 4 else x.view(2, -1, 4).sum(2), (2, 2), (2, 8), (2, 13)),
        (lambda _, x: x / x.size(1) if isinstance(x.size(1), int) else x, (2, 2), (2, 4), (2, 6)),
        (lambda _, x: x * {"3": 2, "5": 4}.get(f"{x.size(1)}", 1), (2, 2), (2, 4), (2, 6)),
        (lambda _, x: x.squeeze(), (1, 1), (3, 4), (3, 4)),
        (lambda _, x: x * 2 if x.shape[0] == 1 else x * 3, (1, 2), (1, 2), (5, 2)),
        (lambda _, x: x[:, :3].sum(1) * x[:, :3].shape[1], (2, 1), (2, 5), (2, 6)),
        (lambda _, x: torch.stack(x.chunk(3, 1)[0].unbind(0)), (2, 1), (2, 6), (3, 7)),
        (lambda _, x: (x + 1 if x.shape[1] > 4 else x - 1, x.shape[1]), (2, 1), (2, 6), (2, 9)),
        (lambda _, x: x * 2 if int(x.shape[1] * 0.7) > 4 else x, (2, 2), (2, 9), (2, 12)),
        (lambda _, x: x * 2 if x.shape[0] / x.shape[1] > 1.5 else x, (2, 2), (9, 3), (9, 6)),
    ],
)
def test_every_size_of_a_small_range(body, low, typical, high, device):
    model = Net(body)
    fast = build(model, device, between(low, typical, high))
    assert fast._missing_sizes is None
    check(fast, model, device, itertools.product(*(range(a, b + 1) for a, b in zip(low, high))))


def test_axes_that_are_equal_may_be_one_together(device):
    model = Net(lambda _, a, b: torch.cat([a, b]).chunk(2)[0] * (a + b).sum(0) * (len(a) == 1))
    fast = build(model, device, *[between((1, 3), (2, 3), (4, 3))] * 2)
    for n in 1, 2, 4:
        a, b = torch.randn(2, n, 3, device=device)
        torch.testing.assert_close(fast(a, b), model(a, b))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x + (m.zeros if len(x) == 1 else torch.zeros_like(x)),
        lambda m, x: x + m.zeros if len(x) == 1 else x - m.zeros,
        lambda m, x: x + m.zeros * (2 if len(x) == 1 else 3),
        lambda m, x: (x if len(x) == 1 else x.clamp(max=100)) + m.zeros,
    ],
)
def test_a_branch_for_size_one_counts_though_the_examples_do_not_show_it(body):
    model = Net(body, zeros=torch.zeros(4))
    fast = build(model, "cpu", between((1, 4), (3, 4), (6, 4)))
    torch_kiln.refit(fast, {"zeros": model.zeros.fill_(1)})
    for x in torch.full((1, 4), 200.0), torch.full((2, 4), 200.0):
        torch.testing.assert_close(fast(x), model(x))


def test_sizes_that_are_equal_only_in_the_first_trace():
    model = Net(lambda _, a, b: a + (F.pad(b, (0, len(a) - len(b))) if len(a) > len(b) else b))
    fast = build(model, "cpu", *[between((2,), (4,), (8,))] * 2)
    torch.testing.assert_close(fast(a := torch.randn(7), b := torch.randn(3)), model(a, b))


def test_a_branch_that_does_not_export_is_named(warnings):
    model = Net(lambda _, x: x * len(str(x.numpy())) if x.shape[0] > 4 else x)
    build(model, "cpu", between((2,), (3,), (8,)))
    assert "no single graph" in warnings()[0] and "test_size_cases.py" in warnings()[0]


def test_a_call_is_not_taken_for_traced_while_another_thread_compiles():
    counter = Net(lambda m, x: m.total.add_(x).clone(), total=torch.zeros(1))
    fast, results = build(counter, "cpu", torch.ones(1)), []

    def reset_and_call():
        counter.total = torch.full((1,), 5.0)
        results.append(fast(torch.ones(1)).item())

    class Waiting(nn.Module):
        def forward(self, x):
            (thread := threading.Thread(target=reset_and_call)).start()
            thread.join()
            return x + 1

    with torch.no_grad():
        torch.export.export(Waiting(), (torch.ones(2),))
    assert results == [6]


def test_a_case_of_one_size_is_found_in_a_long_range():
    model = Net(lambda _, x: x * 2 if x.shape[0] == 700_001 else x * 3)
    fast = build(model, "cpu", between((2,), (10,), (2_000_000,)))
    check(fast, model, "cpu", [(700_000,), (700_001,), (700_002,)])


@pytest.mark.parametrize("strict", [False, True])
def test_sizes_that_the_model_refuses_name_its_line(strict, warnings):
    def body(_, x):
        if x.shape[0] % 4:
            raise ValueError("not a multiple of four")
        return x + 1

    fast = build(Net(body), "cpu", between((4,), (8,), (16,)), strict=strict)
    assert not warnings() and graph_of(fast).program_count() == 1
    line = body.__code__.co_firstlineno + 1
    with pytest.raises(
        InputError, match=rf"6 on axis 0 of input .* % 4.*test_size_cases.py:{line}"
    ):
        fast(torch.randn(6))


def test_all_programs_share_the_state(device):
    def body(m, x):
        if len(x) % 2:
            return x * m.total
        m.total += x.sum()
        return x + m.total

    model = Net(body, total=torch.zeros(())).to(device)
    twin = copy.deepcopy(model)
    fast = build(model, device, between((2,), (4,), (9,)))
    check(fast, twin, device, [(n,) for n in (4, 3, 6, 9, 2, 5)])


def test_a_write_to_an_input_in_one_case_reaches_the_caller(device):
    model = Net(lambda _, x: x.mul_(2) + 1 if x.shape[1] > 4 else x + 1)
    fast = build(model, device, between((2, 2), (2, 3), (2, 8)))
    for n in 3, 7:
        ours = torch.randn(n, 2, device=device).t()
        theirs = ours.clone()
        torch.testing.assert_close((fast(ours), ours), (model(theirs), theirs))


def test_a_case_that_cannot_join_is_named(warnings):
    model = Net(lambda _, x: x.long() if x.shape[0] > 4 else x + 1)
    fast = build(model, "cpu", between((2,), (3,), (8,)))
    assert "refuses sizes such as" in warnings()[0] and "other types" in warnings()[0]
    with pytest.raises(InputError):
        fast(torch.randn(6))


def test_quantized_weights_serve_every_program(device):
    model = Net(lambda m, x: m.fc(x) * (2 if len(x) > 4 else 3), fc=nn.Linear(64, 64))
    inputs = between((2, 64), (3, 64), (8, 64))
    fast = build(model, device, inputs, quantize="int8_weights")
    assert fast.engines()[0].engine.weight_bytes() < 2 * 64 * 64
    for n in 3, 7:
        x = torch.randn(n, 64, device=device)
        torch.testing.assert_close(fast(x), model(x), rtol=0.05, atol=0.05)


class TestMoreProgramsThanAreBuiltAtOnce:
    @staticmethod
    def unrolling(m, x):
        return sum(m.fc(row) * k for k, row in enumerate(x.unbind())) + (
            m.last if len(x) > 25 else 0
        )

    @pytest.fixture
    def model(self, device):
        return Net(self.unrolling, fc=nn.Linear(4, 4), last=torch.randn(4)).to(device)

    @pytest.fixture
    def fast(self, model, device):
        return build(model, device, between((2, 4), (3, 4), (30, 4)))

    def test_the_rest_is_built_when_it_comes(self, model, fast, device, tmp_path):
        check(fast, model, device, [(3, 4), (11, 4), (27, 4), (11, 4)])
        check(copy.deepcopy(fast), model, device, [(13, 4)])
        with pytest.raises(InputError, match="has shape"):
            fast(torch.randn(31, 4, device=device))
        with pytest.raises(Unsupported, match="would refuse some sizes.*of shape"):
            torch_kiln.save(fast, tmp_path / "m.kiln")
        assert not list(tmp_path.iterdir())
        loaded = reloaded(fast, tmp_path / "m.kiln", device, allow_missing_sizes=True)
        check(loaded, model, device, [(27, 4)])
        with pytest.raises(InputError, match=r"no program for the sizes .*\(13, 4\)"):
            loaded(torch.randn(13, 4, device=device))

    def test_threads_take_turns_to_build(self, model, fast, device):
        other = copy.deepcopy(fast)
        calls = [(fast, 11), (other, 12), (fast, 3), (other, 13)]
        inputs = {n: torch.randn(n, 4, device=device) for _, n in calls}
        expected = [model(inputs[n]) for _, n in calls]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda call: call[0](inputs[call[1]]), calls))
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)

    def test_a_late_program_has_the_modules_weights_or_is_refused(self, model, fast, device):
        before = copy.deepcopy(model)
        model.fc.weight.data.mul_(2)
        check(fast, before, device, [(11, 4)])
        torch_kiln.refit(fast, model.state_dict())
        check(fast, model, device, [(11, 4), (13, 4)])
        with pytest.raises(InputError, match="need 'last', but the weights have changed"):
            fast(torch.randn(27, 4, device=device))
        model.body = lambda _, x: x
        with pytest.raises(InputError, match="the model has changed"):
            fast(torch.randn(14, 4, device=device))


def test_inspect_shows_what_each_program_accepts(tmp_path):
    torch_kiln.save(build(padder(), "cpu", LENGTHS), tmp_path / "m.kiln")
    command = [Path(torch_kiln.cmake_prefix_path, "bin/kiln"), "inspect", tmp_path / "m.kiln"]
    report = json.loads(subprocess.check_output([*command, "--json"]))
    assert (report["inputs"][0]["min"], report["inputs"][0]["max"]) == ([1, 4, 1], [3, 4, 40])
    assert len(report["programs"]) > 1
    assert any("shape[2] % 8" in line for line in report["programs"][0])
    assert "program  2 of" in subprocess.check_output(command, text=True)


def test_calls_are_batched_only_if_their_number_chooses_no_program():
    assert not _core.find_batching(graph_of(build(padder(), "cpu", LENGTHS))).obstacle
    model = Net(lambda _, x: x * 2 if x.shape[0] > 2 else x * 3)
    graph = graph_of(build(model, "cpu", between((1, 4), (2, 4), (8, 4))))
    assert "branches on the number of rows" in _core.find_batching(graph).obstacle


def test_a_size_that_the_model_takes_only_in_all_inputs_at_once(device):
    def pair(_, a, b):
        first, second = torch.cat([a, b]).relu().chunk(2)
        if first.shape != second.shape:
            raise ValueError("the frames differ in shape")
        return (first + second).sum(0) * (2 if len(a) == 1 else 3) * (5 if len(b) == 1 else 7)

    model, rows = Net(pair), between((1, 5), (2, 5), (2, 5))
    fast = build(model, device, rows, rows)
    for batch in 1, 2:
        frames = torch.randn(2, batch, 5, device=device).unbind()
        torch.testing.assert_close(fast(*frames), model(*frames))


def test_a_trace_ends_where_it_fixes_a_size(device, monkeypatch):
    traces, examine = [], CheckedTracer._end

    def counted(tracer, result):
        traces.append(None)
        return examine(tracer, result)

    monkeypatch.setattr(CheckedTracer, "_end", counted)
    model = Net(lambda _, x: torch.cat([row.cumsum(0) for row in x]))
    fast = build(model, device, between((2, 3), (2, 3), (3, 3)))
    check(fast, model, device, [(2, 3), (3, 3)])
    assert len(traces) == graph_of(fast).program_count() == 2


def test_a_copy_into_a_slice_that_is_whole_at_the_typical_size(device):
    def rounded_up(_, x):
        canvas = x.new_zeros(3, (x.shape[1] + 7) // 8 * 8)
        canvas[:, : x.shape[1]].copy_(x)
        # Kiln has no rule for this op, so it heeds what PyTorch's rules have assumed.
        return torch.linalg.cross(canvas, canvas.flip(1), dim=0)

    model = Net(rounded_up)
    fast = build(model, device, between((3, 4), (3, 16), (3, 40)))
    assert graph_of(fast).program_count() == 1
    check(fast, model, device, [(3, 16), (3, 13), (3, 40)])
