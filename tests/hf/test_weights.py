"""An accelerated model's parameters stay its own, and its engines follow every write to them."""

import copy
import gc
import io
import weakref

import peft
import pytest
import torch
import transformers as tf

import torch_kiln
from comparing import assert_same, relative_error
from hf.models import accelerated, assert_generates_alike, programs, prompts, tiny


def bytes_held(model):
    """By the model's parameters and by its engines' prepared weights."""
    tensors = [*model.parameters(), *model._kiln[0]._pool.values()]
    return sum({x.data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


@pytest.fixture
def warm(llamas):
    """The shared models, after a call. Their weights are put back afterwards."""
    model, fast = llamas
    before, arguments = copy.deepcopy(model.state_dict()), prompts(model, [6, 2])
    assert_generates_alike(fast, model, **arguments)
    built = programs(fast)
    yield model, fast, arguments
    assert programs(fast) == built
    for each in llamas:
        each.load_state_dict(before)


def test_parameters_hold_their_values(warm):
    model, fast, _ = warm
    assert {type(x) for x in fast.parameters()} == {torch.nn.Parameter}
    for ours, theirs in zip(fast.parameters(), model.parameters()):
        assert torch.equal(torch.vmap(torch.clone)(ours), theirs)
    assert bytes_held(fast) < 2 * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize("has_room", [True, False])
def test_only_generation_keeps_copies_and_only_with_room(has_room, device, monkeypatch):
    monkeypatch.setattr("torch_kiln.hf._engines._has_room_for_copies", lambda _: has_room)
    model = tiny("llama", device, num_hidden_layers=1)
    fast, arguments = accelerated(model), prompts(model, [5])
    size, logits = bytes_held(fast), lambda m: m(**arguments, use_cache=False).logits
    logits(fast)
    assert bytes_held(fast) == size
    fast.generate(**arguments, max_new_tokens=2)
    assert (bytes_held(fast) > size) == has_room
    for each in fast, model:
        for tensor in *each.parameters(), *each.buffers():
            tensor.data.mul_(0.75)
    assert_same(logits(fast), logits(model))
    assert_generates_alike(fast, model, **arguments)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.mlp.gate_proj.weight.mul_(-2),
        lambda layer: layer.self_attn.q_proj.weight.data[3:20].zero_(),
        lambda layer: layer.self_attn.o_proj.weight.data.neg_(),
        lambda layer: layer.load_state_dict(tiny("llama").model.layers[1].state_dict()),
        lambda layer: setattr(
            layer.mlp.up_proj, "weight", torch.nn.Parameter(layer.mlp.gate_proj.weight * 2)
        ),
    ],
    ids=["in place", "through a view of data", "unpacked", "state dict", "replaced"],
)
def test_changes_are_refits(warm, change):
    model, fast, arguments = warm
    before, _ = assert_generates_alike(fast, model, **arguments)
    for each in model, fast:
        change(each.model.layers[0])
    after, _ = assert_generates_alike(fast, model, **arguments)
    assert not torch.allclose(before.logits[0], after.logits[0], atol=1e-3)


def test_parameter_that_left_the_model_keeps_its_value(warm):
    model, fast, arguments = warm
    layer = fast.model.layers[0].mlp.up_proj
    old, layer.weight = layer.weight, torch.nn.Parameter(torch.ones(96, 64, device=fast.device))
    fast.generate(**arguments, max_new_tokens=2)
    assert torch.equal(old, model.model.layers[0].mlp.up_proj.weight)


def test_write_through_an_old_alias(warm):
    model, fast, arguments = warm
    aliases = [each.model.layers[0].mlp.up_proj.weight.data for each in (model, fast)]
    fast.generate(**arguments, max_new_tokens=2)
    for each in aliases:
        each.neg_()
    assert_generates_alike(fast, model, **arguments)


def test_weight_that_is_transposed_where_it_lies(device):
    model = tiny("llama", device, num_hidden_layers=1, hidden_size=128)
    fast, arguments = accelerated(model), prompts(model, [5])
    fast.generate(**arguments, max_new_tokens=2)
    for each in fast, model:
        weight = each.model.layers[0].self_attn.o_proj.weight
        weight.data = weight.data.t()
    assert_generates_alike(fast, model, **arguments)


def test_frozen_weights_follow_a_refresh(device):
    model = tiny("llama", device, num_hidden_layers=1)
    fast, arguments = accelerated(model, freeze_weights=True), prompts(model, [5])
    fast.generate(**arguments, max_new_tokens=2)
    for each in fast, model:
        each.model.layers[0].mlp.up_proj.weight.data.neg_()
    torch_kiln.refresh_weights()
    assert_generates_alike(fast, model, **arguments)


