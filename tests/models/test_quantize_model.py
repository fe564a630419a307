"""`quantize_model` on small models, against NumPy in float64."""

import tempfile
import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import QUANTISED
from served import check, expanded, normal, weight

import jax_mxmma as mx
from jax_mxmma._calibration import calibration, fitting
from jax_mxmma._calibration.moments import InputMoments
from jax_mxmma._core.formats import SCALED_FORMATS

# Tests share these sizes, and so the programs that quantise.
N, K = 24, 64


def correlated(rng, *shape, k=K):
    mixing = rng.normal(size=(k, k)) * 0.85 ** np.arange(k)[:, None] + 0.1 * np.eye(k)
    return np.float32(rng.normal(size=(*shape, k)) @ mixing * rng.lognormal(0, 1, k) / 4)


def distance(fn, params, rounded, batch):
    run = jax.jit(lambda params: fn(expanded(params), batch))
    return np.linalg.norm(run(rounded) - run(params))


def unit_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def linear(params, x):
    return x @ params["w"].T


@pytest.fixture
def moments_of(monkeypatch):
    """What calibration gathers for the weight `w`: counts, and sums of products."""

    def run(fn, w, *batches):
        found = []

        def spy(leaf, matrices, format, method, moments, *_):
            for x in moments:
                found.append(
                    (x.count, x.count and x.mean_products() * x.distinct / matrices.length)
                )
            return leaf, None

        monkeypatch.setattr(calibration, "quantize_weight", spy)
        mx.quantize_model(fn, w, iter(batches), "mxfp4", method="gptq")
        return found

    return run


def scanned(w, x):
    return lax.scan(lambda c, w: (c + 1, jax.checkpoint(jnp.dot)(x + c, w.T)), 0.0, w, reverse=True)


def looped(w, x):
    def turn(state):
        return state[0] + 1, lax.cond(state[0] == 1, lambda: x @ w[state[0]].T, lambda: state[1])

    return lax.while_loop(lambda state: state[0] < 3, turn, (0, jnp.zeros((len(x), N))))


def sharded(w, x):
    mesh = jax.make_mesh((2,), ("t",), (AxisType.Auto,))
    specs = {"in_specs": (P(), P("t")), "out_specs": P("t")}
    return jax.shard_map(lambda w, x: x @ w[2].T, mesh=mesh, **specs)(w, x)


IDS = np.arange(80).reshape(40, 2) % 7 % 3
HALF = np.arange(K) < 32
# A model of a `[3, N, K]` weight, and the inputs that each of its matrices meets.
USES = {
    "scan": (scanned, lambda x: [x + 2, x + 1, x]),
    "while": (looped, lambda x: [x[:0], x, x[:0]]),
    "shard_map": (sharded, lambda x: [x[:0], x[:0], x]),
    "twice": (lambda w, x: (x @ w[0].T, w[0] @ (x * x).T), lambda x: [[*x, *x * x], x[:0], x[:0]]),
    "ragged": (
        lambda w, x: lax.ragged_dot(x, w.mT, jnp.int32([30, 0, 7])),
        lambda x: [x[:30], x[:0], x[30:37]],
    ),
    "gathered": (
        lambda w, x: jnp.einsum("tk,tenk->ten", x, w[IDS]),
        lambda x: [x[np.nonzero(i == IDS)[0]] for i in range(3)],
    ),
    "masked": (
        lambda w, x: jnp.einsum("etk,enk->etn", jax.nn.one_hot(IDS[:, 0], 3).T[..., None] * x, w),
        lambda x: [x[IDS[:, 0] == i] for i in range(3)],
    ),
    "summed": (
        lambda w, x: jnp.einsum("tek,enk->tn", jnp.stack([x, 2 * x, x * x], 1), w),
        lambda x: [x, 2 * x, x * x],
    ),
    "sliced": (
        lambda w, x: x[:, :32] @ w[1, :, 32:].T,
        lambda x: [x[:0], np.roll(x * HALF, 32, 1), x[:0]],
    ),
}


@pytest.mark.unsampled
@pytest.mark.parametrize("use", USES)
def test_each_matrix_gets_the_moments_of_its_own_inputs(rng, moments_of, use):
    (fn, inputs), batches = USES[use], [correlated(rng, 40) for _ in range(3)]
    found = moments_of(fn, normal(rng, 3, N, K), *batches)
    for (count, products), *met in zip(found, *map(inputs, batches), strict=True):
        x = np.float64(np.concatenate(met))
        assert count == len(x)
        x = unit_rows(np.unique(x, axis=0))
        np.testing.assert_allclose(products, x.T @ x, atol=1e-5 * abs(x.T @ x).max())


