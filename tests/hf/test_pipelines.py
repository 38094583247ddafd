"""Pipelines give eager's results from end to end."""

import concurrent.futures
import copy
import time

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers as tf

import torch_kiln
from comparing import NoArithmetic, assert_same
from hf.models import accelerated, programs

STRICT = dict(require_full_compilation=True, optimization_level=0)


def denoiser():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=32,
        attention_head_dim=2,
        norm_num_groups=4,
    ).eval()


def stable_diffusion(device):
    torch.manual_seed(0)
    letters = [c + end for c in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {x: k for k, x in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    text = tf.CLIPTextConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=12,
        bos_token_id=0,
        eos_token_id=1,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipeline = diffusers.StableDiffusionPipeline(
        vae=vae.eval(),
        text_encoder=tf.CLIPTextModel(text).eval(),
        tokenizer=tf.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12),
        unet=denoiser(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def lora(pipeline, rank, layers):
    """The state dict of a random adapter for the denoiser and the text encoder."""
    state = {}
    for name, targets in ("unet", layers), ("text_encoder", ["q_proj", "v_proj"]):
        config = peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False)
        model = peft.inject_adapter_in_model(config, copy.deepcopy(getattr(pipeline, name)))
        weights = peft.get_peft_model_state_dict(model)
        state |= {f"{name}.{key}": x for key, x in weights.items()}
    return state


def draw(pipeline, prompt="a cat", **settings):
    settings |= dict(num_inference_steps=3, output_type="pt")
    return pipeline(prompt, generator=torch.Generator().manual_seed(0), **settings).images


def test_stable_diffusion_through_lora_swaps(device):
    plain = stable_diffusion(device)
    fast = stable_diffusion(device)
    assert torch_kiln.hf.accelerate(fast, device=device, **STRICT) is fast
    first, second = lora(plain, 4, ["to_q", "to_v"]), lora(plain, 2, ["to_k", "conv1", "proj_in"])
    images = []

    def both(change=lambda _: None, **settings):
        for each in fast, plain:
            change(each)
        images.append(draw(plain, **settings))
        assert_same(draw(fast, **settings), images[-1])

    def fuse(pipeline):
        """It writes through `.data`, and leaves no trace in the model's structure."""
        pipeline.load_lora_weights(dict(second))
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()

    both()
    parts = fast.unet, fast.vae, fast.text_encoder
    built = list(map(programs, parts))
    assert list(map(len, built)) == [1, 1, 1]
    both(prompt="two dogs")
    both(lambda x: x.load_lora_weights(dict(first), adapter_name="first"))
    both(cross_attention_kwargs={"scale": 0.4})
    both(lambda x: (x.load_lora_weights(dict(second), "second"), x.set_adapters("second")))
    both(lambda x: x.set_adapters(["first", "second"], [0.5, 0.8]))
    for k, image in enumerate(images):
        assert all((image - earlier).abs().max() > 1e-3 for earlier in images[:k])
    both(lambda x: x.unload_lora_weights())
    assert_same(images[-1], images[0])
    both(fuse)
    assert (images[-1] - images[0]).abs().max() > 1e-3
    assert list(map(programs, parts)) == built


@pytest.mark.slow
def test_image_to_image_and_other_sizes(device):
    pipelines = stable_diffusion(device), stable_diffusion(device)
    pipelines[0].unet.to(memory_format=torch.channels_last)
    torch_kiln.hf.accelerate(pipelines[0], device=device, **STRICT)
    assert_same(*(draw(x, ["a", "b"], height=16, width=8) for x in pipelines))
    editors = [diffusers.StableDiffusionImg2ImgPipeline(**x.components) for x in pipelines]
    image = torch.rand(1, 3, 8, 8)
    assert_same(*(draw(x, image=image) for x in editors))
    assert len(programs(pipelines[0].vae)) == 3
    assert_same(*(dict(x.unet.state_dict()) for x in pipelines))
    assert pipelines[0].unet.conv_in.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
def test_dora_is_traced(device):
    model = denoiser().to(device)
    config = peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False, use_dora=True)
    model.add_adapter(config)
    fast = accelerated(model.eval())
    inputs = torch.randn(1, 4, 8, 8, device=device), 3, torch.randn(1, 5, 32, device=device)
    for scale in 1.0, 0.5:
        assert_same(*(x(*inputs, cross_attention_kwargs={"scale": scale}) for x in (fast, model)))


def test_one_engine_for_all_timesteps(device):
    model = diffusers.UNet2DModel(
        block_out_channels=(8,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        norm_num_groups=4,
    )
    fast, x = accelerated(model.to(device)), torch.randn(1, 3, 8, 8, device=device)
    for step in 900, 20, torch.tensor(7):
        assert_same(fast(x, step), model(x, step))
    assert len(programs(fast)) == 1


def test_threads_share_one_build(device):
    model = bert(device).eval()
    fast = accelerated(model)
    batches = [torch.randint(32, (2, n), device=device) for n in range(2, 8)]

    def call(k):
        time.sleep(k / 5)  # Some come while the first is tracing.
        with torch.no_grad(), NoArithmetic():
            return fast(batches[k])

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert_same(list(pool.map(call, range(6))), list(map(model, batches)))
    assert len(programs(fast)) == 1


def test_hidden_states(device):
    """Text encoders are asked for them, and transformers collects them with hooks."""
    model, ids = bert(device).eval(), torch.randint(32, (2, 5), device=device)
    fast = accelerated(model)
    for each in ids, ids[:1, :3]:
        assert_same(*(x(each, output_hidden_states=True) for x in (fast, model)))
    assert len(programs(fast)) == 1


def bert(device, **changes):
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=48)
    return tf.BertModel(tf.BertConfig(vocab_size=32, **sizes | changes)).to(device)


def test_sentence_transformer(device, tmp_path):
    import sentence_transformers as st  # It takes seconds.

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    tf.BertTokenizer(vocab={x: k for k, x in enumerate(words)}).save_pretrained(tmp_path)
    bert("cpu").save_pretrained(tmp_path)
    plain, fast = (st.SentenceTransformer(str(tmp_path), device=device) for _ in range(2))
    assert torch_kiln.hf.accelerate(fast, device=device, **STRICT) is fast
    for texts in ["a b c", "d", "e f g h a b"], ["h"], ["a " * 600, ""]:
        assert_same(*(x.encode(texts, batch_size=2, convert_to_tensor=True) for x in (fast, plain)))
    assert len(programs(fast[0].model)) == 1


def test_dropout_runs_in_pytorch(caplog):
    model, ids = bert("cpu").train(), torch.randint(32, (2, 5))
    results = []
    for each in accelerated(model, require_full_compilation=False), model:
        torch.manual_seed(0)
        results.append(each(ids))
    assert_same(*results)
    assert "draws random numbers" in caplog.text and "Call eval()" in caplog.text


def test_offloaded_model_runs_in_pytorch(caplog):
    model, ids = bert("cpu").eval(), torch.randint(32, (2, 5))
    fast = accelerated(model, require_full_compilation=False)
    accelerate.cpu_offload(fast, "cpu")
    assert_same(fast(ids), model(ids))
    assert "runs in PyTorch" in caplog.text and not programs(fast)


def test_model_that_cannot_be_traced(caplog):
    class Deciding(tf.BertModel):
        def forward(self, ids):
            return super().forward(ids if ids.sum() > 0 else ids + 1)

    model, ids = Deciding(bert("cpu").config).eval(), torch.randint(32, (2, 5))
    assert_same(accelerated(model, require_full_compilation=False)(ids), model(ids))
    assert "compiling it failed with GuardOnDataDependentSymNode" in caplog.text
    with pytest.raises(RuntimeError, match="data-dependent"):
        accelerated(model, require_full_compilation=False, pass_through_build_failures=True)(ids)
