"""Tokens a second from `generate()` at batch 1, for a model shaped like Llama-3.2-1B in bfloat16.

One run compares `hf.accelerate` with the bare engine of the `llama1b_decode` workload, and with
transformers' static cache under `torch.compile`. That peer compiles in a process of its own
meanwhile, and is timed alone. The command fails if Kiln misses a target or its logits are wrong.
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_kiln
from benchmarks import timing, workloads

_LLAMA_1B = dict(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
)
_TINY = _LLAMA_1B | dict(
    hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=8
)
_ROPE = dict(
    rope_type="llama3",
    rope_theta=5e5,
    factor=32.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=8192,
)
_LEAST_SHARE_OF_ENGINE, _LEAST_SPEEDUP = 0.85, 1.4
_RUNS = 5
_PEER_SAYS = "peer: "


class _Discarding:
    """A streamer."""

    def put(self, tokens: torch.Tensor) -> None:
        tokens.tolist()

    def end(self) -> None:
        pass


def _model(options: argparse.Namespace) -> Any:
    config = transformers.LlamaConfig(
        **_TINY if options.tiny else _LLAMA_1B,
        tie_word_embeddings=True,
        max_position_embeddings=131072,
        rope_parameters=_ROPE,
        rms_norm_eps=1e-5,
        eos_token_id=[128001, 128008, 128009],
        pad_token_id=128004,
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _generate(model: Any, prompt: int, new: int, **settings: Any) -> Any:
    ids = torch.randint(1, 128000, (1, prompt), generator=torch.Generator().manual_seed(0))
    ids = ids.to(model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **settings)


def _token_time(model: Any, prompt: int, new: int, **settings: Any) -> float:
    """The wall time of whole calls for each token that they made, in microseconds."""
    synchronize = torch.get_device_module(model.device).synchronize

    def sample() -> float:
        synchronize()
        start = time.perf_counter()
        made: int = _generate(model, prompt, new, **settings).shape[1] - prompt
        synchronize()
        return (time.perf_counter() - start) * 1e6 / made

    sample()
    return statistics.median(sample() for _ in range(_RUNS))


def _peer(options: argparse.Namespace) -> None:
    """On a GPU, transformers compiles its step with CUDA graphs when the cache is static."""
    model, lengths = _model(options), (options.prompt, options.new)
    for _ in range(2):
        _generate(model, *lengths, cache_implementation="static")
    if options.device == "cuda" and not hasattr(model, "_compiled_call"):
        raise AssertionError("transformers did not compile its step")
    print(f"{_PEER_SAYS}0", flush=True)
    sys.stdin.readline()
    print(f"{_PEER_SAYS}{_token_time(model, *lengths, cache_implementation='static')}", flush=True)


def _hear(peer: subprocess.Popen[str]) -> float:
    for line in peer.stdout or ():
        if line.startswith(_PEER_SAYS):
            return float(line.removeprefix(_PEER_SAYS))
    raise RuntimeError("the peer's process failed")


def _errors(model: Any, prompt: int) -> dict[str, float]:
    """Of the logits of 32 steps, against float32 on the same tokens; and of eager's."""
    made = _generate(model, prompt, 32, output_logits=True, return_dict_in_generate=True)
    eager, tokens = copy.deepcopy(model), made.sequences[:, :-1]
    logits = {"kiln": torch.stack(made.logits, 1), "eager": eager(tokens).logits[:, prompt - 1 :]}
    exact = eager.float()(tokens).logits[:, prompt - 1 :]
    return {name: ((x - exact).norm() / exact.norm()).item() for name, x in logits.items()}


def _measure(options: argparse.Namespace, peer: subprocess.Popen[str], result: Any) -> None:
    is_cuda, lengths = options.device == "cuda", (options.prompt, options.new)
    settings = dict(device=options.device, require_full_compilation=True)
    model = torch_kiln.hf.accelerate(_model(options), **settings)
    start = time.perf_counter()
    _generate(model, *lengths)
    result["first call, s"] = time.perf_counter() - start
    result["weights, MB"] = sum(x.nbytes for x in model.parameters()) / 1e6
    if is_cuda:
        result["GPU"] = torch.cuda.get_device_name()
        result["GPU memory after it, MB"] = torch.cuda.memory_allocated() / 1e6
    step, args = workloads.build(
        "linear_tiny" if options.tiny else "llama1b_decode", options.device
    )
    engine = torch_kiln.compile(step, inputs=args, **settings)
    frozen = torch_kiln.hf.accelerate(_model(options), freeze_weights=True, **settings)
    _generate(frozen, *lengths)
    _hear(peer)

    times = result["microseconds a token"] = {}
    times["engine, call"] = timing.call_time(lambda: engine(*args), options.device)
    if is_cuda:
        times["engine, GPU"] = timing.gpu_time(lambda: engine(*args))
    times["kiln"] = _token_time(model, *lengths)
    times["kiln, frozen weights"] = _token_time(frozen, *lengths)
    times["kiln, streamer"] = _token_time(model, *lengths, streamer=_Discarding())
    times["kiln, min_new_tokens"] = _token_time(model, *lengths, min_new_tokens=options.new)
    times["kiln, top-p"] = _token_time(model, *lengths, do_sample=True, temperature=0.6, top_p=0.9)
    times["kiln, an eighth of the lengths"] = _token_time(model, *(n // 8 for n in lengths))
    times["kiln, only the first token"] = _token_time(model, options.prompt, 1)
    print("\n", file=peer.stdin, flush=True)
    times["static cache and torch.compile"] = _hear(peer)
    result["share of the engine's rate"] = times.get("engine, GPU", 0) / times["kiln"]
    result["speedup"] = times["static cache and torch.compile"] / times["kiln"]
    result["errors"] = _errors(model, options.prompt)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--prompt", type=int, default=256, help="tokens in the prompt")
    parser.add_argument("--new", type=int, default=512, help="tokens to generate")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the command out")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.peer:
        _peer(options)
        return 0
    result: dict[str, Any] = {"torch": torch.__version__, "transformers": transformers.__version__}
    command = [sys.executable, "-m", "benchmarks.generation", "--peer", *arguments]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        _measure(options, peer, result)
    finally:
        peer.kill()
        print(text := json.dumps(result, indent=2))
        if options.json:
            options.json.write_text(text)
    is_fast = options.tiny or (
        result["share of the engine's rate"] >= _LEAST_SHARE_OF_ENGINE
        and result["speedup"] >= _LEAST_SPEEDUP
    )
    return 0 if is_fast and result["errors"]["kiln"] <= 1.5 * result["errors"]["eager"] else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main(sys.argv[1:]))
