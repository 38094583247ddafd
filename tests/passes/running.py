"""Runs a graph that is given in its text form."""

from torch_kiln import _core
from torch_kiln._runtime.engine import library_dirs
from torch_kiln.runtime import checked_calls


class Running:
    def __init__(self, text, device, *weights, **options):
        target = "host" if device == "cpu" else "cuda"
        options = {"optimization_level": 0, "library_dirs": library_dirs()} | options
        self.device = device
        self.engine = _core.Engine(_core.parse(text), target=target, **options)
        self.engine.load([w.to(device) for w in weights])

    def __call__(self, *inputs):
        with checked_calls():
            outputs = self.engine(*(x.to(self.device) for x in inputs))
        return [x if isinstance(x, int) else x.cpu() for x in outputs]
