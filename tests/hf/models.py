"""Tiny models of each architecture, with weights large enough that their tokens vary."""

import copy

import torch
import transformers as tf

import torch_kiln
from comparing import assert_same

VOCABULARY = 128
TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
DECODER = TOKENS | dict(
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    initializer_range=0.15,
)
WHISPER = dict(
    d_model=64,
    num_mel_bins=16,
    max_source_positions=24,
    max_target_positions=64,
    decoder_start_token_id=1,
    begin_suppress_tokens=None,
    init_std=0.3,
    **{
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 96))
    },
)
ARCHITECTURES = {
    "llama": (tf.LlamaForCausalLM, DECODER | dict(tie_word_embeddings=True)),
    "qwen2": (
        tf.Qwen2ForCausalLM,
        DECODER | dict(use_sliding_window=True, sliding_window=6, max_window_layers=1),
    ),
    "qwen3": (tf.Qwen3ForCausalLM, DECODER),
    "gpt2": (
        tf.GPT2LMHeadModel,
        TOKENS | dict(n_embd=64, n_layer=2, n_head=2, n_positions=64, initializer_range=0.15),
    ),
    "t5": (
        tf.T5ForConditionalGeneration,
        TOKENS
        | dict(d_model=64, d_kv=32, d_ff=96, num_layers=2, num_heads=2, decoder_start_token_id=0)
        | dict(initializer_factor=2.0),
    ),
    "whisper": (tf.WhisperForConditionalGeneration, TOKENS | WHISPER),
}


def tiny(name, device="cpu", **changes):
    kind, config = ARCHITECTURES[name]
    torch.manual_seed(0)
    return kind(kind.config_class(**config | changes)).eval().to(device)


def accelerated(model, **settings):
    """A copy of the model, in which nothing may fall back to PyTorch."""
    settings = dict(require_full_compilation=True, optimization_level=0) | settings
    return torch_kiln.hf.accelerate(copy.deepcopy(model), device=model.device, **settings)


def prompts(model, lengths):
    """A padded batch."""
    if model.config.model_type == "whisper":
        return dict(input_features=torch.randn(len(lengths), 16, 48, device=model.device))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return dict(input_ids=ids.to(model.device), attention_mask=mask.to(model.device))


def programs(model):
    return list(model._kiln[0].programs.values())


def assert_generates_alike(fast, model, seed=0, **arguments):
    """The same tokens, and the same logits at every step. Returns both results."""
    arguments = dict(max_new_tokens=8) | arguments
    results = []
    for each in fast, model:
        torch.manual_seed(seed)
        results.append(each.generate(**arguments, output_logits=True, return_dict_in_generate=True))
    actual, expected = results
    assert type(actual) is type(expected) and list(actual) == list(expected)
    assert_same(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)
    return results