def test_long_inputs_are_summed_in_panels(rng, tmp_path):
    inputs = np.float32(rng.normal(size=(2, 1500, 1100)))
    with (tmp_path / "shared").open("w+b") as file:
        both = [InputMoments(1100, file) for _ in inputs]
        for parts in np.split(inputs, [3, 10, 600, 1200], 1):
            for moments, part in zip(both, parts, strict=True):
                moments.add(part)
        for moments, x in zip(both, unit_rows(np.float64(inputs)), strict=True):
            assert abs(moments.mean_products() - x.T @ x / (x * x).sum(0).mean()).max() < 1e-5


def test_gptq_is_the_published_recurrence(rng):
    """With an inverse, and for each block the best of three exponents."""
    w, x = np.float32(rng.normal(size=(N, K))), correlated(rng, 200)
    moments = np.float32(x.T @ x / 200 + 0.05 * np.eye(K))
    q = fitting.by_gptq(jnp.asarray(w), SCALED_FORMATS["mxfp4"], moments, None)

    blocks = sorted(np.arange(K).reshape(-1, 32), key=lambda x: -np.diag(moments)[x].max())
    order = np.concatenate([x[np.argsort(-np.diag(moments)[x])] for x in blocks])
    root = np.linalg.cholesky(np.linalg.inv(np.float64(moments)[order][:, order])).T

    def attempt(row, first, scale):
        row, loss = row.copy(), 0
        for k in range(first, first + 32):
            value = float(np.clip(row[k] / scale, -6, 6).astype(md.float4_e2m1fn)) * scale
            error = (row[k] - value) / root[k, k]
            row, loss = row - error * root[k], loss + error**2
        return loss, row

    for row, found in zip(np.float64(w[:, order]), np.asarray(mx.dequantize(q)), strict=True):
        floors = 2 ** (np.floor(np.log2(abs(row).reshape(-1, 32).max(1))) - 2)
        for first, floor in zip(range(0, K, 32), floors, strict=True):
            _, row = min((attempt(row, first, floor * x) for x in (1, 2, 0.5)), key=lambda x: x[0])
        np.testing.assert_allclose(found[order], row, atol=1e-9)


@pytest.mark.parametrize("format", QUANTISED)
def test_gptq_is_closer_in_every_format(rng, format):
    w = rng.normal(size=(131, 150)) * 2.0 ** rng.integers(-3, 3, (131, 1))
    w[3], w[4, :128] = 0, 0
    x, params = correlated(rng, 600, k=150), {"w": w.astype(md.bfloat16)}
    x[:, 7] = 0
    rounded, report = mx.quantize_model(linear, params, [x], format, method="gptq")
    exact = x @ np.float64(params["w"]).T
    nearest, error = (
        np.linalg.norm(x @ np.float64(mx.dequantize(q)).T - exact)
        for q in (mx.quantize(params["w"], format), rounded["w"])
    )
    assert error < 0.7 * nearest
    assert report["w"].output_error == pytest.approx(error / np.linalg.norm(exact), rel=0.25)


def language_model(params, tokens):
    def layer(x, i):
        own = jax.tree.map(lambda stack: stack[i], params["layers"])
        heads = jnp.tanh(jnp.einsum("tk,khd->thd", x * own["gain"], own["in"]))
        return x + jnp.einsum("thd,hdk->tk", heads, own["out"]), None

    x, _ = lax.scan(layer, params["table"][tokens] + params["offset"], jnp.arange(2))
    return x @ params["table"].T


