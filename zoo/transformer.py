"""Models from transformers, at their published widths and with two layers; one where small."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import transformers as hf

from .case import Case, Fields, Range, Recipes, batches, images, pictures, planes, shallow, tokens

_VOCABULARY = 1000


def _depth(small: bool) -> int:
    return 1 if small else 2


def _texts(small: bool, longest: int = 512) -> dict[str, Range]:
    return batches(small) | {"length": (1, 9, 20) if small else (1, longest // 4, longest)}


def _bert(small: bool) -> Case:
    model = hf.BertModel(hf.BertConfig(vocab_size=_VOCABULARY, num_hidden_layers=_depth(small)))
    fields = Fields(model, "input_ids attention_mask", "last_hidden_state pooler_output")
    return Case(fields, tokens, _texts(small))


def _decoder(kind: str, small: bool, dtype: torch.dtype = torch.bfloat16, **sizes: int) -> Case:
    config = hf.AutoConfig.for_model(
        kind, vocab_size=_VOCABULARY, num_hidden_layers=_depth(small), **sizes
    )
    model = hf.AutoModelForCausalLM.from_config(config)
    fields = Fields(model, "input_ids attention_mask", "logits", use_cache=False)
    return Case(fields, tokens, _texts(small), dtype)


def _t5(small: bool) -> Case:
    config = hf.T5Config(vocab_size=_VOCABULARY, num_layers=_depth(small))
    model = hf.T5ForConditionalGeneration(config)
    return Case(
        Fields(model, "input_ids attention_mask decoder_input_ids", "logits", use_cache=False),
        lambda batch, length, target: [*tokens(batch, length), tokens(batch, target)[0]],
        _texts(small) | {"target": (1, 5, 11) if small else (1, 32, 100)},
        torch.bfloat16,
    )


def _clip(small: bool) -> Case:
    size, depth = 64 if small else 224, {"num_hidden_layers": _depth(small)}
    text = depth | {"vocab_size": _VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
    model = hf.CLIPModel(
        hf.CLIPConfig(text_config=text, vision_config=depth | {"image_size": size})
    )
    return Case(
        Fields(model, "input_ids attention_mask pixel_values", "text_embeds image_embeds"),
        lambda batch, length: [*tokens(batch, length), pictures(batch, 3, size, size)],
        _texts(small, 77),
    )


def _whisper(small: bool) -> Case:
    positions = 50 if small else 1500
    config = hf.WhisperConfig(
        encoder_layers=_depth(small), decoder_layers=_depth(small), max_source_positions=positions
    )
    model = hf.WhisperForConditionalGeneration(config)
    return Case(
        Fields(model, "input_features decoder_input_ids", "logits", use_cache=False),
        lambda batch, length: [pictures(batch, 80, 2 * positions), tokens(batch, length)[0]],
        _texts(small, 128) | batches(small, 2),
    )


def _wav2vec2(small: bool) -> Case:
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(num_hidden_layers=_depth(small)))
    samples = (800, 2000, 3001) if small else (800, 80_000, 160_001)
    return Case(
        Fields(model, "input_values", "logits"),
        lambda batch, samples: [torch.randn(batch, samples)],
        batches(small, 2) | {"samples": samples},
    )


def _conformer(small: bool) -> Case:
    config = hf.Wav2Vec2ConformerConfig(vocab_size=32, num_hidden_layers=_depth(small))
    shortest = 400  # These samples make one frame.

    def inputs(batch: int, samples: int) -> list[torch.Tensor]:
        lengths = torch.randint(shortest, samples + 1, (batch, 1))
        return [torch.randn(batch, samples), (torch.arange(samples) < lengths).long()]

    samples = (shortest, 2000, 3001) if small else (shortest, 80_000, 160_001)
    fields = Fields(hf.Wav2Vec2ConformerForCTC(config), "input_values attention_mask", "logits")
    return Case(fields, inputs, batches(small, 2) | {"samples": samples})


def _vits(small: bool) -> Case:
    config = hf.VitsConfig(
        vocab_size=_VOCABULARY,
        num_hidden_layers=_depth(small),
        depth_separable_num_layers=_depth(small),
        duration_predictor_num_flows=2,
        prior_encoder_num_flows=_depth(small),
        prior_encoder_num_wavenet_layers=2,
        posterior_encoder_num_wavenet_layers=1,
        upsample_initial_channel=64 if small else 512,
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        # It still draws its noise, but then the results do not depend on the draws.
        noise_scale=0.0,
        noise_scale_duration=0.0,
    )
    fields = Fields(hf.VitsModel(config), "input_ids attention_mask", "waveform spectrogram")
    # Durations are rounded up to whole frames, so in 16 bits even the results' shapes differ.
    return Case(fields, tokens, _texts(small, 128) | batches(small, 2), torch.float32)


def _of_images(model: Any, gives: str, size: int, small: bool, typical: int) -> Case:
    fields = Fields(model, "pixel_values", gives)
    return Case(fields, lambda batch: [pictures(batch, 3, size, size)], batches(small, typical))


def _detr(small: bool) -> Case:
    backbone = hf.ResNetConfig(depths=[1] * 4, out_features=["stage4"])
    config = hf.DetrConfig(
        backbone_config=backbone, encoder_layers=_depth(small), decoder_layers=_depth(small)
    )
    model = hf.DetrForObjectDetection(config)
    return _of_images(model, "logits pred_boxes", 64 if small else 800, small, 2)


def _rt_detr(small: bool) -> Case:
    config = hf.RTDetrConfig(
        backbone_config=hf.RTDetrResNetConfig(
            depths=[1] * 4,
            hidden_sizes=[64, 128, 256, 512],
            layer_type="basic",
            out_indices=[2, 3, 4],
        ),
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=_depth(small),
        num_queries=20 if small else 300,
        num_labels=80,
    )
    model = hf.RTDetrForObjectDetection(config)
    shallow(model.model.encoder)
    sides = (57, 96, 128) if small else (256, 640, 960)
    return Case(
        Fields(model, "pixel_values", "logits pred_boxes"),
        images,
        batches(small, 2) | planes(sides, sides),
        # In 16 bits scores tie, and other queries are chosen.
        torch.float32,
        # Each level of its pyramid must be twice as large as the next.
        takes=lambda name, size: name == "batch" or -size % 32 < 8,
        is_ranked=True,
    )


def _depth_anything(small: bool) -> Case:
    # The neck reads four stages. Here they are the patches and three layers.
    backbone = hf.Dinov2Config(
        hidden_size=384,
        num_attention_heads=6,
        num_hidden_layers=3,
        out_indices=[0, 1, 2, 3],
        image_size=56 if small else 518,
        reshape_hidden_states=False,
    )
    model = hf.DepthAnythingForDepthEstimation(hf.DepthAnythingConfig(backbone_config=backbone))
    sides = (14, 56, 99) if small else (14, 518, 1036)
    fields = Fields(model, "pixel_values", "predicted_depth")
    return Case(fields, images, batches(small, 2) | planes(sides, sides))


def _dinov2(small: bool) -> Case:
    # At another size than its own, it interpolates its table of positions.
    model = hf.Dinov2Model(hf.Dinov2Config(num_hidden_layers=_depth(small), image_size=518))
    return _of_images(model, "last_hidden_state", 56 if small else 224, small, 8)


def _sam(small: bool) -> Case:
    size = 64 if small else 1024
    vision = {"num_hidden_layers": 2, "global_attn_indexes": [1], "image_size": size}
    config = hf.SamConfig(
        vision_config=vision | {"window_size": 3 if small else 14, "initializer_range": 0.02},
        prompt_encoder_config={"image_size": size},
    )
    model = hf.SamModel(config)
    # Its frequencies start so high that 16 bits keep nothing of their phase.
    torch.nn.init.normal_(model.shared_image_embedding.positional_embedding)
    return Case(
        Fields(model, "pixel_values input_points", "pred_masks iou_scores"),
        lambda batch: [pictures(batch, 3, size, size), torch.rand(batch, 1, 2, 2) * size],
        batches(small) if small else {"batch": (1, 1, 3)},
    )


_LLAMA: dict[str, Any] = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
_QWEN: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 3072, "num_key_value_heads": 8}

RECIPES: Recipes = {
    "transformers/bert": _bert,
    "transformers/gpt2": partial(_decoder, "gpt2", dtype=torch.half),
    "transformers/t5": _t5,
    "transformers/llama": partial(_decoder, "llama", **_LLAMA),
    "transformers/qwen3": partial(_decoder, "qwen3", num_attention_heads=16, **_QWEN),
    "transformers/clip": _clip,
    "transformers/whisper": _whisper,
    "transformers/wav2vec2": _wav2vec2,
    "transformers/conformer": _conformer,
    "transformers/vits": _vits,
    "transformers/detr": _detr,
    "transformers/rt_detr": _rt_detr,
    "transformers/depth_anything": _depth_anything,
    "transformers/dinov2": _dinov2,
    "transformers/sam": _sam,
}
