"""Fine-tunes SmolLM2-135M-Instruct with LoRA on a 4-bit base, then merges and exports it.

Run it again to resume, or with more steps to go on. It learns this project's manual, unless you
give it a text. Needs the `examples` extra, and downloads 270 MB from Hugging Face the first time.
"""

import argparse
import functools
import json
import shutil
import sys
import zlib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import huggingface_hub
import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
import tokenizers
import tqdm

import jax_mxmma as mx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COPIED = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
# What llama.py takes for granted.
NEEDED = {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": None}
MANUAL = sorted(Path(__file__).parents[1].glob("docs/*.md"))
FORMATS = ("nvfp4", "mxfp4", "int4_1x32", "int4_1x64", "uint4_1x32", "uint4_1x64")
CHECKPOINT = "checkpoint.safetensors"
MOST_HELD_OUT = 16


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, help=f"for {CHECKPOINT}, and for the exported model/")
    add("--source", type=Path, help="a Llama's folder with a tied embedding, in place of SmolLM2")
    add("--text", type=Path, help="a UTF-8 file to learn, in place of the manual")
    add("--format", choices=FORMATS, default="nvfp4", help="of the base")
    add("--merged-format", choices=(*FORMATS, "int8_row"), default="int8_row", help="to export in")
    add("--rank", type=int, default=8, help="of the adapters")
    add("--learning-rate", type=float, default=2e-3, help="of Adam")
    add("--steps", type=int, default=60, help="to reach, counting those of earlier runs")
    add("--batch", type=int, default=2, help="sequences in a step")
    add("--length", type=int, default=128, help="tokens in a sequence")
    add("--save-every", type=int, default=10, help="steps between checkpoints")
    arguments = parser.parse_args()
    for name in ("rank", "learning_rate", "steps", "batch", "length", "save_every"):
        if not 0 < (value := getattr(arguments, name)) < np.inf:
            parser.error(f"--{name.replace('_', '-')} is {value}; expected a positive number")
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text is {arguments.text}, which is no file")
    folder = arguments.folder
    if folder.is_file() or ((folder / "model").exists() and not (folder / CHECKPOINT).exists()):
        parser.error(f"folder is {folder}, which is in use; expected a new one or an earlier run's")
    return arguments


class Adapted(NamedTuple):
    """The matrix `base + up @ down`. Training never forms it, since that would expand `base`."""

    base: jax.Array
    down: jax.Array
    up: jax.Array


def adapted_linear(x, matrices, linear=llama.linear):
    def multiply(w):
        if isinstance(w, Adapted):
            return linear(x, [w.base]) + linear(linear(x, [w.down]), [w.up])
        return linear(x, [w])

    return jnp.concatenate([multiply(w) for w in matrices], axis=-1)


