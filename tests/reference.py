"""Random operands and their float64 product, in NumPy and apart from the package's own tables."""

import ml_dtypes as md
import numpy as np

from jax_mxmma import MXArray

# name: (element type, bits, block, scale type, constant factor)
SCALED = {
    "mxfp8_e4m3": (md.float8_e4m3fn, 8, 32, md.float8_e8m0fnu, 1),
    "mxfp8_e5m2": (md.float8_e5m2, 8, 32, md.float8_e8m0fnu, 1),
    "mxfp6_e2m3": (md.float6_e2m3fn, 6, 32, md.float8_e8m0fnu, 1),
    "mxfp6_e3m2": (md.float6_e3m2fn, 6, 32, md.float8_e8m0fnu, 1),
    "mxfp4": (md.float4_e2m1fn, 4, 32, md.float8_e8m0fnu, 1),
    "mxint8": (np.int8, 8, 32, md.float8_e8m0fnu, 2.0**-6),
    "nvfp4": (md.float4_e2m1fn, 4, 16, md.float8_e4m3fn, 1),
}
# With float32 scales, name: the columns and rows that share one, where None is all of them.
FLOAT_SCALED = {
    "fp8_1x128": (128, 1),
    "fp8_128x128": (128, 128),
    "fp8_row": (None, 1),
    "fp8_tensor": (None, None),
}
# name: (element type, block or None, scale type, the part that says where zero lies)
INTEGERS = {
    f"{element}_{shape}{suffix}{'_offset' * (zero == 'offset')}": (element, block, scale, zero)
    for element in ("int4", "uint4", "int8", "uint8")
    for shape, block in {"1x32": 32, "1x64": 64, "1x128": 128, "row": None}.items()
    for suffix, scale in {"": np.float32, "_bf16": md.bfloat16, "_f16": np.float16}.items()
    for zero in (("zero_point", "offset") if element[0] == "u" else (None,))
}
PLAIN = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
QUANTISED = (*SCALED, *FLOAT_SCALED)
RISING_PAIRS = np.array([0x4, 0x8, 0xC, 0x9, 0xD, 0xE], np.uint8)


def pack(codes, bits):
    """Joins codes into one little-endian string of bits along the last axis."""
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    stream = stream.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(stream, axis=-1, bitorder="little")


