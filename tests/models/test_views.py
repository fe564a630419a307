"""The worked example that opens `views.py` is true."""

import doctest

import jax.numpy as jnp
import numpy as np

from jax_mxmma._interpreter import views


def test_the_example_prints_what_it_shows():
    results = doctest.testmod(views, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert results.attempted > 0 and results.failed == 0


def test_the_examples_formula_gives_each_element():
    source = np.arange(8 * 64).reshape(8, 64)
    heads = views.View.of("w", jnp.asarray(source)).reshape((8, 2, 32)).transpose((1, 0, 2))
    i, j = np.indices((16, 32))
    np.testing.assert_array_equal(heads.reshape((16, 32)).values(), source[i % 8, i // 8 * 32 + j])
