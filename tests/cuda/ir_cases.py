"""Small graphs in the IR's text form, run on the cuda target and compared with the oracle."""

import dataclasses
import itertools
import math
import os
import random
import re

import pytest
import torch

from comparing import assert_same
from torch_kiln import _core
from torch_kiln._runtime.engine import library_dirs

EMULATED = "KILN_EMULATOR_COMPILE" in os.environ
EMULATES_HOPPER = "KILN_EMULATOR_HOPPER" in os.environ
DEVICE = "cpu" if EMULATED else "cuda"
# A module that sets `__test__` to this has its tests only where they can run.
HAS_GPU = EMULATED or torch.cuda.is_available()
# What the GPU has, or what KILN_STAND_IN leaves of that.
FEATURES = _core.describe_gpu(0, library_dirs())["features"] if HAS_GPU else ""
IS_HOPPER = "wgmma" in FEATURES
on_gpu = pytest.mark.cuda
# `variants` gives only the tactics with this in their names.
ONLY = os.environ.get("KILN_TEST_TACTICS", "")

DTYPES = {
    **{"b8": torch.bool, "u8": torch.uint8, "i8": torch.int8, "i16": torch.int16},
    **{"i32": torch.int32, "i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16},
    **{"f32": torch.float32, "f64": torch.float64},
    **{"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2},
}
FLOAT8 = DTYPES["e4m3"], DTYPES["e5m2"]
GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}


def wide(dtype):
    return "f32" if dtype in ("f16", "bf16", "e4m3", "e5m2") else dtype


def whole(shape):
    """Sums of products of these are exact in any order, so one wrong term shows."""
    return torch.randint(-2, 3, shape)


@dataclasses.dataclass
class Value:
    name: str
    dtype: str
    shape: list


class Case:
    """A size is an int, or an expression in the symbols, which are given as (min, hint, max)."""

    def __init__(self, **symbols):
        self.head = [f"symbol {s} min={a} max={b} hint={h}" for s, (a, h, b) in symbols.items()]
        self.lines, self.tail, self.inputs, self.weights = [], [], [], []
        self.answers = {}

    def node(self, op, operands, dtype, shape, attributes=""):
        name = f"%{len(self.lines)}"
        names, sizes = ", ".join(x.name for x in operands), ", ".join(map(str, shape))
        self.lines.append(f"{name} = {op}({names}) {dtype}[{sizes}] {attributes}")
        return Value(name, dtype, list(shape))

    def input(self, dtype, shape, fill=whole):
        self.inputs.append((dtype, shape, fill))
        return self.node("input", [], dtype, shape, f'name="x{len(self.lines)}"')

    def weight(self, dtype, shape, fill=whole):
        self.weights.append(fill(shape).to(DTYPES[dtype]))
        return self.node("weight", [], dtype, shape, f'name="w{len(self.lines)}"')

    def constant(self, value, like):
        return self.node("constant", [], wide(like.dtype), like.shape, f"value={value}")

    def cast(self, x, dtype):
        soft = x.dtype == "f32" and dtype in ("f16", "bf16")
        attributes = "" if soft else "exact"
        return x if x.dtype == dtype else self.node("cast", [x], dtype, x.shape, attributes)

    def quantize(self, x, dtype):
        return self.node("cast", [self.cast(x, "f32")], dtype, x.shape, "fn=round exact")

    def map(self, fn, *operands):
        operands = [self.cast(x, wide(x.dtype)) for x in operands]
        dtype = "b8" if fn in ("eq", "ne", "lt", "le") else operands[-1].dtype
        return self.node(fn, operands, dtype, operands[0].shape)

    def view(self, x, shape, index, op="view", attributes=""):
        return self.node(op, [x], x.dtype, shape, f"index=[{index}] {attributes}")

    def permute(self, x, order):
        index = ", ".join(f"i{order.index(k)}" for k in range(len(order)))
        return self.view(x, [x.shape[k] for k in order], index)

    def reduce(self, fn, x, axes):
        x = self.cast(x, wide(x.dtype))
        shape = [1 if k in axes else n for k, n in enumerate(x.shape)]
        return self.node(
            "reduce", [x], "i64" if "arg" in fn else x.dtype, shape, f"fn={fn} {axes=}"
        )

    def spread(self, x, shape):
        index = ", ".join("0" if n == 1 else f"i{k}" for k, n in enumerate(x.shape))
        return self.view(x, shape, index)

    def affine(self, dtype, columns, count):
        """The first `count` of a bias and a scale."""
        return [self.weight(wide(dtype), [columns]) for _ in range(count)]

    def matmul(self, a, b, affine=0, attributes="", dtype=None):
        operands = [a, b, *self.affine(dtype or a.dtype, b.shape[1], affine)]
        return self.node(
            "matmul", operands, dtype or a.dtype, [*a.shape[:2], b.shape[1]], attributes
        )

    def grouped_matmul(self, x, w, fill, attributes="", dtype=None):
        """`fill` gives the offsets."""
        operands = [x, w, self.input("i32", w.shape[:1], fill)]
        shape = [*x.shape[:2], w.shape[1]]
        return self.node("grouped_matmul", operands, dtype or x.dtype, shape, attributes)

    def grouped_decoding(self, x, groups, columns, fill, stored, group, terms=1):
        """A grouped matmul with quantized weights, as in `decoding`."""
        depth = x.shape[2]
        w = self.quantized_weights(stored, groups, columns, depth)
        scales = self.weight(x.dtype, [groups * columns, depth // group, terms])
        operands = [x, w, scales, self.input("i32", [groups], fill)]
        return self.node("grouped_matmul", operands, "f32", [*x.shape[:2], columns])

    def quantized_weights(self, stored, matrices, columns, depth):
        fill = {"u8": below(256), "i8": among([-128, 127, *range(-9, 9)])}.get(stored, whole)
        return self.weight(stored, [matrices, columns, depth // (1 + (stored == "u8"))], fill)

    def recurrence(self, cell, x, attributes="", weights=None, operand=None):
        """x is [steps, batch, directions, gates]. With the cell `relu`, whole x give one answer."""
        steps, batch, directions, gates = x.shape
        units, parts = gates // GATES[cell], 1 + (cell == "lstm")
        if cell == "relu":
            fill, start = among([1, -1] + [0] * units), whole
        else:
            fill, start = lambda shape: torch.randn(shape) / (2 * math.sqrt(units)), torch.randn
        operands = [
            x,
            (operand or self.weight)(weights or x.dtype, [directions, gates, units], fill),
        ]
        if cell == "gru":
            operands.append(self.weight(wide(x.dtype), [directions, units], torch.randn))
        operands.append((operand or self.input)(x.dtype, [parts, batch, directions, units], start))
        shape = [f"{steps} + {parts - 1}", batch, directions, units]
        return self.node("recurrence", operands, x.dtype, shape, f"cell={cell} {attributes}")

    def gate(self, y):
        """The first half of the columns times the size of the second."""
        shape = [*y.shape[:2], y.shape[2] // 2]
        a, b = (self.view(y, shape, f"i0, i1, i2 + {first}") for first in (0, shape[2]))
        return self.cast(self.map("mul", a, self.map("abs", b)), y.dtype)

    def decoding(self, x, columns, stored, group=0, terms=1):
        """x times quantized weights, with a scale, and perhaps an offset, for each group."""
        depth = x.shape[2]
        w = self.quantized_weights(stored, 1, columns, depth)
        more = [self.weight(x.dtype, [columns, depth // group, terms])] if group else []
        operands = [x, w, *self.affine("f32", columns, 2), *more]
        return self.node("matmul", operands, "f32", [*x.shape[:2], columns])

    def conv(
        self, x, w, stride=1, padding=0, dilation=1, after=None, affine=0, attributes="", dtype=None
    ):
        dtype = dtype or x.dtype
        rank, groups = len(x.shape) - 2, x.shape[-1] // w.shape[-1]
        listed = lambda v: list(v) if isinstance(v, tuple) else [v] * rank
        after = listed(padding if after is None else after)
        stride, padding, dilation = listed(stride), listed(padding), listed(dilation)
        each = zip(x.shape[1:-1], w.shape[1:-1], stride, padding, after, dilation)
        sizes = [f"({n} + {p + q} - {d * (k - 1) + 1})/{s} + 1" for n, k, s, p, q, d in each]
        operands = [x, w, *self.affine(dtype, w.shape[0], affine)]
        window = f"{stride=} {padding=} {dilation=} {groups=} {attributes}"
        return self.node("conv", operands, dtype, [x.shape[0], *sizes, w.shape[0]], window)

    def output(self, *values):
        self.tail += [f"output {x.name}" for x in values]
        return self

    def graph(self):
        return _core.parse("\n".join([*self.head, *self.lines, *self.tail]) + "\n")

    def engine(self, **options):
        options = {"optimization_level": 0, "library_dirs": library_dirs(), **options}
        engine = _core.Engine(self.graph(), target="cuda", **options)
        engine.load([w.to(DEVICE) for w in self.weights])
        return engine

    def arguments(self, sizes):
        concrete = lambda shape: [eval(str(n).replace("/", "//"), {}, sizes) for n in shape]
        return [fill(concrete(shape)).to(DTYPES[dtype]) for dtype, shape, fill in self.inputs]

    def answer(self, number, sizes):
        """Arguments for the call with this number, and the oracle's outputs and inputs after it."""
        key = number, str(sizes)
        if key not in self.answers:
            oracle = _core.Engine(self.graph(), oracle=True)
            oracle.load(self.weights)
            arguments = self.arguments(sizes)
            written = [x.clone() for x in arguments]
            self.answers[key] = arguments, [*oracle(*written), *written]
        return self.answers[key]

    def suits_tensor_cores(self):
        """If not, the families that need them offer nothing. Turing's take no bfloat16 or TF32."""
        return "bf16" in FEATURES or not any(x[0] in ("bf16", "f32") for x in self.inputs)

    def check(self, *calls, exact=True, family=None, **options):
        """Each call gives the symbols' values, and is made twice, with tensors at new addresses."""
        engine = self.engine(**options, tactics=family and [family])
        held = []
        for number, sizes in enumerate(2 * (calls or ({},))):
            arguments, expected = self.answer(number, sizes)
            inputs = [x.to(DEVICE, copy=True) for x in arguments]
            held.append((inputs, engine(*inputs)))
            engine.check()
            actual = [x.cpu() for x in (*held[-1][1], *inputs)]
            actual, expected = (
                [x.float() if x.dtype in FLOAT8 else x for x in xs] for xs in (actual, expected)
            )
            if exact and all(map(torch.equal, actual, expected)):
                assert [x.dtype for x in actual] == [x.dtype for x in expected]
            elif exact:
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
            else:
                assert_same(actual, expected)
        if family and self.suits_tensor_cores():
            tactics = [step["tactic"] for step in engine.profile(*inputs)]
            assert any(name.startswith(family) for name in tactics), tactics
        return engine


def proposed_tactics(case):
    """The name of each tactic of each step, for this GPU."""
    steps = _core.tactics_for(case.graph(), None, library_dirs())
    names = [name for step in steps for name, _ in step]
    if EMULATED and any("attention(" in line for line in case.lines):  # Its cuDNN has none.
        return [name for name in names if "cudnn" not in name]
    return names


def variants(case):
    """One tactic's name for each distinct kernel, with a random choice of its run-time settings."""
    names = proposed_tactics(case)
    random.Random(0).shuffle(names)
    names = [name for name in names if ONLY in name]
    # Each combination of features comes once before any comes twice.
    by_features = {}
    for kernel, name in {name.split("; ")[0]: name for name in names}.items():
        by_features.setdefault(re.sub(r"\d+", "", kernel), []).append(name)
    return [name for turn in itertools.zip_longest(*by_features.values()) for name in turn if name]


def among(values):
    """Draws from `values`."""
    return lambda shape: torch.tensor(values)[torch.randint(len(values), shape)]


def below(limit):
    return lambda shape: torch.randint(limit, shape)


def ascending(most):
    """Offsets of groups, of which about a third are empty. Rows may follow the last."""

    def fill(shape):
        return (torch.randint(most + 1, shape).sort()[0] * (torch.rand(shape) < 0.7)).cummax(0)[0]

    return fill


def two_of_four(shape):
    """With the 2:4 pattern along the last axis."""
    ranks = torch.rand(shape).unflatten(-1, (-1, 4)).argsort(-1).flatten(-2)
    return whole(shape) * (ranks < 2)


def distinct(shape):
    return torch.randperm(math.prod(shape)).reshape(shape)
