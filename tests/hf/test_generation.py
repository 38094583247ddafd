"""`generate()` on engines gives what it gives in PyTorch."""

import concurrent.futures
import copy
import time

import peft
import pytest
import torch
import transformers as tf

import torch_kiln
from comparing import assert_same, relative_error
from hf.models import accelerated, assert_generates_alike, programs, prompts, tiny
from torch_kiln.hf import _decode_state as decoding
from torch_kiln.hf._program import Program


def held(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


def architectures():
    """On the host, test_pretrained.py has most of them."""
    for name in "gpt2", "qwen2", "qwen3", "t5", "whisper":
        marks = () if name == "qwen2" else pytest.mark.slow
        yield pytest.param(name, "cpu", id=f"host-{name}", marks=marks)
        if torch.cuda.is_available():
            yield pytest.param(name, "cuda", id=f"cuda-{name}", marks=pytest.mark.cuda)


@pytest.mark.parametrize("name, device", list(architectures()))
def test_architectures(name, device):
    model = tiny(name, device)
    fast = accelerated(model)
    for lengths in [9, 4, 1], [1, 1], [13, 2, 7, 7, 5]:
        actual, expected = assert_generates_alike(fast, model, **prompts(model, lengths))
        assert not torch.allclose(actual.logits[1], actual.logits[2], atol=1e-3)
    caches = [each.past_key_values for each in (actual, expected)]
    if model.config.is_encoder_decoder:
        assert_same(*(held(each.cross_attention_cache) for each in caches))
        caches = [each.self_attention_cache for each in caches]
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    assert_same(*map(held, caches))
    assert_generates_alike(fast, model, **prompts(model, [5, 3]), num_beams=3)
    assert len(programs(fast)) == 2 + model.config.is_encoder_decoder


def test_new_sizes_build_nothing(llamas):
    model, fast = llamas
    for lengths in [5], [7, 3, 1]:
        assert_generates_alike(fast, model, **prompts(model, lengths))
    built = programs(fast)
    for lengths in [1], [300], [2] * 16, [40, 17]:
        assert_generates_alike(fast, model, **prompts(model, lengths))
    assert programs(fast) == built
    assert isinstance(fast, tf.LlamaForCausalLM) and type(fast).__name__ == "LlamaForCausalLM"


@pytest.mark.slow
def test_large_batch(llamas):
    model, fast = llamas
    assert_generates_alike(fast, model, **prompts(model, [3, 5, 2] * 7))


def test_cache_grows(llamas, monkeypatch):
    model, fast = llamas
    monkeypatch.setattr(decoding, "_HEADROOM", 1)
    arguments = prompts(model, [190, 60]) | dict(max_new_tokens=75, eos_token_id=None)
    assert assert_generates_alike(fast, model, **arguments)[0].sequences.shape == (2, 265)


@pytest.mark.parametrize(
    "settings",
    [
        dict(do_sample=True, temperature=0.7, top_k=20, top_p=0.9, num_return_sequences=2),
        dict(repetition_penalty=1.4, no_repeat_ngram_size=2, min_new_tokens=4, output_scores=True),
        dict(num_beams=3, num_return_sequences=2, length_penalty=0.8, output_scores=True),
        dict(num_beams=2, do_sample=True),
        dict(max_new_tokens=1),
        dict(max_time=0.0),
        dict(cache_implementation="static", disable_compile=True),
    ],
    ids="-".join,
)
def test_settings(llamas, settings):
    model, fast = llamas
    actual, expected = assert_generates_alike(fast, model, **prompts(model, [6, 2]), **settings)
    assert_same(actual.scores, expected.scores)


class Recorder(tf.StoppingCriteria):
    """A streamer, a processor and a criterion, which notes each call that it gets."""

    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(("put", tokens.device, tokens.dtype, tokens.tolist()))

    def end(self):
        self.calls.append("end")

    def process(self, ids, scores):
        self.calls.append(("process", ids.tolist()))
        return scores

    def __call__(self, ids, scores):
        self.calls.append(("stop", ids.tolist()))
        return ids.shape[1] >= torch.tensor([99, 10, 12], device=ids.device)


def test_rows_end_one_by_one(llamas):
    model, fast = llamas
    arguments = prompts(model, [6, 2, 4]) | dict(max_new_tokens=20)
    arguments["eos_token_id"] = [model.generate(**arguments)[0, 7].item(), 2]
    results = []
    for each in fast, model:
        recorder = Recorder()
        hooks = dict(logits_processor=[recorder.process], stopping_criteria=[recorder])
        sequences = each.generate(**arguments, **hooks, streamer=recorder)
        results.append((sequences.tolist(), recorder.calls))
    assert results[0] == results[1]
    assert sequences.shape[1] <= 12 and sequences[0, -1] == 0


def test_sampling_leaves_the_generator_as_eager_does(llamas):
    model, fast = llamas
    arguments = prompts(model, [6]) | dict(do_sample=True, max_new_tokens=20)
    torch.manual_seed(1)
    arguments["eos_token_id"] = model.generate(**arguments)[0, 9].item()
    results = []
    for each in fast, model:
        torch.manual_seed(1)
        results.append((each.generate(**arguments), torch.rand(3, device=model.device)))
    assert_same(*results)
    assert results[0][0].shape[1] <= 10


def converse(model, cache, first, second, **settings):
    """Two turns, of which the first ends at a token that a step has already been launched for."""
    end = model.generate(**first, max_new_tokens=4)[:, -1].tolist()
    text = model.generate(**first, past_key_values=cache, max_new_tokens=9, eos_token_id=end)
    assert cache.get_seq_length() == text.shape[1] - 1
    answer = torch.ones_like(text[:, first["input_ids"].shape[1] :])
    mask = torch.cat((first["attention_mask"], answer, torch.ones_like(second)), 1)
    settings |= dict(max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    result = model.generate(
        torch.cat((text, second), 1), attention_mask=mask, past_key_values=cache, **settings
    )
    assert result.past_key_values is cache
    return result.sequences, result.logits, held(cache)


def test_conversation_keeps_its_cache(llamas):
    model, fast = llamas
    # Newer releases of transformers drop a mask that has no padding.
    for lengths, length in ([6, 3], 5), ([6, 3], 0), ([6, 6], 5):
        first = prompts(model, lengths)
        second = torch.randint(3, 100, (2, length), device=model.device)
        assert_same(*(converse(x, tf.DynamicCache(), first, second) for x in (fast, model)))


@pytest.mark.slow
def test_conversation_beyond_a_sliding_window(device):
    model = tiny("qwen2", device)
    turns = prompts(model, [9, 8]), torch.randint(3, 100, (2, 4), device=device)
    both = accelerated(model), model
    assert_same(*(converse(x, tf.DynamicCache(config=model.config), *turns) for x in both))


@pytest.mark.slow
def test_prompt_of_embeddings(llamas):
    model, fast = llamas
    arguments = prompts(model, [6, 2])
    arguments["inputs_embeds"] = fast.get_input_embeddings()(arguments.pop("input_ids"))
    assert_generates_alike(fast, model, **arguments)


def test_as_an_assistant(llamas):
    model, fast = llamas
    target, arguments = tiny("llama", model.device, num_hidden_layers=3), prompts(model, [6])
    for each in target, model:
        expected = each.generate(**arguments, max_new_tokens=12)
        assert_same(each.generate(**arguments, max_new_tokens=12, assistant_model=fast), expected)


def test_hook_on_the_model_sees_every_step(llamas):
    model, fast = llamas
    seen = []
    with fast.register_forward_hook(lambda _, __, output: seen.append(output.logits[:, -1])):
        actual, _ = assert_generates_alike(fast, model, **prompts(model, [6, 2]))
    assert_same(tuple(seen), actual.logits)


def test_threads(llamas):
    model, fast = llamas
    batches = [prompts(model, [n, 2]) for n in range(3, 9)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: fast.generate(**x, max_new_tokens=12), batches))
    assert_same(results, [model.generate(**x, max_new_tokens=12) for x in batches])


@pytest.mark.slow
def test_threads_while_engines_are_built(device):
    model = tiny("t5", device, num_layers=1)
    fast, batches = accelerated(model), [prompts(model, [5] * (1 + k % 3)) for k in range(16)]

    def call(batch):
        time.sleep(0.5)
        return fast.generate(**batch, max_new_tokens=20)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, batches))
    assert_same(results, [model.generate(**x, max_new_tokens=20) for x in batches])


