"""Asks gpt-oss a question, with its experts left in MXFP4 as they are published.

Needs the `examples` extra. The default model is 13.8 GB, to download and to hold in memory;
`--time-layers` needs no download.
"""

import argparse
import dataclasses
import datetime
import sys
import time
from pathlib import Path

import gpt_oss_model
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from gpt_oss_model import Config, Model, Yarn

import jax_mxmma as mx

# The published repository holds the weights twice more, in folders that these leave out.
FILES = ["config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]
# The harmony format, without which the model does not work properly.
BEFORE_QUESTION = (
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
    "Knowledge cutoff: 2024-06\nCurrent date: {date}\n\nReasoning: {reasoning}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message."
    "<|end|><|start|>user<|message|>"
)
AFTER_QUESTION = "<|end|><|start|>assistant"
# Not <|end|>, which only closes the reasoning that comes before the answer.
STOPS = ("<|return|>", "<|call|>", "<|endoftext|>")
PUNCTUATION = {"<|start|>": "", "<|channel|>": " (", "<|message|>": "): ", "<|end|>": "\n\n"}

GPT_OSS_20B = Config(
    vocab_size=201088,
    hidden_size=2880,
    intermediate_size=2880,
    head_dim=64,
    num_attention_heads=64,
    num_key_value_heads=8,
    num_local_experts=32,
    num_experts_per_tok=4,
    layer_types=("sliding_attention", "full_attention") * 12,
    sliding_window=128,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    swiglu_limit=7.0,
    rope_scaling=Yarn(150000, 32.0, 4096, beta_fast=32.0, beta_slow=1.0, truncate=False),
)
TIMED_PROMPT, TIMED_PROMPTS, TIMED_TOKENS = 512, 3, 32


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", default="openai/gpt-oss-20b", help="a folder, or a name on the Hub")
    add("--prompt", default="Why is the sky blue?", help="what to ask the model")
    add("--tokens", type=int, default=1024, help="the most to generate, reasoning included")
    add("--reasoning", choices=("low", "medium", "high"), default="low", help="how much")
    add("--temperature", type=float, default=1.0, help="0 takes the likeliest token")
    add("--seed", type=int, default=0, help="for sampling")
    add("--a-format", choices=("mxint8",), help="round the experts' inputs to this, for speed")
    add("--time-layers", type=int, metavar="N", help="time N random layers of gpt-oss-20b instead")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    if not arguments.temperature >= 0:
        parser.error("--temperature must be at least 0")
    layers = len(GPT_OSS_20B.layer_types)
    if arguments.time_layers not in (None, *range(1, layers + 1)):
        parser.error(f"--time-layers must be from 1 to {layers}")
    return arguments


def find(model):
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=FILES))
    except (OSError, ValueError) as error:
        sys.exit(f"{model} is no folder, and could not be downloaded: {error}")


def encode(tokenizer, question, reasoning):
    before = BEFORE_QUESTION.format(date=datetime.date.today(), reasoning=reasoning)
    # Markers inside the question are only text.
    parts = (before, False), (question, True), (AFTER_QUESTION, False)
    ids = [tokenizer.encode(text, encode_special_tokens=is_text).ids for text, is_text in parts]
    return np.int32([token for part in ids for token in part])


def answer(folder, arguments):
    config = dataclasses.replace(Config.read(folder), a_format=arguments.a_format)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt = encode(tokenizer, arguments.prompt, arguments.reasoning)
    if len(prompt) + arguments.tokens > config.max_position_embeddings:
        sys.exit(f"The model's context holds {config.max_position_embeddings} tokens")
    model = Model(config, mx.load(folder))

    stream, times = tokenizer.decode_stream(), [time.perf_counter()]
    print(f"> {arguments.prompt}\n\nassistant", end="", flush=True)
    for token in model.generate(prompt, arguments.tokens, arguments.temperature, arguments.seed):
        times.append(time.perf_counter())
        name = tokenizer.id_to_token(token)
        if name in STOPS:
            break
        print(PUNCTUATION.get(name, stream.step(token) or ""), end="", flush=True)
    else:
        print(f"\n\nCut off by --tokens {arguments.tokens}.", end="")
    first, *rest = np.diff(times)
    print(f"\n\nCompiled, and read {len(prompt)} tokens, in {first:.1f} s.")
    if rest:
        print(f"Generated {len(rest)} more at a median of {1 / np.median(rest):.1f} tokens/s.")


