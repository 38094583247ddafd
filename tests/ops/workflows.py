"""Takes random models through random calls, refits, writes, saves and loads, beside eager."""

import random
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from comparing import relative_error

from .entry_points import ENTRY_POINTS, Library
from .fuzzing import Tally
from .packing import first_line, quietly
from .programs import memory_of
from .weighted import Model

SEQUENCES_PER_TASK = len(ENTRY_POINTS)
# A stale weight of these small models gives an error of 0.1 or more.
LIMITS = {torch.float32: 1e-4, torch.float16: 1e-2}


def _in_inference_mode(weight, alias, value):
    with torch.inference_mode():
        weight.copy_(value)


WRITES = {
    "in place": lambda weight, alias, value: weight.copy_(value),
    "through .data": lambda weight, alias, value: weight.data.copy_(value),
    "through an alias": lambda weight, alias, value: alias.copy_(value),
    "in inference mode": _in_inference_mode,
    "by assigning .data": lambda weight, alias, value: setattr(weight, "data", value.clone()),
}


def _tensors(model):
    return model.state_dict(keep_vars=True)


def _aliases(model):
    """Tensors in the weights' memory, whose writes PyTorch does not record for the weights."""
    return {name: x.new_empty(0).set_(x.detach()) for name, x in _tensors(model).items()}


def _is_state(name):
    return name.endswith(".state")


