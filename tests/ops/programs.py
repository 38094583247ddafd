"""Random PyTorch programs, as lines of source that eager can run at every one of their sizes."""

import dataclasses
import functools
import itertools
import random
import re

import torch
import torch.nn.functional as F

FLOATS = ("float32", "float32", "float32", "float16", "bfloat16", "float64")
DTYPES = (*FLOATS, "int64", "int32", "bool")
LARGEST_VALUE, MOST_ELEMENTS = 200, 20_000

# In a template, {x} is a value, {y} and {z} are values that broadcast with it, and {w} is any.
# {d} and {e} are axes of x, {k} is a small count, {n} a small number, and {s} a slice.
VIEWS = (
    *("{x}.transpose({d}, {e})", "{x}.movedim({d}, {e})", "{x}.unsqueeze({d})", "{x}[{s}]"),
    *("{x}[..., {s}]", "{x}[:, {s}]", "{x}.select({d}, -1)", "{x}.select({d}, 0)"),
    *("{x}.flatten({d})", "{x}.reshape(-1)", "{x}.reshape(-1, {k})", "{x}.view({x}.shape[0], -1)"),
    *("{x}.unflatten({d}, ({k}, -1))", "{x}.diagonal({k} - 2, {d}, {e})", "{x}.contiguous()"),
    *("{x}.unfold({d}, 2, {k})", "{x}.chunk(2, {d})[-1]", "{x}[None].expand({k}, *{x}.shape)"),
    *("{x}.narrow({d}, 0, ({x}.shape[{d}] + 1) // 2)", "{x}.expand_as({y})", "{x}.clone()"),
    *("{x}.flip({d})", "{x}.roll({k}, {d})", "{x}.repeat_interleave({k}, {d})", "{x}.tile({k})"),
    *("torch.cat([{x}, {y}], {d})", "torch.stack([{x}, {y}], {d})", "F.pad({x}, ({k}, 1))"),
    *("F.pad({x}, (1, {k}), mode='replicate')", "{x}.triu({k} - 2)"),
)
ARITHMETIC = (
    *("{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {n}", "{n} - {x}", "-{x}", "{x}.abs()"),
    *("{x}.relu()", "torch.maximum({x}, {y})", "{x}.clamp(-1, {k})", "{x}.to(torch.{dtype})"),
    *("{x} + {x}.shape[{d}]", "{x} + torch.arange({x}.shape[-1], device={x}.device)"),
    *("{x}.amax({d}, {flag})", "{x}.amin()", "{x} & {y}", "~{x}"),
)
# These may differ from eager in the last place.
ROUNDING = (
    *("{x}.tanh()", "{x}.sigmoid()", "F.gelu({x})", "F.silu({x})", "{x} / ({y}.abs() + 1)"),
    *("{x}.sum({d}, {flag})", "{x}.sum()", "{x}.mean(({d}, {e}), {flag})", "{x}.cumsum({d})"),
    *("{x}.softmax({d})", "{x}.logsumexp({d}, {flag})", "{x} - {x}.mean({d}, True)"),
    *("F.layer_norm({x}, {x}.shape[-1:], eps=1.0)", "{x}.var({d}, correction=0)"),
)
# On a GPU, eager has these only for floats.
CONTRACTIONS = (
    *("{x} @ {w}", "{x} @ {y}.mT", "{x}.mT @ {y}", "F.linear({x}, {w})", "{x} @ {w}.mT"),
    *("F.avg_pool1d({x}, 3, {k}, 1)", "F.conv1d({x}, {w}, padding={k})"),
    "F.scaled_dot_product_attention({x}.tanh(), {y}.tanh(), {y})",
)
# These turn a difference in the last place into another answer, so their operands are exact.
STEPS = (
    *("{x} > {y}", "{x} == {y}", "{x} <= {n}", "torch.where({x} > 0, {y}, {z})", "{x}.floor()"),
    *("{x}.argmax({d}, {flag})", "{x} // {k}", "{x} % {k}", "{x}.any({d})", "{x}.long()"),
    *("{y}.masked_fill({x} < 0, {n})", "{x}.sort(dim={d}, stable=True)[{flag}]"),
    "{x}.gather({d}, {y}.long() % {x}.shape[{d}])",
    "{x}.index_select({d}, {w}.flatten()[:5].long() % {x}.shape[{d}])",
    "{x}[{w}.long() % {x}.shape[0]]",
)
WRITES = (
    *("{x}.add_({y})", "{x}.mul_({n})", "{x}.copy_({y})", "{x}.fill_({k})", "{x}.relu_()"),
    *("{x}[{s}].sub_({k})", "{x}[..., {s}].neg_()", "{x}.select({d}, 0).zero_()"),
    *("{x}.clamp_(max={k})", "{x}.copy_({x}.flip({d}))", "{x}.reshape(-1)[{s}].add_({k})"),
)
STEP_WRITES = (
    "{x}.masked_fill_({y} > 0, {k})",
    "{x}.index_fill_({d}, {w}.flatten()[:2].long() % {x}.shape[{d}], {k})",
)
KINDS = (VIEWS, VIEWS, ARITHMETIC, ARITHMETIC, ROUNDING, CONTRACTIONS, STEPS, WRITES + STEP_WRITES)
# The host waits for these. Their operands are exact too.
FROM_DATA = (
    *("{x}[{x} > {n}]", "{x}[{x}.flatten(1).amax(1) > {n}]", "{x}[..., {w}.flatten() > 0]"),
    *("({x} > 0).nonzero()", "{x}.unique()", "{x}[: ({w} > 0).sum().item()]"),
    *("{x}[({w} > {n}).sum().item() % 2 :]", "{x} * {w}.flatten()[0].float().item()"),
    "either({w}.flatten()[0] > 0, lambda t: t * 2, lambda t: t.abs() * 1, {x})",
    "repeated(({w} > 0).sum() % 3, lambda t: t.flip({d}) + t, {x})",
)
JOINS = ("torch.cat([{x}.flatten(), {w}.flatten()])", "torch.cat([{w}, {x}, {y}], {d})")
KINDS_FROM_DATA = (*KINDS, FROM_DATA, FROM_DATA, JOINS)
SLICES = ("1:", ":-1", "::2", "1::3", "-2:", ":3", "1:4")