def random_weights(config):
    """What `mx.load` returns for a model of these sizes."""
    rng = np.random.default_rng(0)

    def repeat(draw, shape, dtype):
        # Drawing billions of values would take minutes. A prime period keeps the rows distinct.
        return np.resize(draw(1_000_003).astype(dtype), shape)

    def plain(*shape):
        return jnp.asarray(repeat(lambda n: rng.normal(0, 0.02, n), shape, jnp.bfloat16))

    def packed(*shape):
        *rows, k = shape
        data = repeat(lambda n: rng.integers(256, size=n), (*rows, k // 2), np.uint8)
        scale = repeat(lambda n: rng.integers(119, 122, n), (*rows, k // 32), np.uint8)
        return mx.MXArray(data, scale, format="mxfp4", shape=shape, dtype=jnp.bfloat16)

    width, inner, experts = config.hidden_size, config.intermediate_size, config.num_local_experts
    queries = config.num_attention_heads * config.head_dim
    shared = config.num_key_value_heads * config.head_dim
    matrices = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, queries),
        "mlp.router": (experts, width),
    }
    stacks = {"gate_up_proj": (experts, 2 * inner, width), "down_proj": (experts, width, inner)}
    gain = jnp.ones(width, jnp.bfloat16)
    weights = {
        "model.embed_tokens.weight": plain(config.vocab_size, width),
        "model.norm.weight": gain,
        "lm_head.weight": plain(config.vocab_size, width),
    }
    for n in range(len(config.layer_types)):
        layer = {"input_layernorm.weight": gain, "post_attention_layernorm.weight": gain}
        layer["self_attn.sinks"] = plain(config.num_attention_heads)
        for name, shape in matrices.items():
            layer |= {f"{name}.weight": plain(*shape), f"{name}.bias": plain(shape[0])}
        for name, shape in stacks.items():
            layer[f"mlp.experts.{name}"] = packed(*shape)
            layer[f"mlp.experts.{name}_bias"] = plain(*shape[:2])
        weights |= {f"model.layers.{n}.{name}": weight for name, weight in layer.items()}
    return weights


def median_seconds(function, calls):
    """Leaves out the first call, which compiles."""
    times = []
    for arguments in calls:
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter())
    return np.median(np.diff(times))


def time_layers(whole, count):
    config = dataclasses.replace(whole, layer_types=whole.layer_types[:count])
    model = Model(config, random_weights(config))
    length = TIMED_PROMPT + 1 + TIMED_TOKENS
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=length, dtype=np.int32)
    cache, x = model.empty_cache(length), jnp.ones((1, config.hidden_size))

    prompts = [(tokens[:TIMED_PROMPT], cache, 0)] * (1 + TIMED_PROMPTS)
    singles = [(tokens[n : n + 1], cache, n) for n in range(TIMED_PROMPT, length)]
    output = median_seconds(gpt_oss_model.logits, [(config, model.head, x)] * (1 + TIMED_TOKENS))
    layers = len(whole.layer_types)
    print(f"Timed {count} of {layers} layers. The output layer takes {output * 1e3:.1f} ms.\n")
    print(f"{'tokens':>6}{'ms a layer':>12}{f'tokens/s with all {layers}':>24}")
    for size, calls in ((TIMED_PROMPT, prompts), (1, singles)):
        seconds = median_seconds(model.hidden, calls) / count
        print(f"{size:6}{seconds * 1e3:12.1f}{size / (layers * seconds + output):24.1f}")


def main():
    arguments = parse_arguments()
    if arguments.time_layers:
        time_layers(
            dataclasses.replace(GPT_OSS_20B, a_format=arguments.a_format), arguments.time_layers
        )
    else:
        answer(find(arguments.model), arguments)


if __name__ == "__main__":
    main()