def mean_loss(config, adapters, base, sequences):
    """Plain JAX, to which `mx.quantized` can give a packed base."""
    weights = base | {name: Adapted(base[name], *pair) for name, pair in adapters.items()}
    # The model stays as it is written: only its linear layer is swapped, while JAX traces it.
    with mock.patch.object(llama, "linear", adapted_linear):
        logits = jax.vmap(functools.partial(llama.forward, config, weights))(sequences[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, sequences[:, 1:]).mean()


def new_adapters(shapes, rank):
    """Each `up` is zero, so training starts from the base."""
    rng = np.random.default_rng(0)
    return {
        name: (np.float32(rng.normal(size=(rank, k)) / k**0.5), np.zeros((n, rank), np.float32))
        for name, (n, k) in sorted(shapes.items())
    }


def batch_at(step, sequences, size):
    """Each epoch has its own order. It follows from `step` alone, so no reader's state is saved."""
    epoch, index = divmod(step, len(sequences) // size)
    order = np.random.default_rng(epoch).permutation(len(sequences))
    return sequences[order[index * size : (index + 1) * size]]


def read_sequences(arguments, source):
    """Those to train on, and those held out: a tenth of the text at most, from all over it."""
    files = [arguments.text] if arguments.text else MANUAL
    text = "\n".join(file.read_text("utf-8-sig", errors="replace") for file in files)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).compile()
    tokens, size = np.int32(tokenizer.encode(text).ids), arguments.length + 1
    if len(tokens) < (fewest := max(10, 2 * arguments.batch) * size):
        sys.exit(f"The text has {len(tokens)} tokens; this --batch and --length need {fewest}")
    sequences = tokens[: len(tokens) // size * size].reshape(-1, size)
    sequences = np.random.default_rng(0).permutation(sequences)
    count = min(len(sequences) // 10, MOST_HELD_OUT)
    return sequences[count:], sequences[:count]


def describe(arguments, source, sequences):
    """All that a run's result depends on, but for its number of steps."""
    names = ("format", "rank", "learning_rate", "batch", "length")
    settings = {f"--{name.replace('_', '-')}": getattr(arguments, name) for name in names}
    checksums = [zlib.crc32(file.read_bytes()) for file in sorted(source.glob("*.safetensors"))]
    return settings | {"--source": checksums, "--text": zlib.crc32(sequences.tobytes())}


def save(path, settings, step, state):
    """One file holds everything, and `mx.save` replaces it whole or not at all."""
    note = np.frombuffer(json.dumps([settings, step]).encode(), np.uint8)
    leaves = {jax.tree_util.keystr(key): x for key, x in jax.tree.leaves_with_path(state)}
    mx.save(path, leaves | {"note": note})


def resume(path, settings, state):
    """The steps that are done, and the state after them."""
    if not path.exists():
        return 0, state
    saved = mx.load(path)
    old_settings, step = json.loads(saved["note"].tobytes())
    if changed := [name for name in settings if settings[name] != old_settings[name]]:
        sys.exit(f"{path} is from another {' and '.join(changed)}; give the same, or a new folder")
    return step, jax.tree.map_with_path(lambda key, _: saved[jax.tree_util.keystr(key)], state)


def train(arguments, settings, loss, adapters, base, sequences):
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(arguments.learning_rate))

    @jax.jit
    def update(state, base, batch):
        adapters, moments = state
        value, gradients = jax.value_and_grad(loss)(adapters, base, batch)
        updates, moments = optimiser.update(gradients, moments)
        return (optax.apply_updates(adapters, updates), moments), value

    path = arguments.folder / CHECKPOINT
    done, state = resume(path, settings, (adapters, optimiser.init(adapters)))
    if done > arguments.steps:
        sys.exit(f"--steps is {arguments.steps}, but {path} is already at step {done}")
    steps = tqdm.trange(done + 1, arguments.steps + 1, initial=done, total=arguments.steps)
    for step in steps:
        state, value = update(state, base, batch_at(step - 1, sequences, arguments.batch))
        if not np.isfinite(value):
            sys.exit(f"The loss is {value} at step {step}; expected a lower --learning-rate")
        steps.set_postfix(loss=f"{value:.3f}")
        if step % arguments.save_every == 0 or step == arguments.steps:
            save(path, settings, step, state)
    return state[0]


def merge(original, base, adapters, format):
    """The base's values lie on a 4-bit grid, so 4 bits would round most of a small change away.

    Eight bits keep it. For four, it joins the original weights, which lie between the grid's
    points: there it tips as many roundings as it takes to keep the change on average.
    """
    merged = dict(original)
    for name, (down, up) in adapters.items():
        start = original[name] if format in FORMATS else mx.dequantize(base[name])
        merged[name] = start.astype(jnp.float32) + jnp.matmul(up, down, precision="highest")
    return mx.quantize_tree(merged, format)[0]


def export(source, config, folder, weights):
    mx.export(folder, weights, config=config, overwrite=True)
    for name in COPIED:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def widen(weights):
    """With plain weights in float32, so that no product rounds its input."""
    return {k: w if isinstance(w, mx.MXArray) else w.astype("float32") for k, w in weights.items()}


def main():
    arguments = parse_arguments()
    files = ["config.json", "model.safetensors", *COPIED]
    source = arguments.source or Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=files)
    )
    config = json.loads((source / "config.json").read_bytes())
    if differing := {key: config.get(key) for key in NEEDED if config.get(key) != NEEDED[key]}:
        sys.exit(f"--source has {differing}; expected {NEEDED}")
    sequences, held_out = read_sequences(arguments, source)
    original = mx.load(source)
    base, report = mx.quantize_tree(original, arguments.format)
    base = widen(base)
    adapters = new_adapters({name: base[name].shape for name in report}, arguments.rank)
    loss = mx.quantized(functools.partial(mean_loss, llama.Config.read(source)), dtype=jnp.float32)
    score = jax.jit(loss)

    def show(title, adapters, weights):
        value = np.mean([score(adapters, weights, sequence[None]) for sequence in held_out])
        print(f"Held-out loss {title}: {value:.4f}", flush=True)

    show("before", adapters, base)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    settings = describe(arguments, source, sequences)
    adapters = train(arguments, settings, loss, adapters, base, sequences)
    show("after", adapters, base)
    folder = arguments.folder / "model"
    export(source, config, folder, merge(original, base, adapters, arguments.merged_format))
    show(f"of {folder}", {}, widen(mx.load(folder)))


if __name__ == "__main__":
    main()