def test_inference_mode(llamas):
    model, fast = llamas
    with torch.inference_mode():
        assert_generates_alike(fast, model, **prompts(model, [6, 2]))


def test_bfloat16_is_as_accurate_as_eager(device):
    model = tiny("llama", device, head_dim=64, num_hidden_layers=1).bfloat16()
    ids = prompts(model, [400])
    wanted = dict(max_new_tokens=16, eos_token_id=None, output_logits=True)
    made = accelerated(model).generate(**ids, **wanted, return_dict_in_generate=True)
    logits = torch.stack(made.logits, 1)
    assert torch.equal(logits.argmax(-1), made.sequences[:, 400:])
    eager = model(made.sequences[:, :-1]).logits[:, 399:]
    exact = model.double()(made.sequences[:, :-1]).logits[:, 399:]
    assert relative_error(logits, exact) <= 1.5 * relative_error(eager, exact)


def test_text_longer_than_the_cache(llamas, monkeypatch):
    model, fast = llamas
    with pytest.raises(torch_kiln.InputError, match=r"2049 tokens.* 2048 \(the model's positions"):
        fast.generate(**prompts(model, [2049]), max_new_tokens=1)
    monkeypatch.setattr(fast._kiln[0], "max_cache_len", 12)
    arguments = prompts(model, [10]) | dict(max_new_tokens=20, eos_token_id=None)
    with pytest.raises(torch_kiln.InputError, match="reached 13 tokens without stopping"):
        fast.generate(**arguments)
    # The last token needs no slot.
    arguments["eos_token_id"] = model.generate(**arguments)[0, 12].item()
    assert_generates_alike(fast, model, **arguments)


