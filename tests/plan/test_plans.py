"""What needs no step, and what runs side by side."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from comparing import assert_as_accurate_as_eager, randomise_norms
from passes.building import Built
from passes.running import Running
from torch_kiln import Input


class Module(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*self.layers, *args)


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, **{"padding": size // 2} | options)


def stores(built):
    return [step["text"].count("= store") for step in built.plan()["steps"]]


def test_a_shortcut_runs_beside_the_first_convolution(device):
    block = torchvision.models.resnet.BasicBlock(32, 64, 2, conv(32, 64, 1, stride=2))
    built = Built(randomise_norms(block), torch.randn(2, 32, 9, 9), device=device).agrees()
    assert built.waves() == ["loop", "conv+conv", "conv"]


def test_the_parts_of_a_concat_are_written_side_by_side(device):
    def branches(a, b, c, last, x):
        return last(torch.cat([a(x).relu(), c(b(x).relu()), F.max_pool2d(x, 3, 1, 1)], 1))

    model = Module(branches, conv(32, 8), conv(32, 32, 5), conv(32, 16), conv(56, 8))
    built = Built(model, torch.randn(2, 32, 7, 7), device=device).agrees()
    assert len(built.waves()) == 4 and built.waves()[1].startswith("conv+conv")


def test_a_large_result_is_not_made_early():
    model = Module(lambda a, b, c, x: b(a(x).relu()) + c(x), *(nn.Linear(8, 8) for _ in range(3)))
    assert Built(model, torch.zeros(100, 8)).waves() == ["matmul+matmul", "matmul"]
    assert Built(model, torch.zeros(1 << 20, 8)).waves() == ["matmul"] * 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_dense_block_stores_each_feature_once(dynamic, device):
    def dense(*layers_and_x):
        first, *layers, x = layers_and_x
        features = [first(x)]
        for layer in layers:
            features.append(layer(torch.cat(features, 1)).relu())
        return features[-1] + features[0]

    model = Module(dense, conv(24, 24), *(conv(24 * k, 24) for k in range(1, 5)))
    sizes = Input(min_shape=(1, 24, 4, 4), opt_shape=(2, 24, 6, 7), max_shape=(3, 24, 9, 9))
    x = torch.randn(2, 24, 6, 7)
    built = Built(model, x, device=device, inputs=[sizes] * dynamic).agrees()
    assert stores(built) == [1] * 6


@pytest.mark.parametrize(("border", "fill", "loops"), [((0, 1, 2, 1), 0, 1), ((0, 1, 0, 1), 2, 2)])
def test_a_border_of_zeros_is_the_convolutions_own(border, fill, loops, device):
    layers = conv(32, 32), conv(32, 8, stride=2, padding=0)
    model = Module(lambda a, b, x: b(F.pad(a(x), border, value=fill)), *layers)
    built = Built(model, torch.randn(1, 32, 8, 8), device=device).agrees()
    assert built.steps.count("loop") == loops


@pytest.mark.parametrize("token", [0, -1])
def test_only_the_token_that_is_read_is_finished(token, device):
    layer = nn.TransformerEncoderLayer(32, 2, 96, batch_first=True, norm_first=True)
    sizes = Input(min_shape=(1, 1, 32), opt_shape=(3, 10, 32), max_shape=(4, 20, 32))
    model = Module(lambda f, x: f(x)[:, token], layer)
    built = Built(model, torch.randn(3, 10, 32), device=device, inputs=[sizes]).agrees()
    built.agrees(torch.randn(1, 1, 32)).agrees(torch.randn(4, 17, 32))
    rows = [line.split("[")[1].split(",")[1] for line in built.nodes("matmul")]
    assert "*" in rows[0] and not any("*" in each for each in rows[-3:])


def test_tokens_that_something_else_reads_are_kept():
    model = Module(lambda f, x: ((y := f(x))[:, 0], y.mean(1)), nn.Linear(16, 8))
    assert "[1, 30, 8]" in Built(model, torch.randn(3, 10, 16)).agrees().nodes("matmul")[0]


def test_writes_to_slices_of_a_result_fuse(device):
    def decode(x):
        y = x.sigmoid()
        y[:, 1:] += 1
        y[..., :2] = y[..., :2] * 2 - 0.5
        return y

    assert Built(decode, torch.randn(3, 9, 4), device=device).agrees().steps == ["loop"]


def test_warping_stores_only_its_coordinates(device):
    def warp(layer, frame, x):
        return F.grid_sample(frame, layer(x).tanh(), align_corners=False)

    args = torch.randn(1, 3, 20, 30), torch.randn(1, 20, 30, 8)
    assert sum(stores(Built(Module(warp, nn.Linear(8, 2)), *args, device=device).agrees())) <= 4


def test_a_warped_frame_is_stored_before_it_is_resized(device):
    def shrink(frame, grid):
        warped = F.grid_sample(frame, grid, align_corners=False)
        return F.interpolate(torch.cat([warped, frame], 1), scale_factor=0.5, mode="bilinear")

    built = Built(shrink, torch.randn(1, 3, 200, 300), torch.rand(1, 200, 300, 2), device=device)
    # Four taps of each part, and their positions and weights. Not the sixteen of the warp.
    assert built.agrees().plan()["steps"][-1]["text"].count("= load") <= 16


class Rotary(nn.Module):
    """Grouped-query attention. With `slots`, it writes a cache."""

    def __init__(self, head, slots=0, fused=False):
        super().__init__()
        self.head, self.widths = head, [4 * head, 2 * head, 2 * head]
        self.layers = nn.ModuleList(
            nn.Linear(40, n) for n in ([8 * head] if fused else self.widths)
        )
        self.register_buffer("cache", torch.randn(2, 2, 2, slots, head))

    def forward(self, x, cos, sin, positions):
        def rotate(t):
            low, high = t.chunk(2, -1)
            return t * cos + torch.cat((-high, low), -1) * sin

        parts = [layer(x) for layer in self.layers]
        parts = parts if len(parts) == 3 else parts[0].split(self.widths, -1)
        q, k, v = (p.unflatten(-1, (-1, self.head)).transpose(1, 2) for p in parts)
        q, k = rotate(q), rotate(k)
        if self.cache.numel():
            k, v = (c.index_copy(2, positions, t) for c, t in zip(self.cache, (k, v), strict=True))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


@pytest.mark.parametrize(
    ("head", "slots", "fused", "dynamic"),
    [(64, 0, False, False), (16, 0, True, True), (48, 9, False, True), (128, 9, True, False)],
)
def test_a_rotary_embedding_runs_in_the_projection(head, slots, fused, dynamic, device):
    def arguments(length):
        angles = torch.randn(length, head)
        return torch.randn(2, length, 40), angles.cos(), angles.sin(), torch.randperm(9)[:length]

    inputs = [
        Input(min_shape=a.shape, opt_shape=b.shape, max_shape=c.shape, dtype=kind)
        for a, b, c, kind in zip(
            *map(arguments, (1, 5, 9)), [torch.half] * 3 + [torch.long], strict=True
        )
    ]
    model = Rotary(head, slots, fused)
    built = Built(model, *arguments(5), device=device, dtype=torch.half, inputs=inputs * dynamic)
    for length in (5, 1, 9) if dynamic else (5,):
        assert_as_accurate_as_eager(built.compiled, built.model, *built.moved(arguments(length)))
    # A cache that is not written in place is copied first.
    assert [kind for kind in built.steps if kind != "loop" or not slots] == ["matmul", "attention"]
    assert "reduce" not in built.listing and built.listing.count("anchor f32") == 2


def test_a_rotation_beside_other_readers(device):
    def partly(layer, x, angles):
        y = layer(x)
        low, high = y[:, :32].chunk(2, -1)
        return y[:, :32] * angles + torch.cat((-high, low), -1), y.sum(1), y[:, 3:40] + 1

    model = Module(partly, nn.Linear(8, 64))
    built = Built(model, torch.randn(5, 8), torch.randn(32), device=device).agrees()
    assert stores(built)[0] == 4


def test_a_residual_is_added_in_the_epilogue(device):
    model = Module(lambda f, norm, x: norm(f(x) + x), nn.Linear(24, 24), nn.LayerNorm(24))
    built = Built(randomise_norms(model), torch.randn(3, 7, 24), device=device).agrees()
    assert [step["text"].count("= load") for step in built.plan()["steps"]] == [1, 3]


def test_a_flattened_pool_reads_its_channels_side_by_side(device):
    model = Module(
        lambda a, b, x: b(F.max_pool2d(a(x), 2).flatten(1)), conv(32, 16), nn.Linear(96, 8)
    )
    built = Built(model, torch.randn(2, 32, 4, 6), device=device).agrees()
    assert built.steps == ["loop", "conv", "loop", "matmul"]
    (load,) = (x for x in built.plan()["steps"][2]["text"].splitlines() if "= load" in x)
    assert "(i0 + " in load


def test_a_temperature_for_each_head_scales_the_queries(device):
    def cosine(temperature, q, k, v):
        scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
        return (scores * temperature.weight.exp().view(3, 1, 1)).softmax(-1) @ v

    args = torch.randn(3, 2, 3, 10, 16)
    built = Built(Module(cosine, nn.Embedding(1, 3)), *args, device=device, dtype=torch.half)
    assert_as_accurate_as_eager(built.compiled, built.model, *built.args)
    assert "attention" in built.steps


@pytest.mark.parametrize("gate", [torch.sigmoid, F.hardsigmoid, torch.exp])
def test_a_gate_on_a_large_image_scales_the_filters(gate, device):
    def excite(first, squeeze, last, x):
        x = first(x)
        return last(x * gate(squeeze(x.mean((2, 3), keepdim=True))))

    model = Module(excite, conv(8, 64, 1), conv(64, 64, 1), conv(64, 8, 1))
    x = torch.randn(2, 8, 96, 96) + 3 * torch.randn(2, 8, 1, 1)
    built = Built(model, x, device=device, dtype=torch.half)
    assert_as_accurate_as_eager(built.compiled, built.model, *built.args)
    assert ("f16[2, 9216, 8]" in built.nodes("matmul")[-1]) == (gate != torch.exp)


def test_no_loop_of_a_long_chain_has_many_sines(device):
    def chain(x):
        for _ in range(60):
            x = x.sin() + 0.1
        return x

    built = Built(Module(chain), torch.randn(4, 16), device=device).agrees()
    counts = [step["text"].count("sin") for step in built.plan()["steps"]]
    assert sum(counts) >= 60 and max(counts) < 25


def test_a_long_chain_is_cut_into_loops():
    lines = [f"%{k + 1} = {('sin', 'tanh')[k % 2]}(%{k}) f32[4]" for k in range(10_000)]
    text = "\n".join(['%0 = input() f32[4] name="x"', *lines, "output %10000"])
    x = wanted = torch.randn(4)
    for _ in range(5000):
        wanted = wanted.sin().tanh()
    torch.testing.assert_close(Running(text, "cpu")(x), [wanted], rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("channels", "outputs", "groups", "joined"),
    [(256, 256, 64, 4), (104, 208, 13, 1), (208, 208, 26, 13), (440, 440, 55, 55)],
)
def test_narrow_groups_are_joined(channels, outputs, groups, joined, device):
    layer = conv(channels, outputs, groups=groups)
    built = Built(layer, torch.randn(1, channels, 13, 13), device=device, dtype=torch.half)
    assert_as_accurate_as_eager(built.compiled, built.model, *built.args)
    assert f"groups={joined}" in built.nodes("conv")[0]


def test_heads_that_were_joined_with_the_batch_are_read_in_place(device):
    def attend(layer, x, bias):
        q, k, v = (t.reshape(9, 6, 16).transpose(0, 1) for t in layer(x).chunk(3, -1))
        return torch.baddbmm(bias, q * 0.25, k.mT).softmax(-1) @ v

    args = torch.randn(9, 2, 8), torch.randn(6, 9, 9)
    built = Built(Module(attend, nn.Linear(8, 144)), *args, device=device, dtype=torch.half)
    assert_as_accurate_as_eager(built.compiled, built.model, *built.args)
    assert built.waves() == ["matmul", "attention"]


def test_a_softmax_pads_its_own_rows(device):
    args = torch.randn(4, 200, 197), torch.randn(4, 32, 200)
    built = Built(lambda x, v: x.softmax(-1) @ v[..., :197].mT, *args, device=device).agrees()
    assert len(built.waves()) == 2


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_trip_of_a_recurrence_takes_two_waves(device):
    sizes = Input(min_shape=(1, 3, 8), opt_shape=(5, 3, 8), max_shape=(50, 3, 8))
    model = Module(lambda f, x: f(x)[0], nn.GRU(8, 16))
    built = Built(model, torch.randn(5, 3, 8), device=device, inputs=[sizes]).agrees()
    waves = built.agrees(torch.randn(23, 3, 8)).waves()  # For a target without the kernel.
    assert waves[waves.index("while") + 1 : waves.index("repeat")] == ["loop+matmul", "loop"]


def test_chunks_that_are_joined_again_stay_where_they_are(device):
    def cross_stage(first, inner, last, x):
        parts = list(F.silu(first(x)).chunk(2, 1))
        return last(torch.cat([*parts, parts[1] + F.silu(inner(parts[1]))], 1))

    model = Module(cross_stage, conv(32, 32), conv(16, 16), conv(48, 8))
    assert stores(Built(model, torch.randn(2, 32, 5, 6), device=device).agrees()) == [1] * 4


@pytest.mark.parametrize(("head", "value_head"), [(16, 32), (24, 16), (12, 12)])
def test_heads_of_other_sizes_are_padded_for_the_kernel(head, value_head, device):
    args = *torch.randn(2, 2, 3, 10, head), torch.randn(2, 3, 10, value_head)
    built = Built(F.scaled_dot_product_attention, *args, device=device, dtype=torch.half)
    assert_as_accurate_as_eager(built.compiled, built.model, *built.args)
    assert "attention" in built.steps


def test_siblings_keep_an_activation_that_reads_them_twice(device):
    model = Module(lambda a, b, x: (F.silu(a(x)), F.silu(b(x))), nn.Linear(8, 8), nn.Linear(8, 16))
    assert Built(model, torch.randn(5, 8), device=device).agrees().waves() == ["matmul+matmul"]