def test_a_model_with_stacked_layers_heads_and_a_tied_table(rng, capsys, tmp_path):
    layers = {"gain": 1 + normal(rng, 2, K), "in": normal(rng, 2, K, 8, 8) / 8}
    layers["out"] = normal(rng, 2, 8, 8, K) / 8
    params = {"table": jnp.asarray(correlated(rng, K)), "layers": layers, "offset": normal(rng, K)}
    tokens, errors = rng.integers(0, K, 300), {}
    for method in ("nearest", "search", "gptq"):
        batches = (x for x in np.split(tokens, [100]))
        rounded, report = mx.quantize_model(language_model, params, batches, "mxfp4", method=method)
        errors[method] = distance(language_model, params, rounded, tokens)
    assert errors["gptq"] < 0.9 * errors["nearest"] and errors["search"] < errors["nearest"]
    check(language_model, rounded, tokens)
    assert {name: (row.axes, row.inputs, row.method) for name, row in report.items()} == {
        "layers.in": ((1,), 300, "gptq"),
        "layers.out": ((1, 2), 300, "gptq"),
        "table": ((1,), 300, "gptq"),
    }
    assert [*report.left_alone] == ["layers.gain", "offset"]
    assert rounded["table"].scale_bits.dtype == np.uint8
    error = np.linalg.norm(expanded(rounded)["layers"]["out"] - layers["out"])
    assert report["layers.out"].relative_error == pytest.approx(
        error / np.linalg.norm(layers["out"]), rel=1e-4
    )
    assert "Left alone, since it has fewer than two dimensions: offset" in repr(report)
    assert "Quantising: 100%" in capsys.readouterr().err
    mx.save(tmp_path / "layers.safetensors", rounded["layers"])
    loaded = mx.load(tmp_path / "layers.safetensors")
    jax.tree.map(np.testing.assert_array_equal, loaded, rounded["layers"])


def test_an_input_that_is_always_huge_does_not_ruin_the_others(rng):
    params, (x, ordinary) = {"w": normal(rng, N, K)}, np.float32(rng.normal(size=(2, 1024, K)))
    x[:, 0] = 1e3
    search, gptq = (
        distance(
            linear, params, mx.quantize_model(linear, params, [x], "mxfp4", method=m)[0], ordinary
        )
        for m in ("search", "gptq")
    )
    assert gptq < 2 * search


def test_experts_that_saw_few_tokens_come_to_no_harm(rng):
    w, x = normal(rng, 3, K, K), correlated(rng, 1000)

    def experts(w, x):
        return lax.ragged_dot(x, w.mT, jnp.int32([0, 2, 300]))

    q, report = mx.quantize_model(experts, w, [x[:302]], "mxfp4", method="gptq")
    nearest, errors = (
        np.linalg.norm(x[302:] @ np.float64(mx.dequantize(each) - w).mT, axis=(1, 2))
        for each in (mx.quantize(w, "mxfp4"), q)
    )
    assert (errors < [1.05, 1.05, 0.7] * nearest).all() and report[""].inputs == 0


def test_the_report_says_why_arrays_were_left_alone(rng):
    names = [
        "used",
        "by_format",
        "unmatched",
        "no_format",
        "unused",
        "squared",
        "both_ways",
        "broken",
    ]
    params = {name: normal(rng, K, K) for name in names}
    params |= {"thin": normal(rng, K, 2), "done": mx.quantize(params["used"], "mxfp4"), "n": "text"}
    params["broken"] = np.full((K, K), np.nan, np.float32)

    def fn(p, x):
        x = x @ p["used"] @ p["by_format"] @ p["unmatched"] @ p["no_format"] @ p["done"].T
        x = x @ p["squared"] ** 2 @ p["both_ways"] @ p["both_ways"].T
        return x[:, :2] @ p["thin"].T @ p["broken"]

    rounded, report = mx.quantize_model(
        fn,
        params,
        [correlated(rng, 8)],
        {"by_*": "mxfp8", "no_format": None, "*": "mxfp4"},
        match=lambda name, _: name != "unmatched",
        method="nearest",
    )
    assert {name: x.format for name, x in report.items()} == {
        "by_format": "mxfp8_e4m3",
        "used": "mxfp4",
    }
    np.testing.assert_array_equal(
        rounded["used"].data, mx.quantize(params["used"], "mxfp4", axis=0).data
    )
    reasons = {
        "both_ways": "its uses need blocks along different axes, (0,) and (1,)",
        "broken": "it holds NaN or infinity",
        "done": "it is already quantised",
        "no_format": "format gives it none",
        "squared": f"it is an operand of integer_pow, at {__file__}",
        "thin": "rows of 2 elements are no smaller in mxfp4",
        "unmatched": "match leaves it out",
        "unused": "fn does not use it",
    }
    assert report.left_alone.keys() == reasons.keys()
    for name, reason in reasons.items():
        assert report.left_alone[name].startswith(reason) and rounded[name] is params[name]


