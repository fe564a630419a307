"""Quantises SmolLM2-135M-Instruct, saves it, and generates text from the saved weights.

Prints memory, tokens per second and perplexity beside the unquantised model's. Needs the
`examples` extra, and downloads 270 MB from Hugging Face the first time. The default text to score,
passage.txt, opens Charles Darwin's On the Origin of Species (1859), which is in the public domain.
"""

import argparse
import itertools
import math
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import llama
import numpy as np
import tokenizers

import jax_mxmma as mx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
FORMATS = ("mxfp8_e4m3", "mxfp8_e5m2", "mxint8", "mxfp6_e2m3", "mxfp6_e3m2", "nvfp4", "mxfp4")
FORMATS += ("int8_row", "int4_1x32", "uint4_1x64")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--formats",
        nargs="+",
        choices=(*FORMATS, "all"),
        default=["mxfp8_e4m3", "mxfp4"],
        help="of the weights",
    )
    add("--scale-rule", choices=("floor", "ceil", "rceil", "even"), default="floor", help="to use")
    add("--a-format", choices=FORMATS, help="of the activations; mxint8 is the quickest")
    add(
        "--cache-format",
        choices=(*FORMATS, "mxfp8", "int8_1x32"),
        help="of the keys and values, beside quantised weights",
    )
    add("--prompt", default="Why is the sky blue?", help="what to ask the model")
    add("--tokens", type=int, default=64, help="how many tokens to generate")
    add("--text", type=Path, default=Path(__file__).with_name("passage.txt"), help="to score")
    add("--text-tokens", type=int, default=1024, help="how many of its tokens to score")
    add("--save", type=Path, help="keep the quantised weights in this folder, a file a format")
    add("--simulate", action="store_true", help="run one layer through the gfx950 kernel too")
    add("--implementation", help="of the products: simulate:sm_90 runs NVIDIA's kernels on a CPU")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.text_tokens) < 2:
        parser.error("--tokens and --text-tokens must be at least 2")
    if not arguments.text.is_file():
        parser.error(f"--text is {arguments.text}, which is no file")
    if arguments.save and arguments.save.is_file():
        parser.error(f"--save is {arguments.save}, which is a file; expected a folder")
    if "all" in arguments.formats:
        arguments.formats = FORMATS
    return arguments


def quantize_through_file(weights, format, arguments):
    """Every matrix is a linear layer; the embedding table is the output layer too."""
    quantized, _ = mx.quantize_tree(weights, format, match="*", scale_rule=arguments.scale_rule)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.save or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        mx.save(folder / f"{format}.safetensors", quantized)
        return mx.load(folder / f"{format}.safetensors")


def expand(weights):
    return {
        name: mx.dequantize(weight) if isinstance(weight, mx.MXArray) else weight.astype("float32")
        for name, weight in weights.items()
    }


def generate(model, prompt, count):
    """The reply, and the median rate after the prompt, which compilation does not move."""
    stamped = [(token, time.perf_counter()) for token in model.generate(prompt, count)]
    tokens, times = zip(*stamped, strict=True)
    reply = itertools.takewhile(lambda token: token != model.config.eos_token_id, tokens)
    return list(reply), 1 / np.median(np.diff(times))


def simulate_layer(config, weights, prompt):
    """Runs the model's first product, on the prompt, in the generated GPU kernel."""
    gain, [weight], *_ = llama.Layer.pick(weights, 0).joined()
    x = llama.normalize(config, mx.dequantize(weights[llama.EMBEDDING][prompt]), gain)
    # The scaled matrix instruction needs MX floats on both sides. Other weights meet bfloat16.
    x = mx.quantize(x, "mxfp8") if weight.format.startswith("mxfp") else x.astype(jnp.bfloat16)
    a = np.asarray(mx.dequantize(x) if isinstance(x, mx.MXArray) else x, np.float64)
    b = np.asarray(mx.dequantize(weight), np.float64)
    result = mx.scaled_matmul(x, None, weight, None, implementation="simulate:gfx950")
    error = np.max(np.abs(np.asarray(result) - a @ b.T) / (np.abs(a) @ np.abs(b).T))
    if not error <= 1e-5:
        sys.exit(f"The simulated kernel disagrees with float64 by {error:.1e} of sum |a||b|")
    return (
        f"{weight.format}: layer 0's {len(a)}x{len(b)}x{a.shape[1]} query, key and value product "
        f"on simulated gfx950 agrees with float64 to {error:.1e} of sum |a||b|."
    )