def names_in(source):
    return list(dict.fromkeys(re.findall(r"\bv\d+\b", source)))


def either(condition, yes, no, x):
    if torch.compiler.is_exporting():
        return torch.cond(
            condition, lambda t: yes(t.contiguous()), lambda t: no(t.contiguous()), (x,)
        )
    return (yes if condition else no)(x.contiguous())


def repeated(count, step, x):
    state = count.clone(), x.clone(memory_format=torch.contiguous_format)
    if torch.compiler.is_exporting():
        return torch.while_loop(lambda n, _: n > 0, lambda n, t: (n - 1, step(t)), state)[1]
    return functools.reduce(lambda t, _: step(t), range(count), state[1])


def _is_modest(x):
    return x.dim() <= 5 and x.numel() <= MOST_ELEMENTS and (x.double().abs() <= LARGEST_VALUE).all()


def evaluate(expression, values):
    return eval(
        expression, {"torch": torch, "F": F, "either": either, "repeated": repeated}, values
    )


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    # (name, dtype, sizes, whether its axes lie in memory in reverse). A size may be "a" or "b".
    inputs: tuple
    # The values of a and b in each call. The first is traced.
    calls: tuple
    lines: tuple  # (name, expression)
    outputs: tuple

    def tensors(self, call, device):
        """Multiples of a quarter, so that comparisons meet ties."""
        generator = torch.Generator().manual_seed(self.seed + call)
        tensors = []
        for _, dtype, sizes, is_reversed in self.inputs:
            shape = [self.calls[call].get(size, size) for size in sizes]
            x = torch.randint(-8, 9, shape[::-1] if is_reversed else shape, generator=generator)
            x = x > 0 if dtype == "bool" else x / 4 if dtype in FLOATS else x
            x = x.to(device, getattr(torch, dtype))
            tensors.append(x.permute(*reversed(range(x.dim()))) if is_reversed else x)
        return tensors

    def bind(self, tensors):
        return {name: x for (name, *_), x in zip(self.inputs, tensors)}

    def __call__(self, *tensors):
        values = self.bind(tensors)
        for name, expression in self.lines:
            values[name] = evaluate(expression, values)
        return [values[name] for name in self.outputs]

    def __str__(self):
        inputs = [
            f"# {name}: {dtype}{list(sizes)}{', axes reversed in memory' if is_reversed else ''}"
            for name, dtype, sizes, is_reversed in self.inputs
        ]
        lines = [f"{name} = {expression}" for name, expression in self.lines]
        heading = f"# seed {self.seed}, sizes {list(self.calls)}"
        return "\n".join([heading, *inputs, *lines, f"return {', '.join(self.outputs)}"])


def memory_of(x):
    return x.untyped_storage().data_ptr()


def _overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return places.unique().numel() < x.numel()