@pytest.mark.parametrize("method", ["nearest", "search", "gptq"])
def test_nvfp4_matrices_that_a_server_joins_export_exactly(method, rng, tmp_path):
    # Rows fade away, so that block scales reach E4M3's subnormals.
    sizes = {
        x: np.geomspace(y, y * 1e-6, N, dtype="f")[:, None] for x, y in (("gate", 1), ("up", 37))
    }
    weights = {f"mlp.{x}_proj.weight": normal(rng, N, K) * y for x, y in sizes.items()}
    rounded, _ = mx.quantize_model(
        lambda p, x: [x @ w.T for w in p.values()],
        weights,
        [correlated(rng, 50)],
        "nvfp4",
        method=method,
    )
    mx.export(tmp_path / "model", rounded, config={})
    jax.tree.map(
        np.testing.assert_array_equal, expanded(mx.load(tmp_path / "model")), expanded(rounded)
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_stay_sharded(rng, axis_type):
    w, x = normal(rng, N, K), correlated(rng, 80)
    expected, _ = mx.quantize_model(linear, {"w": w}, [x], "mxfp4", method="gptq")
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("t", "n"), (axis_type,) * 2)):
        w, x = jax.device_put((w, x), (P("n"), P("t")))
        rounded, _ = mx.quantize_model(linear, {"w": w}, [x], "mxfp4", method="gptq")
    assert rounded["w"].data_bits.sharding.is_equivalent_to(NamedSharding(mesh, P("n")), 2)
    np.testing.assert_array_equal(rounded["w"].data, expected["w"].data)


def test_statistics_stay_out_of_memory_and_leave_no_files(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x, held = correlated(rng, 80), []

    def batches():
        yield x
        tracemalloc.start()
        yield x
        held.extend([tracemalloc.get_traced_memory()[1], *tmp_path.iterdir()])
        tracemalloc.stop()
        yield x * np.nan

    with pytest.raises(ValueError, match="the input of w holds NaN") as error:
        params = {"w": normal(rng, 100, N, K)}
        mx.quantize_model(
            lambda p, x: scanned(p["w"], x), params, batches(), "mxfp4", method="gptq"
        )
    assert error.value.__notes__ == ["while running batch 2"]
    peak, *files = held
    assert peak < 100 * K * K * 4 / 4 and not files


@pytest.mark.unsampled
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"fn": 3}, TypeError, "fn is a int; expected a function"),
        ({"method": "awq"}, ValueError, "method is 'awq'; expected 'nearest'"),
        ({"format": {"w": "fp4"}}, ValueError, r"format\['w'\] is 'fp4'"),
        ({"format": {"v": "mxfp4"}}, ValueError, "format holds 'v', which matches no"),
        ({"match": "v"}, ValueError, "match holds 'v', which matches no"),
        ({"batches": iter([])}, ValueError, "batches is empty"),
        ({"batches": {"x": 1}}, TypeError, "batches is a dict; expected an iterable of batches"),
        ({"params": {"w": np.ones(3)}}, ValueError, "params has no float array of two"),
    ],
)
def test_bad_arguments(change, error, message):
    ones = np.ones((N, K), np.float32)
    arguments = {"fn": linear, "params": {"w": ones}, "batches": [ones], "format": "mxfp4"}
    with pytest.raises(error, match=message):
        mx.quantize_model(**arguments | change)


def test_finding_nothing_warns():
    with pytest.warns(UserWarning, match="(?s)nothing to quantise.*fn does not use it"):
        mx.quantize_model(lambda w, x: x, np.ones((N, K), np.float32), [1.0], "mxfp4")


def test_gains_stay_plain_beside_layers_that_are_already_quantised(rng):
    def fn(params, x):
        def layer(i, x):
            return x * params["gains"][i] @ params["layers"][i]

        return lax.fori_loop(0, 2, layer, x) @ params["head"]

    x, params = normal(rng, 32), {"gains": normal(rng, 2, 32), "head": normal(rng, 32, 2)}
    params["layers"] = weight(rng, (2, 32, 32), 1)
    _, report = mx.quantize_model(fn, params, [x], "mxfp4", method="nearest", progress=False)
    assert [*report] == ["head"]
    assert report.left_alone["gains"] == "it holds a vector for each matrix of layers"
