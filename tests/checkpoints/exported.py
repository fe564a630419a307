"""Reads an export by the rules of compressed-tensors' layout alone, and makes weights for one."""

import json
import re

import checkpoint_files as files
import jax
import ml_dtypes
import numpy as np
import reference

import jax_mxmma as mx

ONES = np.ones((4, 32), np.float32)


def weight(format, *shape, size=1.0, axis=-1):
    values = np.random.default_rng(shape).normal(size=shape) * size
    return mx.quantize(values.astype(np.float32), format, axis=axis)


def join(*parts):
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def unpack_words(words, bits, length):
    """The signed integers in each row of int32, which stores them plus half of their range."""
    assert words.dtype == np.int32 and words.shape[1] == -(-length * bits // 32)
    codes = (words[..., None] >> np.arange(0, 32, bits)) % 2**bits
    return codes.reshape(len(words), -1)[:, :length] - 2 ** (bits - 1)


class Exported:
    def __init__(self, folder, tensors, options=None, **config):
        mx.export(folder, tensors, config=config, **options or {})
        self.config = json.loads((folder / "config.json").read_text())
        self.quantization = self.config.get("quantization_config")
        self.stored = files.read(folder / "model.safetensors")[0]

    def group(self, layer):
        """That of a linear layer, or None if it is plain. Servers' ways of ranking must agree."""

        def is_named(target):
            return re.match(target[3:], layer) if target.startswith("re:") else target == layer

        if any(map(is_named, self.quantization["ignore"])):
            return None
        groups = self.quantization["config_groups"].values()
        found = [group for group in groups if any(map(is_named, group["targets"]))]
        (found,) = found or [group for group in groups if "Linear" in group["targets"]] or [None]
        return found

    def values(self, layer):
        scheme = self.group(layer)["weights"]
        zero = 0
        if self.group(layer)["format"] == "pack-quantized":
            bits, (n, k) = scheme["num_bits"], self.stored[f"{layer}.weight_shape"]
            elements = unpack_words(self.stored[f"{layer}.weight_packed"], bits, k)
            if not scheme["symmetric"]:
                zero = unpack_words(self.stored[f"{layer}.weight_zero_point"].T, bits, n).T
                zero = zero.repeat(scheme.get("group_size", k), 1)
        elif scheme["num_bits"] == 4:
            codes = reference.unpack(self.stored[f"{layer}.weight_packed"], 4)
            elements = codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn)
        else:
            elements = self.stored[f"{layer}.weight"]
        scale = self.stored[f"{layer}.weight_scale"]
        scale = 2.0 ** (scale - 127.0) if scale.dtype == np.uint8 else scale.astype(np.float64)
        scale = np.atleast_2d(scale / self.stored.get(f"{layer}.weight_global_scale", 1))
        n, k = elements.shape
        rows, columns = {
            "tensor": (n, k),
            "channel": (1, k),
            "block": scheme.get("block_structure"),
        }.get(scheme["strategy"], (1, scheme.get("group_size")))
        assert scale.shape == (-(-n // rows), -(-k // columns))
        elements = elements.astype(np.float64) - zero
        return elements * scale.repeat(rows, 0).repeat(columns, 1)[:n, :k]

    def assert_holds(self, layer, q):
        expected = mx.dequantize(q) if isinstance(q, mx.MXArray) else q
        np.testing.assert_allclose(self.values(layer), expected, rtol=3e-7)