def compare_with_the_cpu(model, weights, prompt, reply):
    """The model's logits after the prompt and two more tokens, beside those of the CPU kernels."""
    ours = model.logits(prompt, reply[:2])
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        theirs = llama.Model(model.config, jax.device_put(weights, cpu)).logits(prompt, reply[:2])
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    if not error <= 1e-3:
        sys.exit(f"The logits differ from the CPU's by {error:.1e} of the largest")
    return f"the logits agree with the CPU's to {error:.1e} of the largest."


def main():
    arguments = parse_arguments()
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=files))
    config = llama.Config.read(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt = np.int32(tokenizer.encode(CHAT.format(arguments.prompt)).ids)
    text = tokenizer.encode(arguments.text.read_text("utf-8-sig", errors="replace")).ids
    text = np.int32(text[: arguments.text_tokens + 1])
    if len(text) < 2:
        sys.exit(f"{arguments.text} is too short to score")
    if max(len(prompt) + arguments.tokens, len(text) - 1) > config.max_position_embeddings:
        sys.exit(f"The model's context holds {config.max_position_embeddings} tokens")

    original = mx.load(folder)
    replies, checks = {}, []
    print(f"Perplexity is over {len(text) - 1} tokens of {arguments.text.name}.\n")
    print(f"{'weights':12}{'MB':>8}{'cache MB':>10}{'tokens/s':>10}{'perplexity':>12}", end="")
    print(f"{'dequantised':>13}")
    for name in ("float32", "bfloat16", *arguments.formats):
        if name in FORMATS:
            weights = quantize_through_file(original, name, arguments)
        else:
            weights = {key: weight.astype(name) for key, weight in original.items()}
        is_packed = name in FORMATS
        a_format = arguments.a_format if is_packed else None
        cache_format = arguments.cache_format if is_packed else None
        model = llama.Model(config, weights, a_format, arguments.implementation, cache_format)
        replies[name], rate = generate(model, prompt, arguments.tokens)
        perplexity = model.perplexity(text)
        megabytes = sum(weight.nbytes for weight in weights.values()) / 1e6
        cache = model.cache_bytes(len(prompt) + arguments.tokens) / 1e6
        row = f"{name:12}{megabytes:8.1f}{cache:10.2f}{rate:10.1f}{perplexity:12.3f}"
        if is_packed:
            # Rounding an activation or a key turns any small difference into a whole step.
            is_exact = not (a_format or cache_format)
            reference = llama.Model(config, expand(weights)).perplexity(text)
            row += f"{reference:13.3f}"
            if is_exact and not math.isclose(perplexity, reference, rel_tol=1e-3):
                sys.exit(f"{row}\nThe two perplexities should agree to three digits")
            if arguments.simulate:
                checks.append(simulate_layer(config, weights, prompt))
            is_elsewhere = arguments.implementation or jax.default_backend() != "cpu"
            if is_elsewhere and is_exact:
                checks.append(
                    f"{name}: {compare_with_the_cpu(model, weights, prompt, replies[name])}"
                )
        print(row, flush=True)

    print(f"\n> {arguments.prompt}")
    for name in ("float32", *arguments.formats):
        print(f"\n{name}: {tokenizer.decode(replies[name])}")
    if checks:
        print("", *checks, sep="\n")


if __name__ == "__main__":
    main()