def test_copies_are_plain_models(warm, tmp_path):
    model, fast, arguments = warm

    def pickled():
        torch.save(fast, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def saved():
        fast.save_pretrained(tmp_path)
        return tf.AutoModelForCausalLM.from_pretrained(tmp_path).to(model.device)

    for make in lambda: copy.deepcopy(fast), pickled, saved:
        fast.generate(**arguments, max_new_tokens=2)
        plain = make()
        assert type(plain) is tf.LlamaForCausalLM
        assert {type(x) for x in plain.parameters()} == {torch.nn.Parameter}
        assert_same(dict(plain.state_dict()), dict(model.state_dict()))


@pytest.mark.slow
def test_other_compilers_see_the_weights(warm):
    model, fast, arguments = warm
    part, x = fast.model.layers[0].mlp, torch.randn(2, 64, device=model.device)
    for make in (
        lambda: torch.compile(part, backend="aot_eager"),
        lambda: torch.export.export(part, (x,)).module(),
    ):
        fast.generate(**arguments, max_new_tokens=2)
        assert_same(make()(x), model.model.layers[0].mlp(x))
    torch.compiler.reset()
    gc.collect()


def test_gradients_come_from_pytorch(warm):
    model, fast, arguments = warm
    for each in model, fast:
        with torch.enable_grad():
            loss = each(**arguments, labels=arguments["input_ids"]).loss
        each.generate(**arguments, max_new_tokens=2)
        loss.backward()
    assert_same(*([x.grad for x in each.parameters()] for each in (fast, model)))


def test_lora_is_a_refit(warm):
    model, fast, arguments = warm
    before, _ = assert_generates_alike(fast, model, **arguments)
    wrapped = []
    for each in fast, model:
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        wrapped.append(peft.get_peft_model(each, config).eval())
    try:
        adapted, _ = assert_generates_alike(*wrapped, **arguments)
        for each in wrapped:
            each.model.model.layers[0].mlp.down_proj.lora_B["default"].weight.data.neg_()
        assert_generates_alike(*wrapped, **arguments)
        with wrapped[0].disable_adapter(), wrapped[1].disable_adapter():
            assert_same(assert_generates_alike(*wrapped, **arguments)[0].logits, before.logits)
    finally:
        for each in wrapped:
            each.unload().requires_grad_(True)
    assert not torch.allclose(before.logits[0], adapted.logits[0], atol=1e-3)
    assert_generates_alike(fast, model, **arguments)


def test_other_dtype_is_built_again_and_del_frees(device):
    config = tf.BertConfig(
        vocab_size=128, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = tf.BertModel(config).eval().to(device)
    fast, ids = accelerated(model), torch.randint(128, (2, 5), device=device)
    assert_same(fast(ids), model(ids))
    assert_same(fast.double()(ids), model.double()(ids))
    pool, weight = fast._kiln[0]._pool, weakref.ref(fast.pooler.dense.weight)
    (program,) = map(weakref.ref, programs(fast))
    del fast
    gc.collect()
    assert not pool and weight() is None and program() is None


@pytest.mark.slow
def test_quantized_weights_are_shared(device):
    model = tiny("llama", device)
    fast, wanted = accelerated(model, quantize="int8_weights"), dict(output_logits=True)
    sizes = []
    for lengths in [6], [6, 2]:
        arguments = prompts(model, lengths) | wanted | dict(return_dict_in_generate=True)
        actual, exact = (x.generate(**arguments, max_new_tokens=2).logits for x in (fast, model))
        assert 1e-4 < relative_error(actual[0], exact[0]) < 0.05
        sizes.append(bytes_held(fast))
    assert sizes[0] == sizes[1]


if torch.cuda.is_available():

    @pytest.mark.cuda
    def test_gpu_memory():
        config = dict(hidden_size=1024, intermediate_size=4096, num_attention_heads=32)
        model = tiny("llama", "cuda", **config).half()
        size = sum(x.nbytes for x in model.parameters())
        gc.collect()
        before = torch.cuda.memory_allocated()
        fast = accelerated(model)
        fast.generate(**prompts(model, [6]), max_new_tokens=4)
        # The tracer leaves cycles, and PyTorch's own first matmul takes a workspace.
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        assert torch.cuda.memory_allocated() - before < 2 * size
        fast.cpu()
        gc.collect()
        assert torch.cuda.memory_allocated() - before < 0.1 * size
