"""What a function does to its arguments under `quantized` is what it does without."""

import collections
import copy
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models.served import assert_close, expanded, normal, weight

import jax_mxmma as mx


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Static:
    keys: jax.Array
    position: int = jax.tree.static()


@dataclasses.dataclass(slots=True)
class Opaque:
    keys: jax.Array
    position: int


def append(cache, y):
    cache.keys = cache.keys.at[cache.position].set(y[0])
    cache.position += 1


def count(cache, y):
    cache["keys"] = cache["keys"].at[cache["position"]].set(y[0])
    cache["position"] += 1


def toggle(cache, y):
    cache["last"] = y if cache["last"] is None else None


def slide(cache, y):
    cache.append(cache.pop(0) + y)


def expire(cache, y):
    oldest = next(iter(cache))
    cache[oldest + 10] = cache.pop(oldest) * y


def through_both_names(cache, y):
    cache[0]["sum"] += y
    cache[1]["sum"] *= 2


def log(cache, y):
    cache.entries.append(types.SimpleNamespace(value=y))
    cache.seen.add(len(cache.entries))


CASES = {
    "static field": (append, lambda: Static(jnp.zeros(4), 0)),
    "no pytree": (append, lambda: Opaque(jnp.zeros(4), 0)),
    "counter": (count, lambda: {"keys": jnp.zeros(4), "position": 0}),
    "reset": (toggle, lambda: {"last": jnp.ones(8)}),
    "list": (slide, lambda: [jnp.ones(8), jnp.zeros(8)]),
    "deque": (lambda cache, y: cache.append(y), lambda: collections.deque(maxlen=2)),
    "order of keys": (expire, lambda: {2: jnp.ones(8), 1: jnp.full(8, 2.0)}),
    "shared": (through_both_names, lambda: [{"sum": jnp.ones(8)}] * 2),
    "new objects": (log, lambda: types.SimpleNamespace(entries=[], seen=set())),
}


def assert_same(actual, expected):
    assert type(actual) is type(expected) or isinstance(expected, jax.Array)
    if isinstance(expected, jax.Array):
        assert_close(actual, expected)
    elif isinstance(expected, dict):
        assert_same([*actual.items()], [*expected.items()])
    elif isinstance(expected, list | tuple | collections.deque):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, int | str | set | None):
        assert actual == expected
    else:
        assert_same(actual.__getstate__(), expected.__getstate__())


@pytest.mark.parametrize("name", CASES)
def test_a_change_reaches_the_caller(rng, name):
    (change, make), w = CASES[name], weight(rng, (32, 8), 0)

    def step(w, cache, x):
        change(cache, x @ w)
        return cache

    actual, expected = make(), make()
    for x in normal(rng, 3, 32):
        assert mx.quantized(step)(w, actual, x) is actual
        assert_same(actual, step(expanded(w), expected, x))


def test_what_is_not_changed_stays_the_same_object(rng):
    state = {"w": weight(rng, (32, 8), 0), "host": np.ones(3), "inner": [np.ones(2)], "n": 0}
    before = copy.copy(state)

    def step(state, x):
        state["n"] += 1
        return x @ state["w"]

    with jax.checking_leaks():
        mx.quantized(step)(state, normal(rng, 32))
    assert [name for name in state if state[name] is not before[name]] == ["n"]


def test_state_that_a_pytree_forgets_is_refused(rng):
    @jax.tree_util.register_pytree_node_class
    class Forgetful:
        def __init__(self, keys):
            self.keys, self.position = keys, 0

        def tree_flatten(self):
            return [self.keys], None

        tree_unflatten = classmethod(lambda cls, _, children: cls(*children))

    cache, step = Forgetful(jnp.zeros(4)), mx.quantized(append)
    step(cache, jnp.ones(1))
    with pytest.raises(TypeError, match=r"fn changes .*position.* of a Forgetful"):
        step(cache, jnp.full(1, 2.0))
    assert (cache.position, cache.keys.tolist()) == (1, [1, 0, 0, 0])


@pytest.mark.flax
def test_a_shared_nnx_module_keeps_its_counters_and_what_it_sows(rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Layer(nnx.Module):
        def __init__(self, w):
            self.kernel, self.position, self.old = nnx.Param(w), 0, nnx.Variable(jnp.ones(1))

        def __call__(self, x):
            self.position += 1
            if self.position == 3:
                del self.old
            self.sow(nnx.Intermediate, "seen", x.sum())
            return x @ self.kernel[...] * self.position

    w, x = weight(rng, (32, 32), 0), normal(rng, 2, 32)
    served, plain = (nnx.Sequential(*[Layer(each)] * 2) for each in (w, expanded(w)))
    for _ in range(2):
        assert_close(mx.quantized(served)(x), plain(x))
    first, second = served.layers
    assert first is second and first.position == 4 and not hasattr(first, "old")
    assert_close(first.seen.get_value(), plain.layers[0].seen.get_value())
    assert_close(nnx.jit(mx.quantized(nnx.Sequential.__call__))(served, x), plain(x))