def unpack(data, bits):
    stream = np.unpackbits(np.asarray(data).view(np.uint8), axis=-1, bitorder="little")
    stream = stream.reshape(*stream.shape[:-1], stream.shape[-1] // bits, bits)
    return np.packbits(stream, axis=-1, bitorder="little")[..., 0]


def random_plain(rng, dtype, shape):
    dtype = np.dtype(dtype)
    if "int" in dtype.name:
        info = md.iinfo(dtype)
        return rng.integers(info.min, info.max + 1, shape).astype(dtype)
    return rng.normal(size=shape).astype(dtype)


def random_operand(rng, format, shape):
    """`(data, scale)` as stored: any finite code, and a different scale in every block."""
    if format in FLOAT_SCALED:
        blocks = -(-shape[-1] // 128) if FLOAT_SCALED[format][0] else 1
        scale = np.exp2(rng.uniform(-6, 4, (*shape[:-1], blocks)), dtype=np.float32)
        return random_operand(rng, "mxfp8_e4m3", shape)[0], scale
    if format not in SCALED:
        return random_plain(rng, format, shape), None
    element, bits, block, scale_type, _ = SCALED[format]
    *rows, k = shape
    blocks = -(-k // block)
    every_code = np.arange(1 << bits, dtype=np.uint8)
    codes = rng.choice(every_code[np.isfinite(every_code.view(element).astype(float))], shape)
    if bits < 8:
        data = pack(np.pad(codes, [(0, 0)] * len(rows) + [(0, blocks * block - k)]), bits)
    else:
        data = codes.view(element)
    low, high = (121, 131) if scale_type is md.float8_e8m0fnu else (0x20, 0x50)
    return data, rng.integers(low, high, (*rows, blocks), dtype=np.uint8).view(scale_type)


def decode(format, data, scale=None):
    """The float64 values of an operand."""
    if format in FLOAT_SCALED:
        values, k = np.asarray(data).view(md.float8_e4m3fn).astype(np.float64), data.shape[-1]
        return values * np.repeat(np.float64(scale), FLOAT_SCALED[format][0] or k, -1)[..., :k]
    if format not in SCALED:
        return np.asarray(data).astype(np.float64)
    element, bits, block, scale_type, factor = SCALED[format]
    values = unpack(data, bits).view(element).astype(np.float64) * factor
    scale = np.asarray(scale).view(np.uint8)
    if scale_type is md.float8_e8m0fnu:
        scale = np.where(scale == 255, np.nan, 2.0 ** (scale - 127.0))
    else:
        scale = scale.view(scale_type).astype(np.float64)
    return values * np.repeat(scale, block, axis=-1)[..., : values.shape[-1]]


def random_index(rng, shape):
    """The index of a sparse `[..., K]` operand, with a different pattern in every group."""
    return pack(rng.choice(RISING_PAIRS, (*shape[:-1], shape[-1] // 4)), 4)


def densify(values, index):
    values = np.asarray(values).astype(np.float64)
    kept = values.shape[-1]
    columns = 4 * (np.arange(kept) // 2) + unpack(index, 2)[..., :kept]
    dense = np.zeros((*values.shape[:-1], 2 * kept))
    np.put_along_axis(dense, columns, values, axis=-1)
    return dense


def assert_product(actual, a, b, tolerance=1e-5):
    """Checks every element of `actual` against `a @ b.T`, from float64 values."""
    actual = np.asarray(actual)
    k = min(a.shape[-1], b.shape[-1])
    a, b = a[..., :k], np.swapaxes(b[..., :k], -1, -2)
    with np.errstate(invalid="ignore", over="ignore"):
        exact = a @ b
        assert actual.shape == exact.shape
        if actual.dtype.kind == "i":
            np.testing.assert_array_equal(actual, exact)
            return
        bound = tolerance * (np.abs(a) @ np.abs(b))
        if actual.dtype != np.float32:
            bound += float(md.finfo(actual.dtype).eps) / 2 * (np.abs(exact) + bound)
        # Results below the normal range may be flushed to zero.
        bound += float(md.finfo(actual.dtype).tiny)
        largest = float(md.finfo(actual.dtype).max)
        actual = actual.astype(np.float64)
        overflowed = (np.abs(exact) + bound >= largest) & (actual == np.sign(exact) * np.inf)
        close = (np.abs(actual - exact) <= bound) & np.isfinite(exact)
    wrong = ~(close | overflowed | (actual == exact) | (np.isnan(actual) & np.isnan(exact)))
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} elements are wrong, first at {np.argwhere(wrong)[0]}: "
        f"got {actual[wrong][0]}, expected {exact[wrong][0]}"
    )


def random_nvfp4(rng, shape):
    """An array with another global scale in every row, and its values."""
    parts = random_operand(rng, "nvfp4", shape)
    global_scale = rng.uniform(0.1, 10, (*shape[:-1], 1)).astype(np.float32)
    q = MXArray(*parts, global_scale, format="nvfp4", shape=shape)
    return q, decode("nvfp4", *parts)[..., : shape[-1]] * global_scale


def random_integers(rng, name, shape):
    """An array with any codes and a scale of either sign in every block, and its values."""
    element, block, scale_type, zero = INTEGERS[name]
    (*rows, k), bits = shape, int(element[-1])
    blocks = (*rows, -(-k // block) if block else 1)
    codes = random_plain(rng, element, shape)
    scale = (rng.choice([-1, 1], blocks) * np.exp2(rng.uniform(-9, 1, blocks))).astype(scale_type)

    def each(x):
        return np.repeat(x.astype(np.float64), block or k, -1)[..., :k]

    values, parts = codes.astype(np.float64) * each(scale), {}
    if zero:
        # GPTQ's first version can hold one more than the largest code.
        points = rng.integers(0, min(1 << bits, 255) + 1, blocks, dtype=np.uint8)
        # Half of the offsets all but cancel an element, as MLX's do.
        places = points + rng.uniform(-1, 1, blocks) * rng.integers(0, 2, blocks)
        offset = (-places * scale.astype(np.float64)).astype(scale_type)
        parts = {zero: offset if zero == "offset" else points}
        values += each(offset) if zero == "offset" else -each(points) * each(scale)
    padded = np.pad(codes.view(np.uint8), [(0, 0)] * len(rows) + [(0, k % 2 * (bits == 4))])
    family = "_".join(name.split("_")[:2])
    return MXArray(pack(padded, bits), scale, format=family, shape=shape, **parts), values


def assert_biased(out, a, b, bias, tolerance=1e-5):
    """The bias is one more term of each sum."""
    batch = np.broadcast_shapes(b.shape[:-2], bias.shape[:-1])
    b, bias = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (b, bias[..., None]))
    ones = np.ones((*a.shape[:-1], 1))
    terms = np.concatenate([a, ones], -1), np.concatenate([b, np.float64(bias)], -1)
    assert_product(out, *terms, tolerance)


def matrix_of_rows(sizes, rows):
    """The group of each row. Those of none get the number after the last."""
    sizes = np.clip(np.int64(sizes), 0, rows)
    return np.repeat(np.arange(len(sizes) + 1), [*sizes, rows])[:rows]


def assert_by_rows(out, a, b, matrix, bias=None, tolerance=1e-5):
    """Each row of `out` is one of `a` times the matrix of `b` that `matrix` names, or zeros."""
    out, rows = np.asarray(out), np.broadcast_shapes(a.shape[:-1], np.shape(matrix))
    assert out.shape == (*rows, b.shape[1])
    k = min(a.shape[-1], b.shape[-1])
    a, matrix = np.broadcast_to(np.float64(a), (*rows, a.shape[-1])), np.broadcast_to(matrix, rows)
    bias = np.zeros(b.shape[:2]) if bias is None else bias
    for group in set(matrix.flat) & set(range(len(b))):
        own = matrix == group
        assert_biased(out[own], a[own][:, :k], b[group, :, :k], bias[group], tolerance)
    assert not out[(matrix < 0) | (matrix >= len(b))].any()


def random_buffers(rng, problem):
    """The inputs of a `Matmul` by name, and the float64 values of `a` and `b`."""
    buffers = {}

    def operand(name, format, shape, sparse):
        if format in INTEGERS:
            q, values = random_integers(rng, format, shape)
            parts = {
                "": q.data,
                "_scale": q.scale,
                "_zero_point": q.zero_point,
                "_offset": q.offset,
            }
            buffers.update({name + x: np.array(y) for x, y in parts.items() if y is not None})
            return values
        stored_shape = (*shape[:-1], shape[-1] // 2) if sparse else shape
        data, scale = random_operand(rng, format, stored_shape)
        buffers[name] = pack(data.view(np.uint8), 4) if format in ("int4", "uint4") else data
        if scale is not None:
            buffers[f"{name}_scale"] = scale
        if sparse:
            buffers[f"{name}_index"] = random_index(rng, shape)
        return densify(data, buffers[f"{name}_index"]) if sparse else decode(format, data, scale)

    a = operand("a", problem.a.name, (*problem.a_batch, problem.m, problem.k), False)
    b = operand("b", problem.b.name, (*problem.b_batch, problem.n, problem.k), problem.sparse)
    return buffers, a, b


def named(a, a_scale, b, b_scale):
    """The arguments of `scaled_matmul`, as the inputs of a `Matmul`."""
    buffers = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale}
    return {name: buffer for name, buffer in buffers.items() if buffer is not None}
