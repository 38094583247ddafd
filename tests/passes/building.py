"""Compiles a small model, and shows what the passes and the planner made of it."""

import re

import torch

import torch_kiln
from comparing import Function, assert_same
from torch_kiln import _core
from torch_kiln._runtime.engine import open_program


class Built:
    def __init__(self, model, *args, device="cpu", dtype=None, inputs=None, **settings):
        if not isinstance(model, torch.nn.Module):
            model = Function(model)
        self.device, self.dtype = device, dtype
        self.model = model.eval().requires_grad_(False).to(device, dtype)
        self.args = self.moved(args)
        settings = {"require_full_compilation": True, "disable_tf32": True} | settings
        self.compiled = torch_kiln.compile(
            self.model, inputs=inputs or self.args, device=device, optimization_level=0, **settings
        )
        module = self.compiled._run_on_acc_0
        self.lowered = open_program(module.program).graph.text()
        self.listing = module.engine.listing()
        # One word for each step of a call: loop, matmul, conv, attention or scan.
        self.steps = re.findall(r"^run (\w+)", self.listing, re.MULTILINE)

    def moved(self, args):
        return [x.to(self.device, self.dtype if x.is_floating_point() else None) for x in args]

    def agrees(self, *args):
        """Asserts that eager gives the same on these arguments, by default the examples."""
        args = self.moved(args) or self.args
        assert_same(self.compiled(*args), self.model(*args))
        return self

    def plan(self):
        """The steps and the memory of a call, as they are planned for a large GPU."""
        return _core.text.plan(self.lowered)

    def waves(self):
        """The kinds of the steps that run side by side, joined by '+'."""
        kinds = (" +"[s["overtakes"]] + s["title"].split()[0] for s in self.plan()["steps"])
        return "".join(kinds).split()

    def nodes(self, op, **options):
        """The optimized graph's lines for one op."""
        text = _core.text.optimize(self.lowered, **options)
        return [re.sub(r" origin=.*", "", x) for x in text.splitlines() if f" = {op}(" in x]
