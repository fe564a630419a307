"""SmolLM2 with 4,096 positions in its cache, in each format, beside llama.cpp.

    python benchmarks/cpu/cache.py [--text alice29.txt]

Both sides read the same Q8_0 weights, and round the activations that meet them to 8 bits. It needs
the `examples` extra and `gguf`. llama.cpp comes with `llama-cpp-python`, and is optional.
"""

import argparse
import ctypes
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ggml
import gguf
import huggingface_hub
import jax
import jax.numpy as jnp
import models
import numpy as np
import tokenizers
from limits import THREADS

import jax_mxmma as mx

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import generate
import llama

POSITIONS, TURN, PROMPT = 4096, 16, 128
SHAPES = models.MODELS["SmolLM2-135M"]
Q8_0 = gguf.GGMLQuantizationType.Q8_0


class Ours:
    def __init__(self, config: llama.Config, weights: dict[str, Any], format: str) -> None:
        self.model = llama.Model(
            config, weights, "mxint8", None, None if format == "float32" else format
        )
        self.bytes, self.perplexity = self.model.cache_bytes(POSITIONS), self.model.perplexity
        # The time does not depend on what the cache holds, so one prompt's rows are repeated.
        self.token, cache = self.model.start(self.model.weights, models.TOKENS[:PROMPT], PROMPT)

        def repeated(leaf: jax.Array) -> jax.Array:
            return jnp.concatenate([leaf] * (POSITIONS // PROMPT), leaf.shape.index(PROMPT))

        self.cache = jax.tree.map(repeated, cache)

    def turn(self) -> Iterator[Any]:
        for position in np.arange(POSITIONS - TURN, POSITIONS, dtype=np.int32):
            self.token, self.cache = self.model.step(
                self.model.weights, self.token, position, self.cache
            )
            yield self.token.item()


class Peer:
    """llama.cpp's defaults, but for the type of its cache. It chooses no token, which we do."""

    def __init__(self, path: Path, format: str) -> None:
        import llama_cpp as c

        c.llama_backend_init()
        c.llama_log_set(ctypes.cast(ggml.SILENCE, c.llama_log_callback), None)
        model = c.llama_model_load_from_file(bytes(path), c.llama_model_default_params())
        kind, settings = gguf.GGMLQuantizationType[format.upper()], c.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = POSITIONS, THREADS, THREADS
        settings.type_k = settings.type_v = kind
        self.c, self.context = c, c.llama_init_from_model(model, settings)
        self.memory = c.llama_get_memory(self.context)
        block, size = gguf.GGML_QUANT_SIZES[kind]
        self.bytes = (
            2 * SHAPES.layers * SHAPES.shared_heads * models.HEAD * POSITIONS // block * size
        )

    def turn(self) -> Iterator[Any]:
        held = self.c.llama_memory_seq_pos_max(self.memory, 0) + 1
        for first in range(held, POSITIONS - TURN, PROMPT):
            self._read(models.TOKENS[: min(PROMPT, POSITIONS - TURN - first)])
        self.c.llama_memory_seq_rm(self.memory, 0, POSITIONS - TURN, -1)
        return (self._read(models.TOKENS[i : i + 1]) for i in range(TURN))

    def perplexity(self, tokens: np.ndarray) -> float:
        self.c.llama_memory_clear(self.memory, True)
        losses = []
        for first in range(0, len(tokens) - 1, PROMPT):
            own = tokens[first : first + PROMPT + 1]
            self._read(own[:-1], is_scored=True)
            shape = len(own) - 1, SHAPES.vocabulary
            logits = np.ctypeslib.as_array(self.c.llama_get_logits(self.context), shape)
            losses += [
                *-np.asarray(jax.nn.log_softmax(logits.copy()))[np.arange(shape[0]), own[1:]]
            ]
        return np.exp(np.mean(losses, dtype=np.float64))

    def _read(self, tokens: np.ndarray, is_scored: bool = False) -> None:
        array = (self.c.llama_token * len(tokens))(*tokens)
        batch = self.c.llama_batch_get_one(array, len(tokens))
        if is_scored:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        assert self.c.llama_decode(self.context, batch) == 0
        self.c.llama_synchronize(self.context)


def paired_rows(name: str, count: int) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head, and transformers those half a head apart."""
    rows = np.arange(count)
    is_rotated = "attn_q" in name or "attn_k" in name
    return rows.reshape(-1, 2, models.HEAD // 2).mT.ravel() if is_rotated else rows


def write_gguf(folder: Path, config: llama.Config, path: Path) -> None:
    file, weights = gguf.GGUFWriter(path, "llama"), mx.load(folder, progress=False)
    settings = {
        "block_count": SHAPES.layers, "context_length": config.max_position_embeddings,
        "embedding_length": SHAPES.width, "feed_forward_length": SHAPES.inner,
        "head_count": SHAPES.heads, "head_count_kv": SHAPES.shared_heads,
        "layer_norm_rms_eps": config.rms_norm_eps, "rope_freq_base": config.rope_theta,
        "vocab_size": SHAPES.vocabulary, "tokenizer_model": "none",
    }  # fmt: skip
    for name, value in settings.items():
        getattr(file, f"add_{name}")(value)
    for name, ours, shape in SHAPES.tensors():
        x = np.float32(weights[ours])[paired_rows(name, shape[0])]
        if x.ndim == 1:
            file.add_tensor(name, x)
        else:
            file.add_tensor(name, gguf.quants.quantize(x, Q8_0), raw_dtype=Q8_0)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def seconds(contender: Ours | Peer) -> float:
    """The median for a token, in one turn."""
    tokens = contender.turn()
    return np.median(np.diff([time.perf_counter(), *(time.perf_counter() for _ in tokens)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--formats", nargs="*", default=["float32", "mxfp8", "mxint8", "nvfp4"], help="our caches")
    add("--peers", nargs="*", default=["f16", "q8_0"], help="llama.cpp's caches")
    add("--rounds", type=int, default=7, help="of 16 tokens for each contender, in turns")
    add("--text", type=Path, help="also gives the perplexity of its first 4,096 tokens")
    arguments = parser.parse_args()
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(huggingface_hub.snapshot_download(generate.MODEL, allow_patterns=files))
    config = llama.Config.read(folder)
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(folder, config, path := Path(scratch, "model.gguf"))
        loaded, peers = mx.load(path, progress=False), arguments.peers * ggml.is_installed()
        contenders: dict[str, Any] = {f"llama.cpp, {x}": Peer(path, x) for x in peers}
    weights = {
        ours: loaded[name][np.argsort(paired_rows(name, shape[0]))]
        for name, ours, shape in SHAPES.tensors()
    }
    contenders |= {x: Ours(config, weights, x) for x in arguments.formats}
    columns = {"MB": [f"{x.bytes / 1e6:.1f}" for x in contenders.values()]}
    if arguments.text:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        text = tokenizer.encode(arguments.text.read_text("utf-8-sig", errors="replace")).ids
        tokens = np.int32(text[: POSITIONS + 1])
        columns["perplexity"] = [f"{x.perplexity(tokens):.3f}" for x in contenders.values()]
    if arguments.rounds:
        rounds = [[*map(seconds, contenders.values())] for _ in range(arguments.rounds + 1)][1:]
        columns["tokens/s"] = [f"{1 / x:.1f}" for x in np.median(rounds, 0)]
    rule = ["---", *["--:"] * len(columns)]
    for row in ["cache", *columns], rule, *zip(contenders, *columns.values(), strict=True):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