def test_prompt_longer_than_max_cache_len(device):
    fast = accelerated(tiny("gpt2", device), max_cache_len=16)
    with pytest.raises(torch_kiln.InputError, match=r"17 tokens, but the cache holds 16 \(max_c"):
        fast.generate(**prompts(fast, [17]), max_new_tokens=2)
    assert not programs(fast)


def test_token_out_of_range(llamas):
    model, fast = llamas
    arguments = prompts(model, [6])
    with pytest.raises(torch_kiln.InputError, match="out of range in aten.embedding"):
        fast.generate(arguments["input_ids"] + 1000, max_new_tokens=3)
    assert_generates_alike(fast, model, **arguments)


@pytest.mark.parametrize(
    "settings, reason",
    [
        (dict(output_hidden_states=True), "is given `output_hidden_states`"),
        (dict(use_cache=False), "without a plain cache"),
        (dict(prefill_chunk_size=2), "prefill_chunk_size"),
        (dict(prompt_lookup_num_tokens=2), "is given a DynamicCache"),
    ],
)
def test_other_settings_run_in_pytorch(settings, reason, device, caplog):
    model = tiny("llama", device)
    arguments = prompts(model, [6]) | settings
    fast = accelerated(model, require_full_compilation=False)
    assert_generates_alike(fast, model, **arguments)
    assert caplog.text.count("runs in PyTorch, because") == 1 and reason in caplog.text
    with pytest.raises(torch_kiln.Unsupported, match=reason):
        accelerated(model).generate(**arguments, max_new_tokens=2)


def test_model_that_needs_a_growing_cache_runs_in_pytorch(caplog):
    """GPT-Neo places its local window by the number of keys."""
    config = tf.GPTNeoConfig(
        vocab_size=128, hidden_size=32, num_layers=1, num_heads=2, attention_types=[[["local"], 1]]
    )
    model = tf.GPTNeoForCausalLM(config).eval()
    fast = accelerated(model, require_full_compilation=False)
    assert_generates_alike(fast, model, **prompts(model, [6]))
    assert "does not support a static cache" in caplog.text


