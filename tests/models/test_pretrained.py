"""Pretrained models give eager's answers on real inputs. Their weights come from Hugging Face.

Where there is no network, KILN_TEST_RESNET18 may name a safetensors file of timm's resnet18.
"""

import os

import pytest
import skimage.data
import timm
import torch
import transformers
from PIL import Image

import torch_kiln
from comparing import assert_as_accurate_as_eager, assert_same, segments
from torch_kiln import Input

CATS, ESPRESSO = range(281, 286), 967


@pytest.fixture(scope="module")
def pictures():
    return [Image.fromarray(skimage.data.chelsea()), Image.fromarray(skimage.data.coffee())]


def for_timm(model, pictures):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.stack(list(map(transform, pictures)))


def one_engine(model, device, **settings):
    compiled = torch_kiln.compile(model, device=device, **settings)
    assert segments(compiled) == ["_run_on_acc_0"]
    return compiled


def assert_sees_cat_and_coffee(logits, expected):
    cat, coffee = logits.argmax(1).tolist()
    assert [cat, coffee] == expected.argmax(1).tolist()
    assert cat in CATS and coffee == ESPRESSO


@pytest.mark.pretrained
@torch.no_grad()
def test_resnet50(pictures, device):
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval().to(device)
    x = for_timm(model, pictures).to(device)
    logits, expected = one_engine(model, device, inputs=[x])(x), model(x)
    assert_sees_cat_and_coffee(logits, expected)
    assert torch.equal(logits.topk(3).indices, expected.topk(3).indices)


@pytest.mark.pretrained
@torch.no_grad()
def test_vit(pictures, device):
    name = "google/vit-base-patch16-224"
    model = transformers.ViTForImageClassification.from_pretrained(name).to(device)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    x = processor(pictures, return_tensors="pt").pixel_values.to(device)
    logits, expected = one_engine(model, device, inputs=[x])(x).logits, model(x).logits
    assert_sees_cat_and_coffee(logits, expected)
    assert torch.equal(logits.topk(3).indices, expected.topk(3).indices)


@pytest.mark.pretrained
@torch.no_grad()
def test_bert(device):
    name = "google-bert/bert-base-uncased"
    model = transformers.BertForMaskedLM.from_pretrained(name).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    spec = Input(min_shape=(1, 1), opt_shape=(8, 128), max_shape=(32, 512), dtype=torch.long)
    keywords = dict.fromkeys(tokenizer.model_input_names, spec)
    compiled = one_engine(model, device, kwarg_inputs=keywords)

    def run(texts, **options):
        batch = tokenizer(texts, padding=True, return_tensors="pt", **options).to(device)
        logits = compiled(**batch).logits
        assert_same(logits, model(**batch).logits)
        masked = logits[batch.input_ids == tokenizer.mask_token_id]
        return tokenizer.convert_ids_to_tokens(masked.argmax(1).tolist())

    texts = ["The capital of France is [MASK].", "She drank a cup of [MASK] with milk and sugar."]
    assert run(texts)[0] == "paris"
    run(["hello"], add_special_tokens=False)
    run([f"number {k}" for k in range(32)])
    run([" ".join(texts * 30)], truncation=True, max_length=512)


@pytest.mark.pretrained
@torch.no_grad()
def test_resnet18_in_float16(pictures, device):
    file = os.environ.get("KILN_TEST_RESNET18")
    model = timm.create_model("resnet18.a1_in1k", pretrained=not file, checkpoint_path=file)
    model, x = model.eval().to(device).half(), for_timm(model, pictures).to(device).half()
    compiled = one_engine(model, device, inputs=[Input(x.shape, dtype=torch.half)])
    assert_sees_cat_and_coffee(compiled(x), model(x))
    assert_as_accurate_as_eager(compiled, model, x)
