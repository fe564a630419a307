"""Block-scaled and 2:4-sparse matrix products for JAX."""

from jax_mxmma import _old_names
from jax_mxmma._backends.extension import VERSION as _VERSION
from jax_mxmma._calibration.calibration import quantize_model
from jax_mxmma._calibration.report import ModelReport, WeightReport
from jax_mxmma._checkpoints import export, load, save
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.recipes import ProductRecipe, Recipe
from jax_mxmma._ops.dot_general import dot_general
from jax_mxmma._ops.experts import gather_matmul, grouped_matmul, ragged_dot
from jax_mxmma._ops.matmul import scaled_matmul
from jax_mxmma._ops.mxarray import MXArray
from jax_mxmma._ops.quantize import dequantize, quantize
from jax_mxmma._ops.serialization import disabled_export_checks
from jax_mxmma._ops.sparse import densify, sparse_matmul, sparsify
from jax_mxmma._ops.tree import TensorReport, TreeReport, quantize_tree
from jax_mxmma._ops.updates import concatenate, zeros
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._serving.quantized import quantized
from jax_mxmma._serving.rounding import TracedProduct
from jax_mxmma._serving.serving import ExpansionWarning, SkippedCastWarning

__version__ = _VERSION
__all__ = [
    "ExpansionWarning",
    "KernelConfig",
    "MXArray",
    "ModelReport",
    "ProductRecipe",
    "Recipe",
    "SkippedCastWarning",
    "TensorReport",
    "TracedProduct",
    "TreeReport",
    "UnsupportedError",
    "WeightReport",
    "concatenate",
    "densify",
    "dequantize",
    "disabled_export_checks",
    "dot_general",
    "export",
    "gather_matmul",
    "grouped_matmul",
    "load",
    "quantize",
    "quantize_model",
    "quantize_tree",
    "quantized",
    "ragged_dot",
    "save",
    "scaled_matmul",
    "sparse_matmul",
    "sparsify",
    "zeros",
]

_public = {name: globals()[name] for name in __all__}
for _each in _public.values():
    _each.__module__ = __name__  # Pickles then name no module that may move.
_old_names.register(_public)
