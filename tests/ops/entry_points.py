"""Each way to run a model with Kiln, behind the same few methods."""

import copy
import io
import os
import pickle

import torch

import torch_kiln
import torchscript
from runtime import c_api


class Compiled:
    """`torch_kiln.compile`. It has its own copy of the weights, which only a refit changes."""

    follows_writes = False
    refits_state = True
    weight_forms = ("dict", "dict", "prefixed", "pt", "safetensors", "folder")

    def __init__(self, model, x, settings, folder):
        self.model, self.settings, self.folder = model, settings, folder
        self.module = self.compile(model, x)

    def compile(self, model, x):
        return torch_kiln.compile(model, inputs=[x], **self.settings)

    def __call__(self, x):
        return self.module(x)

    def refit(self, weights):
        torch_kiln.refit(self.module, weights)

    def storage_forms(self):
        whole = ("kiln",) * 4 if not self.settings["torch_executed_ops"] else ()
        return *whole, "pickle", "pickle", "deepcopy", "deepcopy", "torchscript", "exported_program"

    def save_and_load(self, form):
        if form == "deepcopy":
            self.module = copy.deepcopy(self.module)
        elif form == "pickle":
            self.module = pickle.loads(pickle.dumps(self.module))
        else:
            torch_kiln.save(self.module, path := self.folder / form, output_format=form)
            loaded = torch_kiln.load(path, device=self.settings["device"])
            self.module = loaded.module() if form == "exported_program" else loaded
        if isinstance(self.module, torch.jit.ScriptModule):
            self.storage_forms = lambda: Scripted.storage_forms(self)


class Exported(Compiled):
    """`dynamo.compile`, which `refit_module_weights` refits."""

    weight_forms = (*Compiled.weight_forms, "program")

    def compile(self, model, x):
        return torch_kiln.dynamo.compile(torch.export.export(model, (x,)), **self.settings)

    def refit(self, weights):
        self.module = torch_kiln.dynamo.refit_module_weights(self.module, weights, in_place=True)


class Scripted(Compiled):
    def compile(self, model, x):
        before = {name: x.clone() for name, x in model.named_buffers()}
        try:
            traced = torchscript.trace(model, x, check_trace=False)
        except ValueError:  # It takes no module that has one parameter under two names.
            return super().compile(model, x)
        model.load_state_dict(before, strict=False)  # Tracing has called it.
        return torch_kiln.ts.compile(traced, [x], **self.settings)

    def storage_forms(self):
        return "torchscript", *(() if self.settings["torch_executed_ops"] else ("kiln",))


class Library(Compiled):
    """libkiln, on the file of a compiled module. That module is kept in step, to be saved again."""

    refits_state = False  # Each context has its own.
    weight_forms = ("dict", "dict", "prefixed", "safetensors", "folder")

    def __init__(self, model, x, settings, folder):
        super().__init__(model, x, settings | {"torch_executed_ops": set()}, folder)
        self.engine = None
        self.save_and_load("kiln")

    def __call__(self, x):
        self.module(x)
        return self.engine.run(self.context, [x.cpu()])[0].to(x.device)

    def refit(self, weights):
        if isinstance(weights, dict):
            self.engine.refit({name: x.cpu() for name, x in weights.items()})
        else:
            self.engine.call("refit_file", self.engine.handle, os.fsencode(weights))
        super().refit(weights)

    def storage_forms(self):
        return ("kiln",)

    def save_and_load(self, form):
        self.close()
        torch_kiln.save(self.module, path := self.folder / "model.kiln")
        self.engine = c_api.Engine(path, self.settings["device"])
        self.context = self.engine.context()

    def close(self):
        if self.engine:
            self.engine.library.kiln_context_free(self.context)
            self.engine.library.kiln_engine_free(self.engine.handle)
            self.engine = None


class Backend(Compiled):
    """`torch.compile`. It uses the model's own weights, so `load_state_dict` is its refit."""

    follows_writes = True

    def compile(self, model, x):
        torch._dynamo.reset()
        return self.wrapped(model)

    def wrapped(self, model):
        options = self.settings | {"pass_through_build_failures": True}
        return torch.compile(model, backend="kiln", fullgraph=True, options=options)

    def storage_forms(self):
        return ("torch.save",)

    def save_and_load(self, form):
        torch.save(self.model, file := io.BytesIO())
        self.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self.module = self.wrapped(self.model)


class Mutable(Backend):
    def compile(self, model, x):
        return torch_kiln.MutableTorchTensorRTModule(model, **self.settings)

    def save_and_load(self, form):
        torch_kiln.MutableTorchTensorRTModule.save(self.module, path := self.folder / "mutable")
        self.module = torch_kiln.MutableTorchTensorRTModule.load(path)
        self.model = self.module.original_model


class Accelerated(Backend):
    """`hf.accelerate`, which takes any model of diffusers."""

    def compile(self, model, x):
        from diffusers import ModelMixin

        class Holder(ModelMixin):
            def forward(self, x):
                return self.model(x)

        holder = Holder()
        holder.model = model
        is_whole = not self.settings["torch_executed_ops"]
        strictly = dict(pass_through_build_failures=True, require_full_compilation=is_whole)
        return torch_kiln.hf.accelerate(holder, **self.settings, **strictly)

    def wrapped(self, model):
        return self.compile(model, None)


ENTRY_POINTS = [Compiled, Exported, Scripted, Library, Backend, Mutable, Accelerated]
