"""The layers follow docs/internals/architecture.md; problems and backends keep their contract."""

import ast
import collections
import dataclasses
import graphlib
import pathlib
import re
import shutil

import jax
import numpy as np
import pytest
from reference import random_buffers

import jax_mxmma as mx
from jax_mxmma._backends import rocm, table
from jax_mxmma._core.formats import F32, FORMATS, I32
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu import cache

ROOT = pathlib.Path(__file__).parents[1]
PACKAGE = ROOT / "jax_mxmma"
LAYERS = [
    ("_core",),
    ("_gpu",),
    ("_rocm.hardware", "_cuda", "_native"),
    ("_rocm.config", "_rocm.ir"),
    ("_rocm.toolchain", "_rocm.simulator"),
    ("_rocm.kernels",),
    ("_rocm.analysis",),
    ("_backends",),
    ("_rules",),
    ("_ops",),
    ("_interpreter",),
    ("_serving",),
    ("_calibration",),
    ("_checkpoints",),
    ("_commands", "nnx", "_old_names"),
    ("__init__", "__main__"),
]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(source):
    """Everything that `source` imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(source):
    for name in imports(source):
        package, _, name = name.partition(".")
        if package == "jax_mxmma":
            yield name if name in MODULES else name.rpartition(".")[0] or "__init__"


GRAPH = {name: set(own_imports(path.read_text())) for name, path in MODULES.items()}


def height(module):
    (found,) = (
        i for i, names in enumerate(LAYERS) for name in names if f"{module}.".startswith(f"{name}.")
    )
    return found


def test_an_import_inside_a_method_is_seen():
    source = "class A:\n def f(self):\n  from jax_mxmma._ops.matmul import scaled_matmul"
    assert [*own_imports(source)] == ["_ops.matmul"]


def test_no_import_points_up_a_layer():
    upward = [(x, y) for x, ys in GRAPH.items() for y in ys if height(y) > height(x)]
    assert upward == []


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter(GRAPH).prepare()


def test_the_generator_and_the_simulator_import_no_jax():
    reached = {name for name in MODULES if name.startswith(("_rocm", "_cuda"))}
    while more := set().union(*(GRAPH[name] for name in reached)) - reached:
        reached |= more
    for name in reached:
        assert "jax" not in {x.split(".")[0] for x in imports(MODULES[name].read_text())}, name


def test_the_simulator_shares_no_table_with_the_generator():
    used = set().union(*(GRAPH[name] for name in MODULES if name.startswith("_rocm.simulator")))
    assert {x for x in used if "simulator" not in x} == {"_gpu.kernel", "_rocm.ir.mlir"}


def test_a_class_name_means_one_thing():
    python = [name for path in MODULES.values() for name in classes(path, r"^class (\w+)")]
    assert [name for name, count in collections.Counter(python).items() if count > 1] == []
    native = [x for path in ROOT.glob("csrc/**/*.h") for x in classes(path, r"^struct (\w+)")]
    # These stand for the same thing in both languages.
    assert set(python) & set(native) == {
        "Buffer",
        "Element",
        "Epilogue",
        "Format",
        "Product",
        "Rounding",
    }


def classes(path, pattern):
    return re.findall(pattern, path.read_text(), re.M)


def test_an_edit_to_any_module_changes_the_kernel_caches_key(tmp_path, monkeypatch):
    assert cache._digest_sources(pathlib.Path(mx.__file__).parent) == cache._SOURCES
    copy = shutil.copytree(
        PACKAGE,
        tmp_path / "copy",
        ignore=shutil.ignore_patterns("*.so", "*.pyc", "py.typed", "*_sources"),
    )
    keys = set()
    for path in (files := [path for path in copy.rglob("*") if path.is_file()]):
        path.write_text(path.read_text() + "\n")
        monkeypatch.setattr(cache, "_SOURCES", cache._digest_sources(copy))
        keys.add(cache.make_key("one kernel"))
    assert len(keys) == len(files) > 50


PROBLEM = Matmul(FORMATS["bfloat16"], FORMATS["mxfp4"], F32, 3, 5, 64)


def test_a_problem_lists_just_the_buffers_that_it_has():
    shapes = {name: buffer.shape for name, buffer in PROBLEM.buffers.items()}
    assert shapes == {"a": (3, 64), "b": (5, 32), "b_scale": (5, 2), "out": (3, 5)}
    sparse = dataclasses.replace(PROBLEM, b=FORMATS["float16"], sparse=True)
    assert [*sparse.inputs] == ["a", "b", "b_index"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 48}, "multiple of 32"),
        ({"m": -1}, "no negative size"),
        ({"a_batch": (2,), "b_batch": (3,)}, "broadcast"),
        ({"a_batch": (2,)}, "one rank"),
        ({"out": I32}, "otherwise a wide float"),
        ({"a": FORMATS["int8"]}, "integers on both sides"),
        ({"sparse": True}, "plain sparse operands"),
    ],
)
def test_a_problem_validates_itself(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(PROBLEM, **change)


@pytest.mark.parametrize(
    "backend", table.BACKENDS, ids=lambda x: f"{x.implementation}-{x.platform}"
)
def test_a_backend_refuses_what_it_does_not_know(rng, backend):
    @dataclasses.dataclass(frozen=True)
    class Future(Matmul):
        novelty: int = 0

    buffers = random_buffers(rng, PROBLEM)[0]
    future = Future(PROBLEM.a, PROBLEM.b, F32, 3, 5, 64, novelty=1)
    with pytest.raises(mx.UnsupportedError, match="cannot do Future"):
        backend.lower(future, buffers, None)
    taught = dataclasses.replace(backend, lowerings={Future: backend.lowerings[Matmul]})
    with pytest.raises(mx.UnsupportedError, match="cannot do novelty=1"):
        taught.lower(future, buffers, None)
    with pytest.raises(TypeError, match=r"b_scale is uint8\[5, 3\]; expected .*\[5, 2\]"):
        backend.lower(PROBLEM, buffers | {"b_scale": np.zeros((5, 3), np.uint8)}, None)


def test_a_platform_with_no_kernels_gets_plain_operations():
    def lower(implementation):
        product = lambda x: mx.scaled_matmul(x, None, x, None, implementation=implementation)  # noqa: E731
        traced = jax.jit(product).trace(np.ones((2, 32), np.float32))
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    assert "dot_general" in lower(None) and "custom_call" not in lower(None)
    with pytest.raises(mx.UnsupportedError, match="AMD and NVIDIA GPUs only"):
        lower("native")


def test_a_missing_kernel_is_announced_or_raises(monkeypatch):
    monkeypatch.delenv("JAX_MXMMA_CHIP", raising=False)
    x = np.ones((2, 128), np.float32)
    with pytest.warns(match="runs plain JAX operations here: .* spans more than"):
        mx.quantize(np.tile(x, 300), "int4_row", implementation="simulate:gfx950")
    if not rocm.devices():
        native = jax.jit(lambda x: mx.quantize(x, "fp8_1x128", implementation="native"))
        with pytest.raises(mx.UnsupportedError, match="no AMD GPU"):
            native.trace(x).lower(lowering_platforms=("rocm",))
