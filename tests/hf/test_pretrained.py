"""Pretrained models give eager's tokens and embeddings. Their weights come from Hugging Face."""

import pytest
import torch
import transformers as tf

import torch_kiln
from comparing import assert_same
from hf.models import accelerated, assert_generates_alike, programs

pytestmark = pytest.mark.pretrained


def load(kind, name, device):
    return kind.from_pretrained(name, dtype=torch.float32).to(device)


def test_gpt2(device):
    name = "openai-community/gpt2"
    model = load(tf.AutoModelForCausalLM, name, device)
    tokenizer = tf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["Monday, Tuesday, Wednesday,", "The Eiffel Tower is located in the city of", "Hello"]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    actual, _ = assert_generates_alike(accelerated(model), model, **batch, max_new_tokens=12)
    assert "Wednesday, Thursday, Friday" in tokenizer.decode(actual.sequences[0])


def test_t5_small(device):
    name = "google-t5/t5-small"
    model = load(tf.AutoModelForSeq2SeqLM, name, device)
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    texts = ["The house is wonderful.", "I would like to buy three apples at the market tomorrow."]
    texts = [f"translate English to German: {each}" for each in texts]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    fast = accelerated(model)
    assert_generates_alike(fast, model, **batch, num_beams=2)
    actual, _ = assert_generates_alike(fast, model, **batch, max_new_tokens=24)
    first = tokenizer.decode(actual.sequences[0], skip_special_tokens=True)
    assert first == "Das Haus ist wunderbar."


@pytest.mark.parametrize("language", ["en", pytest.param(None, marks=pytest.mark.slow)])
def test_whisper_tiny(language, device):
    name = "openai/whisper-tiny"
    model = load(tf.AutoModelForSpeechSeq2Seq, name, device)
    time = torch.arange(48000) / 16000
    sounds = [torch.sin(1800 * time * (1 + time)) * (time % 0.5 < 0.3), torch.randn(20000) / 9]
    batch = tf.AutoFeatureExtractor.from_pretrained(name)(
        [each.numpy() for each in sounds],
        sampling_rate=16000,
        return_attention_mask=True,
        return_tensors="pt",
    ).to(device)
    lengths = dict(min_new_tokens=8, max_new_tokens=12)
    actual, _ = assert_generates_alike(
        accelerated(model), model, **batch, **lengths, language=language
    )
    assert not torch.equal(*actual.sequences)


def test_minilm(device):
    import sentence_transformers as st  # It takes seconds.

    model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
    texts = ["A cat sits on the mat.", "The kitten is resting on a rug.", "Taxes are due in April"]
    batches = texts, ["Hi"], [" ".join(texts * 20), texts[0]]
    expected = [model.encode(each, convert_to_tensor=True) for each in batches]
    torch_kiln.hf.accelerate(model, device=device, require_full_compilation=True)
    actual = [model.encode(each, convert_to_tensor=True) for each in batches]
    assert_same(actual, expected)
    assert len(programs(model[0].model)) == 1
    cat, kitten, taxes = actual[0]
    assert cat @ kitten > 0.4 > cat @ taxes


@pytest.mark.slow
def test_chat_pipeline(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = tf.pipeline("text-generation", name, device=device, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    settings = dict(max_new_tokens=24, do_sample=False, stop_strings=["."])
    expected = chat(question, tokenizer=chat.tokenizer, **settings)
    torch_kiln.hf.accelerate(chat, require_full_compilation=True)
    assert chat(question, tokenizer=chat.tokenizer, **settings) == expected
    assert "Paris" in expected[0]["generated_text"][-1]["content"]
    assert len(programs(chat.model)) == 2