class _Writer:
    """Adds lines that eager runs at all sizes, to results of one rank and of modest values."""

    def __init__(self, program, chooser):
        self.program, self.chooser = program, chooser
        self.rounded = set()
        self._replay()

    def _replay(self):
        self.runs = []
        for call in range(len(self.program.calls)):
            values = self.program.bind(self.program.tensors(call, "cpu"))
            for name, expression in self.program.lines:
                values[name] = evaluate(expression, values)
            self.runs.append(values)

    def _sharing(self, name):
        return {
            other
            for values in self.runs
            for other, x in values.items()
            if memory_of(x) == memory_of(values[name])
        }

    def _fill(self, template, names):
        choose, values = self.chooser.choice, self.runs[0]
        x = choose(names[-3:] if self.chooser.random() < 0.6 else names)
        shape = values[x].shape
        fitting = [
            name
            for name in names
            if all(
                1 in pair or len(set(pair)) == 1
                for pair in zip(shape[::-1], values[name].shape[::-1])
            )
        ]
        axes = range(max(len(shape), 1))
        return template.format(
            **dict(x=x, y=choose(fitting), z=choose(fitting), w=choose(names), d=choose(axes)),
            **dict(e=choose(axes), k=choose((1, 2, 3)), n=choose((0.5, -1.5, 2, 3))),
            **dict(s=choose(SLICES), flag=choose((True, False)), dtype=choose(DTYPES)),
        )

    def _is_defined_write(self, expression):
        target, *others = names_in(expression)
        if re.fullmatch(rf"{target}\.\w+\({target}\)", expression):
            return False
        if any(_overlaps_itself(values[target]) for values in self.runs):
            return False
        return self._sharing(target).isdisjoint(others)

    def try_line(self, template):
        is_write = template in WRITES + STEP_WRITES
        # A conversion or a copy may truncate.
        is_step = template in STEPS + STEP_WRITES + FROM_DATA or re.search(
            r"\.to\(|copy_", template
        )
        names = [name for name in self.runs[0] if not (is_step and name in self.rounded)]
        expression = self._fill(template, names) if names else ""
        if not names or (is_write and not self._is_defined_write(expression)):
            return False
        try:
            # Later runs have larger sizes, at which an unfit result may take all memory.
            each = (evaluate(expression, values) for values in self.runs)
            results = list(itertools.takewhile(_is_modest, each))
            is_fit = len(results) == len(self.runs) and len({x.dim() for x in results}) == 1
        except (RuntimeError, IndexError, TypeError, ValueError):
            is_fit = False
        if is_fit and template in CONTRACTIONS:
            is_fit = results[0].is_floating_point()
        if not is_fit or results[0].numel() == 0:
            if is_write:
                self._replay()
            return False
        name = f"v{len(self.runs[0])}"
        for values, x in zip(self.runs, results):
            values[name] = x
        is_rounded = template in ROUNDING + CONTRACTIONS or not self.rounded.isdisjoint(
            names_in(expression)
        )
        if is_rounded and results[0].is_floating_point():
            self.rounded |= self._sharing(name)
        lines = (*self.program.lines, (name, expression))
        self.program = dataclasses.replace(self.program, lines=lines)
        return True


def generate(seed, from_data=False):
    chooser = random.Random(seed)
    calls = ({},)
    if chooser.random() < 0.4:
        calls = (
            {"a": 5, "b": 7},
            *({s: chooser.choice(n) for s in "ab"} for n in ((1, 2, 6), (4, 9, 33))),
        )
    pool = chooser.choices((1, 2, 3, 4, 6, 8, 16, 35), k=3) + list(calls[0])
    usual = chooser.choice(DTYPES)
    inputs = []
    for k in range(chooser.randint(1, 3)):
        sizes = tuple(chooser.choices(pool, k=chooser.choice((0, 1, 2, 2, 3, 3, 4))))[-4:]
        sizes = sizes[1:] if sizes.count(35) + sizes.count(16) > 2 else sizes
        dtype = usual if chooser.random() < 0.7 else chooser.choice(DTYPES)
        inputs.append((f"v{k}", dtype, sizes, len(sizes) > 1 and chooser.random() < 0.2))
    writer = _Writer(Program(seed, tuple(inputs), calls, (), ()), chooser)
    for _ in range(chooser.randint(3, 16)):
        templates = chooser.choice(KINDS_FROM_DATA if from_data else KINDS)
        any(writer.try_line(template) for template in chooser.choices(templates, k=4) for _ in "12")
    program = writer.program
    used = {name for _, expression in program.lines for name in names_in(expression)}
    outputs = [name for name in writer.runs[0] if name not in used or chooser.random() < 0.15]
    return dataclasses.replace(program, outputs=tuple(outputs))


def simpler(program):
    """Programs with one thing less. Eager may not run them."""
    if len(program.calls) > 1:
        for k in range(1, len(program.calls)):
            yield dataclasses.replace(program, calls=program.calls[:k] + program.calls[k + 1 :])
    for name in program.outputs if len(program.outputs) > 1 else ():
        yield dataclasses.replace(program, outputs=tuple(x for x in program.outputs if x != name))
    for name, expression in reversed(program.lines):
        for stand_in in names_in(expression):
            pattern = rf"\b{name}\b"
            lines = [(n, re.sub(pattern, stand_in, e)) for n, e in program.lines if n != name]
            outputs = [stand_in if output == name else output for output in program.outputs]
            yield dataclasses.replace(program, lines=tuple(lines), outputs=tuple(outputs))
    used = names_in(" ".join([*program.outputs, *(e for _, e in program.lines)]))
    if any(name not in used for name, *_ in program.inputs):
        yield dataclasses.replace(program, inputs=tuple(x for x in program.inputs if x[0] in used))
