"""Uses the library as on a JAX that has lost the private names. `test_compat.py` runs this.

The first argument says whether each `module:attribute` after it loses its attribute or its module.
"""

import contextlib
import sys
import types

# JAX is loaded whole before anything is hidden.
import jax
import jax.ad_checkpoint
import jax.experimental.custom_partitioning
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

LOSS, *NAMES = sys.argv[1:]
X = np.arange(8 * 64, dtype=np.float32).reshape(8, 64) % 4  # Every format holds these exactly.


@contextlib.contextmanager
def lost(*names):
    """Hides names from later imports. JAX's own modules keep what they have imported."""
    with contextlib.ExitStack() as stack:
        for name in names:
            path, attribute = f"jax._src.{name}".split(":")
            real, copy = sys.modules[path], None
            if LOSS == "attribute":
                copy = types.ModuleType(path)
                vars(copy).update(vars(real))
                delattr(copy, attribute)
            sys.modules[path] = copy
            stack.callback(sys.modules.__setitem__, path, real)
        yield


def product(x, **options):
    return mx.scaled_matmul(x, None, mx.quantize(X, "mxfp4"), None, a_format="mxfp4", **options)


def gradient(function):
    return jax.jit(jax.grad(lambda x: function(x).sum()))


jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
with lost(*NAMES):
    import jax_mxmma as mx

    np.testing.assert_array_equal(product(X), X @ X.T)
    np.testing.assert_array_equal(jax.jit(product)(X), X @ X.T)
    np.testing.assert_array_equal(gradient(product)(X), np.ones((8, 8)) @ X)

    # These lose an optimisation, and keep their results.
    saving = jax.checkpoint(lambda x: product(x) ** 2, policy=jax.checkpoint_policies.dots_saveable)
    np.testing.assert_array_equal(gradient(saving)(X), 2 * X @ X.T @ X)
    mesh = jax.make_mesh((2,), ("k",), (jax.sharding.AxisType.Auto,))
    split = jax.device_put(X, jax.NamedSharding(mesh, jax.P(None, "k")))
    np.testing.assert_array_equal(jax.jit(product)(split), X @ X.T)

# These cannot do without a name, and say which.
FEATURES = {
    "callback": lambda: product(X, implementation="simulate:gfx950"),
    "source_info_util": lambda: mx.quantized(jnp.inner, "mxfp8")(X, X),
}
for name in NAMES:
    if feature := FEATURES.get(module := name.partition(":")[0]):
        missing = name if LOSS == "attribute" else module
        with lost(name), pytest.raises(ImportError, match=f"needs jax._src.{missing}"):
            feature()
