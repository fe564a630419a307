"""Calibrates SmolLM2-135M-Instruct on text that it writes itself, exports it, and scores it.

Needs the `examples` extra, and downloads 270 MB from Hugging Face the first time.
"""

import argparse
import functools
import json
import shutil
import time
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import llama
import numpy as np
import tokenizers
import tqdm

import jax_mxmma as mx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("mxfp4", "nvfp4", "mxfp8", "int4_1x32", "int4_1x64", "uint4_1x32", "uint4_1x64")
METHODS = ("nearest", "search", "gptq", "guided")
BATCH = 8
COPIED = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, passage = parser.add_argument, Path(__file__).with_name("passage.txt")
    add("folder", type=Path, help="where to export the model")
    add("--source", type=Path, help="a Llama's folder with a tied embedding, in place of SmolLM2")
    add("--format", choices=FORMATS, default="mxfp4", help="of the weights")
    add("--method", choices=METHODS, default="gptq", help="of rounding")
    add("--sequences", type=int, default=64, help="how many to calibrate on")
    add("--length", type=int, default=128, help="of each, in tokens")
    add("--texts", type=Path, nargs="+", default=[passage], help="to score")
    add("--text-tokens", type=int, default=1024, help="how many tokens of each to score")
    arguments = parser.parse_args()
    if min(arguments.sequences, arguments.length, arguments.text_tokens) < 1:
        parser.error("--sequences, --length and --text-tokens must be at least 1")
    for text in arguments.texts:
        if not text.is_file() or len(text.read_bytes().split()) < 2:
            parser.error(f"--texts holds {text}; expected a file of two words or more")
    if arguments.folder.exists():
        parser.error(f"folder is {arguments.folder}, which exists; expected a new one")
    return arguments


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def continue_layer(config, weights, x, position, cache):
    """One layer, for the token at `position` of each sequence. Sequences take the place of time."""

    def attend(query, key, value):
        keys, values = cache[0].at[:, :, position].set(key), cache[1].at[:, :, position].set(value)
        scores = jnp.einsum("hgtd,htsd->htgs", query, keys)
        shares = jax.nn.softmax(scores, where=jnp.arange(keys.shape[2]) <= position)
        return jnp.einsum("htgs,htsd->hgtd", shares, values), (keys, values)

    return llama.layer(config, weights, x, llama.rotary(config, position[None]), attend)


def write(config, weights, count, length):
    """`count` sequences that the model draws, each from a random first token."""
    weights = {name: weight.astype(jnp.float32) for name, weight in weights.items()}
    layers = [llama.Layer.pick(weights, n) for n in range(config.num_hidden_layers)]
    shape = config.num_key_value_heads, count, length, config.head_size
    caches = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in layers]
    logits, rng = jax.jit(functools.partial(llama.logits, config)), np.random.default_rng(0)
    tokens = [rng.integers(len(weights[llama.EMBEDDING]), size=count)]
    for position in tqdm.tqdm(np.arange(length - 1, dtype=np.int32), "Writing", unit="token"):
        x = llama.embed(weights, tokens[-1])
        for n, layer in enumerate(layers):
            x, caches[n] = continue_layer(config, layer, x, position, caches[n])
        totals = np.cumsum(np.asarray(jax.nn.softmax(logits(weights, x))), -1)
        tokens.append(np.sum(totals < rng.random((count, 1), np.float32) * totals[:, -1:], -1))
    return np.int32(tokens).T


@functools.partial(jax.jit, static_argnums=0)
def predict(config, weights, tokens):
    """Log probabilities of each token's successor, with float32 activations."""
    wide = {
        name: weight if isinstance(weight, mx.MXArray) else weight.astype(jnp.float32)
        for name, weight in weights.items()
    }
    forward = mx.quantized(functools.partial(llama.forward, config), dtype=jnp.float32)
    return jax.nn.log_softmax(forward(wide, tokens[:-1]))


def score(predicted, exact, tokens):
    """Perplexity, and the mean KL divergence from the `exact` predictions."""
    loss = -jnp.take_along_axis(predicted, tokens[1:, None], -1).mean()
    return jnp.exp(loss), jnp.sum(jnp.exp(exact) * (exact - predicted), -1).mean()


def compare(config, models, tokens):
    exact = predict(config, models["nothing"], tokens)
    print(f"{'quantised':12}{'perplexity':>12}{'KL':>8}")
    for name, weights in models.items():
        predicted = exact if name == "nothing" else predict(config, weights, tokens)
        print("{:12}{:12.2f}{:8.3f}".format(name, *score(predicted, exact, tokens)), flush=True)


def export(source, folder, weights):
    mx.export(folder, weights, config=json.loads((source / "config.json").read_bytes()))
    for name in COPIED:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def main():
    arguments = parse_arguments()
    files = ["config.json", "model.safetensors", *COPIED]
    source = arguments.source or Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=files)
    )
    config, weights = llama.Config.read(source), mx.load(source)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).compile()

    start, cpu_start = time.perf_counter(), time.process_time()
    sequences = write(config, weights, arguments.sequences, arguments.length)
    batches = np.array_split(sequences, -(-len(sequences) // BATCH))
    forward = jax.vmap(functools.partial(llama.forward, config), (None, 0))
    packed, report = mx.quantize_model(
        forward, weights, batches, arguments.format, method=arguments.method
    )
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    print(f"{report}\n\nThat took {seconds:.0f} s, and {cpu_seconds:.0f} s of CPU time.")

    export(source, arguments.folder, packed)

    models = {"nothing": weights, "projections": mx.load(arguments.folder)}
    for text in arguments.texts:
        tokens = tokenizer.encode(text.read_text("utf-8-sig", errors="replace")).ids
        tokens = np.int32(tokens[: arguments.text_tokens + 1])
        print(f"\n{len(tokens) - 1} tokens of {text.name}")
        compare(config, models, tokens)


if __name__ == "__main__":
    main()
