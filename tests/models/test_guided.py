"""`method="guided"`, against gradients and recurrences worked out in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from served import check, expanded, normal

import jax_mxmma as mx
from jax_mxmma._calibration import calibration, descent, fitting, probes
from jax_mxmma._calibration import guided as guiding
from jax_mxmma._core.formats import SCALED_FORMATS

T, N, K = 40, 24, 64


def guided(fn, params, batches, format="mxfp4", method="guided"):
    return mx.quantize_model(fn, params, batches, format, method=method, progress=False)


def correlated(rng, count, length):
    mixing = rng.normal(size=(length, length)) * 0.8 ** np.arange(length)[:, None]
    return np.float32(rng.normal(size=(count, length)) @ (mixing + 0.1 * np.eye(length)))


def unit_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.fixture
def gathered(monkeypatch):
    """For each matrix of the only weight: a count, and the moments of inputs and gradients."""

    def run(fn, w, batch):
        found = []

        def spy(leaf, matrices, format, method, moments, *_):
            for x in moments:
                both = [x, x.gradients] if x.count else []
                found.append((x.count, *(each and each.mean_products() for each in both)))
            return leaf, None

        monkeypatch.setattr(calibration, "quantize_weight", spy)
        mx.quantize_model(fn, {"embed": w}, [batch], "mxfp4", method="guided", progress=False)
        return found

    return run


def assert_sums(moments, rows, weights):
    rows = unit_rows(np.float64(rows))
    expected = rows.T * weights @ rows
    expected /= np.diag(expected).mean()
    np.testing.assert_allclose(moments, expected, atol=1e-5 * expected.max())


def clipped(sizes):
    return np.minimum(sizes, np.quantile(sizes, 0.99))


def sharded(w, x):
    mesh = jax.make_mesh((2,), ("t",), (AxisType.Auto,))
    specs = {"in_specs": (P(), P()), "out_specs": P("t")}
    return jax.shard_map(lambda w, x: (x @ w[lax.axis_index("t")].T)[None], mesh=mesh, **specs)(
        w, x
    ).sum(0)


IDS = np.stack([np.arange(T) % 3, (np.arange(T) + 1) % 3], 1)
GAIN, SHARES = np.linspace(0.5, 2, N, dtype="f"), np.float32([1, -3])
NONE = np.zeros((0, K)), np.zeros((0, N))
# A function of a `[3, N, K]` weight to `[T, N]`; and given that result's gradient, each matrix's
# inputs and gradients.
USES = {
    "scan": (
        lambda w, x: lax.scan(
            jax.checkpoint(lambda c, w: (2 * c + x @ w.T, None)), jnp.zeros((T, N)), w
        )[0],
        lambda x, g: [(x, g)] * 3,
    ),
    "weight first, with a gain": (
        lambda w, x: ((w[1] * GAIN[:, None]) @ x.T).T,
        lambda x, g: [NONE, (x, g * GAIN), NONE],
    ),
    "shard_map": (sharded, lambda x, g: [(x, g), (x, g), NONE]),
    "ragged": (
        lambda w, x: lax.ragged_dot(x, w.mT, jnp.int32([30, 0, 7])),
        lambda x, g: [(x[:30], g[:30]), NONE, (x[30:37], g[30:37])],
    ),
    "gathered": (
        lambda w, x: SHARES @ jnp.einsum("tk,tenk->ten", x, w[IDS]),
        lambda x, g: [
            (x[t], g[t] * SHARES[e, None]) for t, e in (np.nonzero(i == IDS) for i in range(3))
        ],
    ),
    "all experts, masked": (
        lambda w, x: sum((x @ w[i].T) * (IDS[:, :1] == i) for i in range(3)),
        lambda x, g: [(x[i::3], g[i::3]) for i in range(3)],
    ),
    "summed": (
        lambda w, x: jnp.einsum("tek,enk->tn", jnp.stack([x, -x, x * x], 1), w),
        lambda x, g: [(x, g), (x, g), (x * x, g)],
    ),
    "some rows": (
        lambda w, x: jnp.pad(x @ w[2, 8:].T, ((0, 0), (0, 8))),
        lambda x, g: [NONE, NONE, (x, np.pad(g[:, :-8], ((0, 0), (8, 0))))],
    ),
}


@pytest.mark.unsampled
@pytest.mark.parametrize("use", USES)
def test_each_matrix_gets_its_own_inputs_and_gradients(rng, gathered, use):
    (fn, pairs), batch = USES[use], (correlated(rng, T, K), correlated(rng, T, N))
    found = gathered(lambda p, b: jnp.sum(fn(p["embed"], b[0]) * b[1]), normal(rng, 3, N, K), batch)
    for (count, *moments), (x, g) in zip(found, pairs(*batch), strict=True):
        assert count == len(x)
        if len(x):
            weights = clipped(np.linalg.norm(x, axis=1) * np.linalg.norm(g, axis=1))
            assert_sums(moments[0], x, weights)
            assert_sums(moments[1], g, weights)


def test_a_tied_table_feels_its_look_ups_and_its_products(rng, gathered):
    x, g, felt = correlated(rng, T, K), correlated(rng, T, N), 4 * correlated(rng, T, K)

    def loss(p, tokens):
        return jnp.sum((2 * p["embed"])[tokens] * felt) + jnp.sum(
            (x + tokens[0]) @ p["embed"].T * g
        )

    ((_, moments, _),) = gathered(loss, normal(rng, N, K), np.arange(T) % N)
    sizes = np.linalg.norm([x, 2 * felt], axis=2) * [np.linalg.norm(g, axis=1), np.ones(T)]
    assert_sums(moments, np.concatenate([x, felt]), np.concatenate([*map(clipped, sizes)]) ** 2)


def test_logits_give_gradients_with_the_curvature_of_the_divergence():
    logits = np.float32([1, 0, -np.inf, 2, -1])
    rows = np.concatenate([np.tile(logits, (20000, 1)), np.full((1, 5), -np.inf, "f")])
    g = np.float64(jax.jit(jax.grad(probes.likelihood))(rows, jax.random.key(0)))
    p = np.exp(logits) / np.exp(logits).sum()
    np.testing.assert_allclose(g.T @ g / 20000, np.diag(p) - np.outer(p, p), atol=5e-3)


def moments_of(rng, length):
    x = correlated(rng, 200, length)
    return x.T @ x / 200 + np.eye(length, dtype="f")


def test_each_panel_is_rounded_from_the_best_values_given_those_before(rng, monkeypatch):
    w, h, g = np.float32(rng.normal(size=(40, K))), moments_of(rng, K), moments_of(rng, 40)
    start, feedback = fitting._prepare(jnp.asarray(w), SCALED_FORMATS["mxfp4"], h, None)
    inputs = guiding.prepare(w, start, h, feedback)
    monkeypatch.setattr(guiding, "_improve", lambda rows, values, *_: np.asarray(values))
    found = guiding.round_matrix(w, start, inputs, g)

    order, alone = np.argsort(-np.diag(g) * (w * w).sum(1)), jax.jit(guiding._round_twice)
    for first in range(0, 40, 16):
        done, free, best = order[:first], order[first:], w.copy()
        pull = g[free][:, done] @ np.float64(w - found)[done]
        best[free] += np.linalg.solve(g[free][:, free], pull)
        expected = np.asarray(alone(best, start, inputs)[0])
        np.testing.assert_allclose(found[free[:16]], expected[free[:16]], atol=1e-5)


def test_a_sweep_gives_each_element_in_turn_its_best_value(rng):
    w = np.float32(rng.normal(size=(5, 70)) * 2.0 ** rng.integers(-1, 2, (5, 70)))
    q, h = mx.quantize(w, "mxfp4"), moments_of(rng, 70)
    values = np.array(mx.dequantize(q))
    scales = fitting._start(w, SCALED_FORMATS["mxfp4"], None)
    found = values + jax.jit(descent.sweep)(values, scales, w - values, h)

    elements = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    for i, k in np.ndindex(w.shape):
        tried = np.tile(np.float64(values[i]), (16, 1))
        tried[:, k] = elements * float(q.scale[i, k // 32])
        values[i] = min(tried, key=lambda row: (w[i] - row) @ h @ (w[i] - row))
    assert (values != mx.dequantize(q)).any()
    np.testing.assert_array_equal(found, values)


def test_without_gradients_no_row_is_worse_than_under_gptq(rng):
    w, h = jnp.float32(rng.normal(size=(40, K))), moments_of(rng, K)
    arguments = w, SCALED_FORMATS["mxfp4"], h, None
    both = fitting.by_gptq(*arguments), fitting.by_guidance(*arguments, None)
    before, after = (np.sum(e @ h * e, 1) for e in (np.float64(mx.dequantize(q) - w) for q in both))
    assert (after <= before * (1 + 1e-5)).all() and after.sum() < 0.95 * before.sum()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "uint4_1x32", "int4_row", "fp8_128x128"])
def test_logits_are_closer_than_under_gptq(rng, format):
    w = np.float32(rng.normal(size=(131, 150)) * 2.0 ** rng.integers(-2, 1, (131, 1)) / 16)
    w[3], w[4, :128] = 0, 0
    head, x = correlated(rng, 131, 8) / 8, np.float32(rng.normal(size=(3000, 150)))

    def model(w, x):
        return x @ w.T @ head

    def divergence(method):
        q, report = guided(model, w, [x[:2000]], format, method)
        assert report[""].method == method
        exact, near = (jax.nn.log_softmax(model(each, x[2000:])) for each in (w, expanded(q)))
        return np.sum(np.exp(exact) * (exact - near))

    assert divergence("guided") < 0.5 * divergence("gptq")


def test_what_no_gradient_reaches_gets_gptq(rng):
    def model(p, tokens):
        x = p["embed"][tokens]
        order = jnp.argsort((x @ p["chooser"]).argmax(-1), stable=True)
        return lax.ragged_dot(x[order], p["experts"], jnp.int32([0, 2, T - 2]))

    params = {"embed": normal(rng, N, K), "chooser": normal(rng, K, N)}
    params["experts"], tokens = normal(rng, 3, K, N) / 8, rng.integers(0, N, T)
    rounded, report = guided(model, params, [tokens, tokens])
    assert {name: (x.method, x.inputs) for name, x in report.items()} == {
        "embed": ("guided", 2 * T),
        "chooser": ("gptq", 2 * T),
        "experts": ("guided", 0),
    }
    assert all(x.relative_error < 0.25 for x in report.values())
    check(model, rounded, tokens)


def test_a_function_with_no_gradient_warns_and_gets_gptq(rng):
    def model(w, x):
        return lax.while_loop(lambda y: y.max() < 99, lambda y: 2 * abs(y), x @ w.T)

    w, x = normal(rng, N, K), correlated(rng, T, K)
    with pytest.warns(UserWarning, match="gives way to 'gptq'.*while_loop"):
        q, report = guided(model, w, [x])
    assert report[""].method == "gptq"
    np.testing.assert_array_equal(q.data, guided(model, w, [x], method="gptq")[0].data)


@pytest.mark.unsampled
@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda y: (y, y.sum()), r"shapes \[\(40, 24\), \(\)\]; expected just one"),
        (lambda y: y.argmax(), r"shapes \[\]; expected just one"),
        (lambda y: y[:, :1], "logits of two or more classes"),
        (lambda y: jnp.sqrt(y).sum(), "the input or gradient of w holds NaN"),
    ],
)
def test_a_result_that_cannot_guide_is_refused(rng, finish, message):
    with pytest.raises(ValueError, match=message):
        guided(lambda p, x: finish(x @ p["w"]), {"w": normal(rng, K, N)}, [normal(rng, T, K)])


@pytest.mark.parametrize("size", [3e3, 1e30])
def test_one_huge_token_does_not_spoil_the_rest(rng, size):
    w, (x, ordinary) = normal(rng, N, K) / 8, np.float32(rng.normal(size=(2, 512, K)))
    x[::128, [5, 47]] = size
    g = np.float32(rng.normal(size=(512, N)))
    q, _ = guided(lambda w, x: jnp.sum(x @ w.T * g), w, [x])
    nearest, error = (
        np.linalg.norm(ordinary @ (expanded(each) - w).T) for each in (mx.quantize(w, "mxfp4"), q)
    )
    assert error < 1.1 * nearest


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_the_scale_of_the_loss_changes_nothing(rng, scale):
    w, x, g = normal(rng, N, K), correlated(rng, T, K), correlated(rng, T, N)
    first, second = (
        guided(lambda w, b: jnp.sum(b[0] @ w.T * b[1]), w, [(x, g * s)])[0] for s in (1, scale)
    )
    np.testing.assert_array_equal(first.data, second.data)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_model_gets_the_same_weights(rng, axis_type):
    w, x = normal(rng, N, K) / 8, correlated(rng, T, K)
    expected, _ = guided(lambda w, x: x @ w.T, w, [x])
    with jax.set_mesh(jax.make_mesh((2, 2), ("t", "n"), (axis_type,) * 2)):
        w, x = jax.device_put((w, x), (P("n"), P("t")))
        q, report = guided(lambda w, x: x @ w.T, w, [x])
    assert report[""].method == "guided"
    np.testing.assert_array_equal(q.data, expected.data)