class Sequence:
    """One model on one entry point. `eager` is a twin that goes through the same steps."""

    def __init__(self, seed, device, folder):
        self.seed, self.device, self.folder = seed, device, folder
        self.choices = random.Random(f"steps {seed}")
        self.dtype = self.choices.choice([torch.float32, torch.float32, torch.float16])
        self.rows = self.choices.choice([1, 3, 40])
        self.entry_point = ENTRY_POINTS[seed % len(ENTRY_POINTS)]
        self.is_inference = self.choices.random() < 0.15
        self.left = self.choices.choice([set(), set(), {"aten.tanh"}, {"aten.linear"}])
        self.log = [
            f"seed {seed}: {self.entry_point.__name__}, {self.dtype}, {self.rows} rows, "
            f"{'in inference mode, ' * self.is_inference}left to PyTorch: {sorted(self.left)}"
        ]

    def run(self):
        torch.manual_seed(self.seed)
        with torch.inference_mode() if self.is_inference else torch.no_grad():
            self.eager, model = (Model(self.seed, 0, self.device, self.dtype) for _ in range(2))
            self.log.append(str(model))
            self.aliases = _aliases(model), _aliases(self.eager)
            settings = {"device": self.device, "torch_executed_ops": self.left, "min_block_size": 1}
            settings |= {"disable_tf32": True, "optimization_level": 0}
            self.subject = self.entry_point(model, self.input(), settings, self.folder)
            steps = [self.call, self.refit, self.write, self.save_and_load, self.bad_refit]
            try:
                for step in self.choices.choices(steps, [2, 4, 4, 1.5, 0.5], k=6):
                    step()
                    # Some steps must follow each other with no call between them.
                    if self.choices.random() < 0.7:
                        self.call()
                self.call()
            finally:
                if isinstance(self.subject, Library):
                    self.subject.close()

    def input(self):
        return torch.randn(self.rows, self.eager.width).to(self.device, self.dtype)

    def other_model(self):
        return Model(self.seed, self.choices.randrange(1, 1 << 30), self.device, self.dtype)

    def call(self):
        self.log.append("call")
        actual, expected = self.subject(x := self.input()), self.eager(x)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        error = relative_error(actual, expected)
        assert error < LIMITS[self.dtype], f"the error is {error:.2g}"

    def write(self):
        """An entry point that has copied the weights must not notice."""
        follows = self.subject.follows_writes
        values = self.other_model().state_dict()
        name = self.choices.choice([name for name in values if follows or not _is_state(name)])
        how = self.choices.choice(list(WRITES)[: None if follows else -1])
        self.log.append(f"write {name} {how}")
        models = [self.subject.model, self.eager][: 1 + follows]
        for model, aliases in zip(models, self.aliases):
            WRITES[how](_tensors(model)[name], aliases[name], values[name])

    def refit(self):
        # The subject's own model brings the writes that it has had.
        is_own = not self.subject.follows_writes and self.choices.random() < 0.3
        source = self.subject.model if is_own else self.other_model()
        form = self.choices.choice(self.subject.weight_forms)
        weights = source.state_dict() if form == "program" else self.some_of(source)
        copies = lambda: {name: x.clone() for name, x in weights.items()}
        if self.subject.follows_writes:
            assign = self.choices.random() < 0.2
            self.log.append(f"load_state_dict of {list(weights)}, assign={assign}")
            for model in self.subject.model, self.eager:
                model.load_state_dict(copies(), strict=False, assign=assign)
            return
        self.log.append(f"refit {list(weights)} as {form}, from {'its' if is_own else 'a'} model")
        self.eager.load_state_dict(copies(), strict=False)
        is_program = form == "program"
        given = torch.export.export(source, (self.input(),)) if is_program else weights
        self.subject.refit(given if is_program else self.in_form(given, form))

    def some_of(self, model):
        """All of its weights or a part. Of those that share memory, all come or none."""
        tensors, share = _tensors(model), self.choices.choice([0.2, 0.5, 1])
        names = [name for name in tensors if self.subject.refits_state or not _is_state(name)]
        chosen = [name for name in names if self.choices.random() < share] or names[-1:]
        for name in list(chosen):
            sharing = [x for x in names if memory_of(tensors[x]) == memory_of(tensors[name])]
            is_one_tensor = all(tensors[x] is tensors[name] for x in sharing)
            chosen += [] if is_one_tensor else sharing
        return {name: tensors[name].detach() for name in names if name in chosen}

    def in_form(self, weights, form):
        if form == "prefixed":
            prefix = self.choices.choice(["module.", "_orig_mod.", "_orig_mod.module."])
            return {prefix + name: x for name, x in weights.items()}
        if form == "dict":
            return weights
        path = Path(tempfile.mkdtemp(dir=self.folder), "weights")
        if form == "pt":
            torch.save(weights, path)
            return path
        dense = [(name, x.contiguous().clone()) for name, x in weights.items()]
        shards = [dense] if form == "safetensors" else [dense[::2], dense[1::2]]
        for k, shard in enumerate(shards):
            safetensors.torch.save_file(dict(shard), f"{path}{k}.safetensors")
        return Path(f"{path}0.safetensors") if form == "safetensors" else path.parent

    def bad_refit(self):
        if self.subject.follows_writes:
            return
        weights = self.some_of(self.other_model())
        name = self.choices.choice([x for x in _tensors(self.eager) if x.endswith(".bias")])
        self.log.append(f"refit {list(weights)} with a wrong shape for {name}")
        try:
            self.subject.refit(weights | {name: torch.ones(7, 7)})
        except RuntimeError as error:
            assert "(7, 7)" in str(error), error
        else:
            raise AssertionError("the refit was accepted")

    def save_and_load(self):
        form = self.choices.choice(self.subject.storage_forms())
        self.log.append(f"save and load as {form}")
        self.subject.save_and_load(form)
        if self.subject.follows_writes:  # The model is a new one.
            self.aliases = _aliases(self.subject.model), _aliases(self.eager)


def fuzz(seeds, device):
    tally = Tally()
    for seed in seeds:
        with quietly(), tempfile.TemporaryDirectory() as folder:
            sequence = Sequence(seed, device, Path(folder))
            try:
                sequence.run()
            except Exception as error:
                tally.failures.append(("\n".join(sequence.log), first_line(error)))
        tally.counts.update(sequences=1, calls=sequence.log.count("call"))
    return tally