def test_prefix_tuning_runs_in_pytorch(caplog):
    model, tuned = tiny("llama"), []
    for each in accelerated(model, require_full_compilation=False), model:
        torch.manual_seed(0)
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        tuned.append(peft.get_peft_model(each, config).eval())
    assert_generates_alike(*tuned, **prompts(model, [6]))
    assert "as for prompt tuning" in caplog.text


def test_hook_on_a_layer_is_called(caplog):
    model = tiny("llama")
    fast = accelerated(model, require_full_compilation=False)
    for each in fast, model:
        each.model.layers[1].mlp.register_forward_hook(lambda _, __, output: -output)
    assert_generates_alike(fast, model, **prompts(model, [6]))
    assert "'model.layers.1.mlp' has a hook" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "flex_attention"])
def test_attention_implementations(attention, device):
    model = tiny("llama", device)
    fast = accelerated(model)
    fast.set_attn_implementation(attention)
    assert_generates_alike(fast, model, **prompts(model, [6, 2]))
    assert fast.config._attn_implementation == attention


@pytest.mark.slow
def test_forward_gives_a_cache_that_pytorch_goes_on_with(device):
    model = tiny("llama", device, num_hidden_layers=1)
    fast, ids = accelerated(model, require_full_compilation=False), prompts(model, [6])["input_ids"]
    first = fast(ids), model(ids)
    assert [type(each) for each in programs(fast)] == [Program]
    assert_same(*(each.logits for each in first))
    caches = [each.past_key_values for each in first]
    assert_same(*(x(ids, past_key_values=y).logits for x, y in zip((fast, model), caches)))


@pytest.mark.slow
def test_autocast(device):
    model = tiny("llama", device, num_hidden_layers=1)
    fast, ids = accelerated(model), prompts(model, [20])["input_ids"]
    exact = model(ids, use_cache=False).logits
    assert_same(fast(ids, use_cache=False).logits, exact)
    with torch.autocast(device):
        actual, eager = (each(ids, use_cache=False).logits for each in (fast, model))
    assert actual.dtype == eager.dtype != exact.dtype
    assert relative_error(actual, exact) <= 1.5 * relative_error(eager, exact)


@pytest.mark.slow
def test_ops_left_to_pytorch(device):
    model = tiny("llama", device, num_hidden_layers=1)
    excluded = dict(torch_executed_ops={"aten.embedding", "aten.silu"}, min_block_size=1)
    fast = accelerated(model, require_full_compilation=False, **excluded)
    assert_generates_alike(fast, model, **prompts(model, [6, 2]))
    assert [len(each.engines) > 1 for each in programs(fast)] == [True, True]


def test_bad_arguments(monkeypatch):
    model = tiny("gpt2")
    with monkeypatch.context() as patch, pytest.raises(torch_kiln.PlatformError, match="4.57.1"):
        patch.setattr("transformers.__version__", "4.57.1")
        torch_kiln.hf.accelerate(model)
    with pytest.raises(TypeError, match="not a Linear"):
        torch_kiln.hf.accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="max_cache_len must be a count"):
        torch_kiln.hf.accelerate(model, max_cache_len=0)
    with pytest.raises(ValueError, match="optimization_level"):
        torch_kiln.hf.accelerate(model, optimization_level=9)
    with pytest.raises(torch_kiln.InputError, match="offload_module_to_cpu"):
        torch_kiln.hf.accelerate(model, offload_module_to_cpu=True)
    with pytest.raises(torch_kiln.InputError, match="cannot calibrate"):
        torch_kiln.hf.accelerate(model, quantize="int8")
    assert type(model) is tf.GPT2LMHeadModel
    assert torch_kiln.hf.accelerate(model, device="cpu") is model
    assert type(copy.deepcopy(model)) is tf.GPT2LMHeadModel
