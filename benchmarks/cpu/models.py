"""Whole models of random 4-bit weights, from one GGUF file, in the examples' code and llama.cpp."""

import ctypes
import dataclasses
import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ggml
import gguf
import jax
import jax.numpy as jnp
import numpy as np
from limits import THREADS

import jax_mxmma as mx

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import gpt_oss
import gpt_oss_model
import llama

PROMPT, GENERATED = 128, 64
TOKENS = np.int32(np.arange(PROMPT + GENERATED) * 7919 % 30000)
HEAD = 64
# The scales from which the blocks of each GGUF type draw theirs.
SCALES = {"MXFP4": np.uint8([118, 119, 120]), "Q4_0": np.float16([-0.004, -0.002, 0.001, 0.003])}
# A generator of tokens, the first of which comes when the prompt has been read.
Contender = Callable[[], Iterator[Any]]


@dataclasses.dataclass(frozen=True)
class Shapes:
    layers: int
    width: int
    heads: int
    shared_heads: int
    inner: int
    vocabulary: int
    experts: int = 0
    type: str = "MXFP4"

    def tensors(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Each tensor's names in GGUF and in Hugging Face's layout, and its shape."""
        width, inner, stack = self.width, self.inner, (self.experts,) * bool(self.experts)
        queries, shared = self.heads * HEAD, self.shared_heads * HEAD
        yield "token_embd.weight", "model.embed_tokens.weight", (self.vocabulary, width)
        yield "output_norm.weight", "model.norm.weight", (width,)
        matrices = [
            ("attn_q", "self_attn.q_proj", (queries, width)),
            ("attn_k", "self_attn.k_proj", (shared, width)),
            ("attn_v", "self_attn.v_proj", (shared, width)),
            ("attn_output", "self_attn.o_proj", (width, queries)),
        ]
        for name, shape in (
            ("gate", (inner, width)),
            ("up", (inner, width)),
            ("down", (width, inner)),
        ):
            matrices += [(f"ffn_{name}{'_exps' * len(stack)}", f"mlp.{name}_proj", stack + shape)]
        norm = "post_attention_norm" if stack else "ffn_norm"
        layer = [
            ("attn_norm.weight", "input_layernorm.weight", (width,)),
            (f"{norm}.weight", "post_attention_layernorm.weight", (width,)),
        ]
        if stack:
            yield "output.weight", "lm_head.weight", (self.vocabulary, width)
            matrices += [("ffn_gate_inp", "mlp.router", (self.experts, width))]
            layer += [("attn_sinks.weight", "self_attn.sinks", (self.heads,))]
            layer += [(f"{x}.bias", f"{y}.bias", shape[:-1]) for x, y, shape in matrices]
        layer += [(f"{x}.weight", f"{y}.weight", shape) for x, y, shape in matrices]
        for n in range(self.layers):
            yield from ((f"blk.{n}.{x}", f"model.layers.{n}.{y}", shape) for x, y, shape in layer)

    def bytes_per_token(self) -> float:
        """Of the matrices that one token is multiplied by."""
        shapes = [shape for name, _, shape in self.tensors() if _is_packed(name, shape)]
        used = [
            4 * x[1] * x[2] if len(x) == 3 else x[0] * x[1] for x in shapes[bool(self.experts) :]
        ]
        return sum(used) * (16 + SCALES[self.type].itemsize) / 32


MODELS = {
    "SmolLM2-135M": Shapes(30, 576, 9, 3, 1536, 49152),
    "Llama 1B": Shapes(16, 2048, 32, 8, 8192, 128256),
    "Llama 1B in Q4_0": Shapes(16, 2048, 32, 8, 8192, 128256, type="Q4_0"),
    "gpt-oss-20b, four layers": Shapes(4, 2880, 64, 8, 2880, 32768, experts=32),
}


def contenders(shapes: Shapes) -> dict[str, Contender]:
    """By the format of our activations, and llama.cpp if it is installed."""
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(shapes, path := Path(folder, "model.gguf"))
        loaded, peers = (
            mx.load(path, progress=False),
            {"llama.cpp": _peer(path)} if ggml.is_installed() else {},
        )
    weights = {ours: loaded.pop(name) for name, ours, _ in shapes.tensors()}
    build = _gpt_oss if shapes.experts else _llama
    found = {
        name: functools.partial(model.generate, TOKENS[:PROMPT], GENERATED)
        for name, model in zip(("mxint8", "float32"), build(shapes, weights), strict=True)
    }
    return found | peers


def time_turn(contender: Contender) -> tuple[float, float]:
    """Seconds for each token of the prompt, and the median for one that is generated."""
    times = [time.perf_counter(), *(time.perf_counter() for _ in contender())]
    first, *rest = np.diff(times)
    return first / PROMPT, np.median(rest)


def _is_packed(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and name.endswith("weight") and "gate_inp" not in name


def _llama(shapes: Shapes, weights: dict[str, Any]) -> list[Any]:
    sizes = shapes.width, shapes.layers, shapes.heads, shapes.shared_heads
    config = llama.Config(*sizes, 4096, rms_norm_eps=1e-5, rope_theta=1e4, eos_token_id=0)
    return [llama.Model(config, weights, a_format) for a_format in ("mxint8", None)]


def _gpt_oss(shapes: Shapes, weights: dict[str, Any]) -> list[Any]:
    def interleave(gate: jax.Array, up: jax.Array) -> jax.Array:
        return jnp.stack([gate, up], 2).reshape(len(gate), -1, *gate.shape[2:])

    for mlp in (f"model.layers.{n}.mlp" for n in range(shapes.layers)):
        for part, suffix in (("weight", ""), ("bias", "_bias")):
            gate, up, down = (weights.pop(f"{mlp}.{x}_proj.{part}") for x in ("gate", "up", "down"))
            weights[f"{mlp}.experts.gate_up_proj{suffix}"] = jax.tree.map(interleave, gate, up)
            weights[f"{mlp}.experts.down_proj{suffix}"] = down
    whole = gpt_oss.GPT_OSS_20B
    sizes = {"vocab_size": shapes.vocabulary, "layer_types": whole.layer_types[: shapes.layers]}
    configs = [dataclasses.replace(whole, **sizes, a_format=x) for x in ("mxint8", None)]
    return [gpt_oss_model.Model(config, dict(weights)) for config in configs]


def _write_gguf(shapes: Shapes, path: Path) -> None:
    file = gguf.GGUFWriter(path, "gpt-oss" if shapes.experts else "llama")
    settings = {
        "block_count": shapes.layers, "context_length": 4096, "embedding_length": shapes.width,
        "feed_forward_length": shapes.inner, "head_count": shapes.heads,
        "head_count_kv": shapes.shared_heads, "key_length": HEAD, "value_length": HEAD,
        "layer_norm_rms_eps": 1e-5, "vocab_size": shapes.vocabulary, "tokenizer_model": "none",
    }  # fmt: skip
    if shapes.experts:
        settings |= {"expert_count": shapes.experts, "expert_used_count": 4, "sliding_window": 128}
        settings["expert_feed_forward_length"] = shapes.inner
    for name, value in settings.items():
        getattr(file, f"add_{name}")(value)
    for name, _, shape in shapes.tensors():
        rng = np.random.default_rng(list(name.encode()))
        if _is_packed(name, shape):
            count = np.prod(shape) // 32
            scales = rng.choice(SCALES[shapes.type], (count, 1)).view(np.uint8)
            codes = np.frombuffer(rng.bytes(16 * count), np.uint8).reshape(count, 16)
            blocks = np.concatenate([scales, codes], 1).reshape(*shape[:-1], -1)
            file.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[shapes.type])
        else:
            file.add_tensor(name, np.float32(rng.normal("norm" in name, 0.02, shape)))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _peer(path: Path) -> Contender:
    import llama_cpp as c

    c.llama_backend_init()
    c.llama_log_set(ctypes.cast(ggml.SILENCE, c.llama_log_callback), None)
    model = c.llama_model_load_from_file(bytes(path), c.llama_model_default_params())
    settings = c.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 256, THREADS, THREADS
    context = c.llama_init_from_model(model, settings)

    def generate() -> Iterator[None]:
        """It chooses no token, which we do."""
        c.llama_memory_clear(c.llama_get_memory(context), True)
        for tokens in np.split(TOKENS[:-1], range(PROMPT, len(TOKENS) - 1)):
            array = (c.llama_token * len(tokens))(*tokens)
            assert c.llama_decode(context, c.llama_batch_get_one(array, len(tokens))) == 0
            yield c.llama_synchronize(context)

    return generate
