"""Compiles OpInfo samples, many to an engine, and judges the results against eager."""

import dataclasses
import enum
import itertools
import random
import re

import torch
from torch.export import Dim
from torch.utils._pytree import tree_map_only

import torch_kiln
from comparing import assert_same

from .packing import Pack, compile_pack, first_line, quietly
from .samples import samples

SAMPLES_PER_ENGINE = 40
# Results of these are whatever the memory held. For attention, that is the seed of its dropout.
UNINITIALIZED = re.compile(r"(new_)?empty(_.*)?|torch.ops.aten._efficient_attention_forward")
# Among equal values these may name any, so their positions are judged by what they point at.
ANY_POSITION = {"topk", "kthvalue", "median", "nanmedian", "mode", "sort"}
# Repeating their rows makes inputs for which the result is not defined.
STRUCTURED = {
    "linalg.cholesky_ex",
    "lu",
    "lu_unpack",
    "nn.functional.embedding_bag",
    "searchsorted",
}


class Status(enum.IntEnum):
    """What became of a sample. An entry has the worst status of its samples."""

    MATCHES = 0
    UNSPECIFIED = 1  # Compiles. The values are random or undefined, so only types are compared.
    FALLS_BACK = 2
    REFUSED = 3
    NOT_EXPORTED = 4
    WRONG = 5  # Another result than eager's, or an error that Kiln did not mean to raise.


@dataclasses.dataclass(frozen=True)
class Verdict:
    entry: str
    dtype: str
    status: Status
    reason: str = ""
    sample: str = ""


@dataclasses.dataclass(frozen=True)
class Options:
    device: str = "cpu"
    # How many samples to take in each dtype. None takes all.
    most: tuple[tuple[str, int | None], ...] = (("float32", None),)
    dynamic: bool = False
    seed: int = 0


def _without_positions(sample, results):
    """Replaces the positions that `sample` gives by the values that they point at."""
    if sample.entry == "argsort" and not sample.keywords.get("stable"):
        positions, x = results
        axis = sample.keywords.get("dim", -1)
        return [positions.sort(axis)[0], x.gather(axis, positions), x]
    if sample.entry not in ANY_POSITION or len(results) < 3 or results[-1].numel() == 0:
        return results
    values, positions, x = results
    for axis in range(x.dim()):
        index = positions if positions.dim() == x.dim() else positions.unsqueeze(axis)
        others_agree = all(
            a == b for k, (a, b) in enumerate(zip(index.shape, x.shape)) if k != axis
        )
        if others_agree and (index.numel() == 0 or 0 <= index.min() <= index.max() < x.size(axis)):
            found = x.gather(axis, index).reshape(values.shape)
            if ((found == values) | (found.isnan() & values.isnan())).all():
                return [values, found, x]
    return results


def _compare(sample, actual):
    """Raises unless `actual` is eager's result, or what eager gives in float64."""
    expected = sample.eager()
    if sample.is_random or UNINITIALIZED.fullmatch(sample.entry):
        kinds = tree_map_only(torch.Tensor, lambda x: (x.dtype, x.shape), (actual, expected))
        assert kinds[0] == kinds[1]
        return Status.UNSPECIFIED
    actual, expected = tree_map_only(torch.Tensor, torch.Tensor.to_dense, (actual, expected))
    actual, expected = (_without_positions(sample, each) for each in (actual, expected))
    try:
        assert_same(actual, expected)
    except AssertionError as mismatch:
        try:
            exact = _without_positions(sample, sample.in_double().eager())
            assert_same(actual, [x.to(like.dtype) for x, like in zip(exact, expected)])
        except Exception:
            raise mismatch from None
    return Status.MATCHES


def _resized(sample, examples, seed):
    """`sample` at other values of its symbolic sizes, if eager takes those."""
    if sample.entry in STRUCTURED:
        return None
    chooser = random.Random(f"{seed} {sample.text}")
    values = {}

    def resize(x, example):
        for axis, size in enumerate(example.shape):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                for symbol in sorted(size.node.expr.free_symbols, key=str):
                    traced = int(size.node.shape_env.backed_var_to_val[symbol])
                    values.setdefault(symbol, chooser.choice([1, 2, traced + 1, 2 * traced + 3]))
                length = max(int(size.node.expr.xreplace(values)), 0)
                x = x.index_select(axis, torch.arange(length, device=x.device) % x.size(axis))
        return x

    tensors = list(map(resize, sample.tensors, examples))
    text = f"{sample.text} at {[list(x.shape) for x in tensors]}"
    other = dataclasses.replace(sample, tensors=tensors, text=text)
    try:
        other.eager()
    except Exception:
        return None
    return other


