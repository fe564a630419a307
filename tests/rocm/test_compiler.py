import concurrent.futures
import dataclasses
import os
import subprocess
import sys

import pytest

from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._gpu import cache
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.toolchain import assembly, compiler, linker
from jax_mxmma._rocm.toolchain.compiler import CompileError, compile_kernel


def store_kernel(value, chip="gfx950", wave_size=64, extra=""):
    source = f"""gpu.module @module {{
      gpu.func @store(%out: memref<256xi32>) kernel {{
        %thread = gpu.thread_id x
        %value = arith.constant {value} : i32
        {extra}
        memref.store %value, %out[%thread] : memref<256xi32>
        gpu.return
      }}
    }}"""
    return Kernel(source, "store", chip, wave_size, (1, 1, 1), 256, (), ())


def holds(compiled, value):
    return hex(value) in compiled.assembly and value.to_bytes(4, "little") in compiled.code_object


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MXMMA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    seen = []
    original = compiler._Child.compile

    def counted(self, kernel, pipeline):
        seen.append(kernel)
        return original(self, kernel, pipeline)

    monkeypatch.setattr(compiler._Child, "compile", counted)
    return seen


@pytest.mark.parametrize(
    ("chip", "wave_size", "machine"),
    [
        ("gfx942", 64, 0x4C),
        ("gfx950", 64, 0x4F),
        ("gfx1200", 32, 0x48),
        ("gfx1201", 32, 0x4E),
        ("gfx1201", 64, 0x4E),
        ("gfx1250", 32, 0x49),
    ],
)
def test_gives_a_linked_code_object_for_the_chip(chip, wave_size, machine):
    compiled = compile_kernel(store_kernel(0x1234567, chip, wave_size))
    header = compiled.code_object
    shared_object, amdgpu = 3, 224
    assert (header[:4], header[16], header[18]) == (b"\x7fELF", shared_object, amdgpu)
    assert header[48] == machine  # EF_AMDGPU_MACH, from LLVM's AMDGPU guide.
    assert f".wavefront_size: {wave_size}" in compiled.assembly
    assert holds(compiled, 0x1234567)
    assert assembly.mix(assembly.instructions(compiled.assembly))["store"] == 1


def test_invalid_mlir_raises_with_the_complaint():
    with pytest.raises(CompileError, match=r"(?s)store for gfx950.*undeclared SSA value"):
        compile_kernel(store_kernel(1, extra="%sum = arith.addi %value, %nothing : i32"))


def test_an_llvm_abort_raises_and_the_next_kernel_compiles():
    rdna_only = "rocdl.s.wait.dscnt 0"
    compile_kernel(store_kernel(0x2345678))  # Its log must leave no padding in the complaint.
    with pytest.raises(CompileError, match=r"process ended[^\0]*Cannot select"):
        compile_kernel(store_kernel(1, extra=rdna_only))
    assert holds(compile_kernel(store_kernel(0x7654321)), 0x7654321)


def test_an_interrupted_compilation_does_not_answer_the_next(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compiler.pickle, "load", interrupt)
        compile_kernel(store_kernel(0x1111111))
    assert holds(compile_kernel(store_kernel(0x2222222)), 0x2222222)


def test_threads_each_get_their_own_kernel():
    values = [0x1000000 + n % 4 for n in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(compile_kernel, map(store_kernel, values))
    assert all(map(holds, results, values))


def test_the_cache_is_keyed_on_source_pipeline_and_toolchain(compilations, monkeypatch):
    kernel = store_kernel(5)
    first = compile_kernel(kernel)
    assert compile_kernel(dataclasses.replace(kernel, grid=(2, 1, 1))) == first
    assert len(compilations) == 1
    compile_kernel(store_kernel(6))
    compile_kernel(dataclasses.replace(kernel, chip="gfx942"))
    monkeypatch.setattr(compiler, "toolchain_version", lambda: "another")
    compile_kernel(kernel)
    assert len(compilations) == 4


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda entry: entry[:-1], lambda entry: entry[:-99] + b"?" + entry[-98:]],
)
def test_a_corrupt_entry_is_replaced(folder, compilations, damage):
    sound = compile_kernel(store_kernel(5))
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_kernel(store_kernel(5)) == compile_kernel(store_kernel(5)) == sound
    assert len(compilations) == 2


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.write("one", b"value")
    (folder / "one").rename(folder / "other")
    assert cache.read("other") is None


def test_an_unwritable_cache_is_not_fatal(folder):
    folder.write_text("a file, where the folder should be")
    assert holds(compile_kernel(store_kernel(0x1234567)), 0x1234567)


def test_readers_see_whole_entries_among_concurrent_writers(folder):
    values = [bytes([n]) * (100_000 * n) for n in range(1, 5)]

    def write_and_read(value):
        cache.write("key", value)
        return cache.read("key")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, values * 25)) <= set(values)
    assert os.listdir(folder) == ["key"]


def test_the_child_process_imports_no_jax():
    compile_kernel(store_kernel(5))
    with open(f"/proc/{compiler._child(os.getpid())._process.pid}/maps") as maps:
        libraries = maps.read()
    assert "flydsl" in libraries
    assert "jaxlib" not in libraries


def test_the_child_process_outlives_a_fork_and_ends_quietly_with_its_parent():
    program = f"""
import os, sys
from jax_mxmma._rocm.toolchain import compiler
from jax_mxmma._gpu.kernel import Kernel
compiler.compile_kernel({store_kernel(5)!r})
child = compiler._child(os.getpid())._process
if os.fork() == 0:
    os.close(2)
    sys.exit()
os.wait()
assert child.poll() is None
print(child.pid)
"""
    command = [sys.executable, "-P", "-W", "always::ResourceWarning", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "ResourceWarning" not in done.stderr
    assert not os.path.exists(f"/proc/{int(done.stdout)}")


def test_without_the_toolchain_the_package_imports_and_names_the_extra(monkeypatch):
    monkeypatch.setenv("JAX_MXMMA_CHIP", "gfx950")
    program = """
import sys
sys.modules["flydsl"] = None
from jax_mxmma._backends import rocm
from jax_mxmma._core.formats import F32, FORMATS
from jax_mxmma._core.products import Matmul
problem = Matmul(FORMATS["mxfp4"], FORMATS["mxfp4"], F32, 32, 32, 128)
rocm.LOWERINGS[Matmul].function(problem, {}, None)
"""
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    error = done.stderr.splitlines()[-1]
    assert "UnsupportedError" in error
    assert "`rocm` extra" in error


def test_the_linker_is_sought_in_rocm_then_on_the_path_then_in_zig(tmp_path, monkeypatch):
    places = ["system/llvm/bin", "site/_rocm_sdk_core/lib/llvm/bin", "path"]
    linkers = [tmp_path / place / "ld.lld" for place in places]
    for path in linkers:
        path.parent.mkdir(parents=True)
        path.touch(0o700)
    (tmp_path / "site/_rocm_sdk_core/__init__.py").touch()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "system"))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    for path in linkers:
        assert linker.find_linker() == [str(path)]
        path.unlink()
    assert linker.find_linker()[1:] == ["ld.lld"]
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(UnsupportedError, match=r"ld\.lld.*ROCM_PATH.*ziglang"):
        linker.find_linker()


def test_the_linker_may_have_any_path(tmp_path):
    awkward = tmp_path / "it's $HOME; a b"
    awkward.symlink_to("/bin/echo")
    linker.make_toolkit(tmp_path, [str(awkward), "first"])
    assert subprocess.check_output([tmp_path / "llvm/bin/ld.lld", "x  y"]) == b"first x  y\n"
