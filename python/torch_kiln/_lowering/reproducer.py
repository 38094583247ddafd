"""Writes a program that repeats a fault in the lowering, for a bug report."""

from __future__ import annotations

import textwrap

from torch import fx

from .._graph.signature import Example


def lowering_script(gm: fx.GraphModule) -> str:
    """A program that compiles the same calls, with every weight as an input."""
    inputs = []
    for node in gm.graph.find_nodes(op="placeholder"):
        example = Example.of(node.meta["val"])
        most = tuple(n * (1 + (axis in example.varying)) for axis, n in enumerate(example.sizes))
        shapes = f"min_shape={example.sizes}, opt_shape={example.sizes}, max_shape={most}"
        described = f"Input({shapes}, dtype={example.dtype})" if example.dtype else example.sizes[0]
        inputs.append(f"    {described},\n")
    forward = textwrap.indent(gm.graph.python_code("self").src, "    ")
    return (
        "from math import inf, nan\nimport math, torch\nfrom torch import device\n"
        "from torch_kiln import Input, compile\n\n"
        f"class Model(torch.nn.Module):\n{forward}\n"
        f"compile(Model(), device='cpu', inputs=[\n{''.join(inputs)}])\n"
    )
