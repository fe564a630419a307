"""Training recipes: how each of a layer's three products is quantised."""

import dataclasses

from jax_mxmma._core.formats import scaled_format
from jax_mxmma._core.messages import one_of
from jax_mxmma._core.rounding import SCALE_RULES, Rounding


@dataclasses.dataclass(frozen=True)
class ProductRecipe:
    """How both operands of one product are quantised, along its contraction.

    Attributes:
      a_format: the first operand's format, or None to leave it as it is.
      b_format: the same for the second.
      scale_rule: as in `quantize`. Under `rceil`, which never clips, random rounding is unbiased.
      a_stochastic: whether the first operand rounds stochastically.
      b_stochastic: the same for the second.
      rotation: a Hadamard rotation of both operands, which spreads outliers over their block:
        `"none"`, `"fixed"`, or `"random"` for fresh signs from the key.
    """

    a_format: str | None
    b_format: str | None
    _: dataclasses.KW_ONLY
    scale_rule: str = "rceil"
    a_stochastic: bool = False
    b_stochastic: bool = False
    rotation: str = "none"

    def __post_init__(self) -> None:
        for side in "ab":
            format, stochastic = (
                getattr(self, f"{side}_format"),
                getattr(self, f"{side}_stochastic"),
            )
            if not isinstance(stochastic, bool):
                raise TypeError(f"{side}_stochastic is {stochastic!r}; expected True or False")
            if format is not None:
                scaled_format(format, f"{side}_format")
            elif stochastic:
                raise ValueError(
                    f"{side}_format is None; expected a format to round to stochastically"
                )
        one_of("scale_rule", self.scale_rule, SCALE_RULES)
        one_of("rotation", self.rotation, ("none", "fixed", "random"))

    @property
    def needs_key(self) -> bool:
        return self.a_stochastic or self.b_stochastic or self.rotation == "random"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The three products of `dot_general(input, weight)`. None leaves one in full precision.

    Attributes:
      forward: `a` is the input and `b` the weight.
      input_gradient: `a` is the output's gradient and `b` the weight.
      weight_gradient: `a` is the output's gradient and `b` the input.
    """

    forward: ProductRecipe | None = None
    input_gradient: ProductRecipe | None = None
    weight_gradient: ProductRecipe | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, ProductRecipe | None):
                raise TypeError(f"{name} is {value!r}; expected a ProductRecipe or None")

    @staticmethod
    def preset(name: str) -> "Recipe":
        """The recipe that `dot_general(recipe=name)` uses, to inspect or `dataclasses.replace`."""
        one_of("recipe", name, _PRESETS)
        return _PRESETS[name]

    @property
    def needs_key(self) -> bool:
        return any(product and product.needs_key for product in vars(self).values())


def read_recipe(recipe: "Recipe | str") -> Recipe:
    if not isinstance(recipe, Recipe | str):
        raise TypeError(f"recipe is {recipe!r}; expected a Recipe or the name of a preset")
    return recipe if isinstance(recipe, Recipe) else Recipe.preset(recipe)


def served_rounding(argument: str, recipe: Recipe, side: str) -> Rounding | None:
    """How the forward product rounds its operand `a` or `b`, which serving is to repeat."""
    forward = recipe.forward or ProductRecipe(None, None)
    if forward.rotation != "none" or getattr(forward, f"{side}_stochastic"):
        raise ValueError(
            f"{argument} is a recipe whose forward product is {forward}; expected no rotation and "
            f"no {side}_stochastic, which a served model cannot repeat"
        )
    format = getattr(forward, f"{side}_format")
    return format and Rounding(scaled_format(format), forward.scale_rule)


def read_a_format(a_format: "Recipe | str | None") -> Rounding | None:
    if isinstance(a_format, Recipe):
        return served_rounding("a_format", a_format, "a")
    return None if a_format is None else Rounding(scaled_format(a_format, "a_format"))


_MXFP8 = ProductRecipe("mxfp8_e4m3", "mxfp8_e4m3")
_MXFP6_BACKWARD = ProductRecipe("mxfp6_e3m2", "mxfp6_e2m3")
_MXFP4 = ProductRecipe("mxfp4", "mxfp4", scale_rule="even")
_MXFP4_UNBIASED = ProductRecipe(
    "mxfp4", "mxfp4", a_stochastic=True, b_stochastic=True, rotation="random"
)
_MXFP4_ROTATED = dataclasses.replace(_MXFP4, rotation="fixed")
_NVFP4_BACKWARD = ProductRecipe("nvfp4", "nvfp4", a_stochastic=True)
_FP8_BY_TILES = ProductRecipe("fp8_1x128", "fp8_128x128")

# docs/training.md gives the paper behind each.
_PRESETS = {
    "mxfp8": Recipe(_MXFP8, _MXFP8, _MXFP8),
    "mxfp6": Recipe(ProductRecipe("mxfp6_e2m3", "mxfp6_e2m3"), _MXFP6_BACKWARD, _MXFP6_BACKWARD),
    "mxfp4": Recipe(_MXFP4, _MXFP4_UNBIASED, _MXFP4_UNBIASED),
    "mxfp4_deterministic": Recipe(_MXFP4, _MXFP4_ROTATED, _MXFP4_ROTATED),
    "nvfp4": Recipe(
        ProductRecipe("nvfp4", "nvfp4", scale_rule="even"),
        _NVFP4_BACKWARD,
        dataclasses.replace(_NVFP4_BACKWARD, rotation="random"),
    ),
    "fp8_blockwise": Recipe(_FP8_BY_TILES, _FP8_BY_TILES, ProductRecipe("fp8_1x128", "fp8_1x128")),
}