def _call(compiled, members, judged=slice(None)):
    inputs = [sample.copies() for sample in members]
    results = compiled(inputs)
    for sample, outputs, tensors in list(zip(members, results, inputs))[judged]:
        try:
            yield sample, _compare(sample, list(outputs) + tensors), ""
        except Exception as error:
            yield sample, Status.WRONG, first_line(error)


def _at_other_sizes(compiled, program, members, seed):
    """Resizes one sample at a time. The engine may refuse the sizes, but not get them wrong."""
    names = program.graph_signature.user_inputs
    nodes = program.graph.find_nodes(op="placeholder")
    flat = (node.meta["val"] for node in nodes if node.name in names)
    for k, sample in enumerate(members):
        examples = list(itertools.islice(flat, len(sample.tensors)))
        for other in filter(None, (_resized(sample, examples, seed + n) for n in range(3))):
            try:
                yield from _call(
                    compiled, [*members[:k], other, *members[k + 1 :]], slice(k, k + 1)
                )
            except torch_kiln.InputError as error:
                yield other, Status.REFUSED, first_line(error)


def _export(members, options):
    inputs = [sample.copies() for sample in members]
    shapes = [[dict.fromkeys(range(x.dim()), Dim.AUTO) for x in each] for each in inputs]
    pack = Pack([sample.function for sample in members])
    return torch.export.export(
        pack, (inputs,), dynamic_shapes=(shapes,) if options.dynamic and any(inputs) else None
    )


def _fallback_of(compiled):
    """The first op that runs in PyTorch, with the reason."""
    line = compiled._interface.fallbacks.strip().partition("\n")[0]
    return re.sub(r" at \S+:\d+| \(\d+ times\)", "", line)


def _judge_pack(members, options):
    """Yields (sample, status, reason). A pack that fails is halved until the cause stands alone."""
    names = list(dict.fromkeys(sample.entry for sample in members))
    status = Status.NOT_EXPORTED
    try:
        program = _export(members, options)
        status = Status.WRONG
        is_mixed = len({(sample.entry, sample.dtype) for sample in members}) > 1
        compiled = compile_pack(program, options.device, require_full_compilation=is_mixed)
        results = list(_call(compiled, members))
        if options.dynamic:
            results += _at_other_sizes(compiled, program, members, options.seed)
    except Exception as error:
        if len(members) == 1:
            is_meant = status == Status.WRONG and isinstance(error, torch_kiln.Unsupported)
            yield members[0], Status.REFUSED if is_meant else status, first_line(error)
            return
        groups = [list(g) for _, g in itertools.groupby(members, lambda s: (s.entry, s.dtype))]
        if len(names) > 1:
            cut = [sample.entry for sample in members].index(names[len(names) // 2])
            groups = [members[:cut], members[cut:]]
        elif len(groups) == 1:
            groups = [members[: len(members) // 2], members[len(members) // 2 :]]
        for group in groups:
            yield from _judge_pack(group, options)
        return
    fallback = _fallback_of(compiled)
    for sample, status, reason in results:
        fell_back = fallback and status < Status.FALLS_BACK
        yield (sample, Status.FALLS_BACK, fallback) if fell_back else (sample, status, reason)


def judge(names, options):
    """A verdict for each sample of these entries."""
    with quietly():
        members = [
            sample
            for name in names
            for dtype, most in options.most
            for sample in samples(name, dtype, options.device, most, options.seed)
        ]
        return [
            Verdict(sample.entry, sample.dtype, status, reason, sample.text)
            for start in range(0, len(members), SAMPLES_PER_ENGINE)
            for sample, status, reason in _judge_pack(
                members[start : start + SAMPLES_PER_ENGINE], options
            )
        ]
