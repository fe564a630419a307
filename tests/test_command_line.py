import re
import subprocess
import sys
import types

import jax
import pytest

from jax_mxmma.__main__ import main
from jax_mxmma._backends import cpu, cuda, rocm, rocm_plugin
from jax_mxmma._commands import selftest, selftest_checks
from jax_mxmma._core.formats import FORMATS


@pytest.fixture(autouse=True)
def no_plugin_failure(monkeypatch):
    """These tests also run where the ROCm plugin is installed and has no GPU."""
    monkeypatch.setattr(rocm_plugin, "failure", lambda: None)


def test_info_names_the_kernels_and_the_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MXMMA_CPU_ISA", "portable")
    command = [sys.executable, "-m", "jax_mxmma", "info"]
    text = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "native portable kernels" in text and ", ".join(cpu.instruction_sets()) in text
    assert "flydsl" in text and "ld.lld" in text


@pytest.mark.parametrize(
    "target", ["gfx950:xnack-", "gfx950:sramecc+:xnack-", "amdgcn-amd-amdhsa--gfx950:xnack+"]
)
def test_a_chip_may_be_named_with_its_features(capsys, monkeypatch, target):
    gpus = []
    monkeypatch.setattr(rocm, "devices", lambda: gpus)
    monkeypatch.setenv("JAX_MXMMA_CHIP", target)
    main(["info"])
    assert "generated kernels for gfx950;" in capsys.readouterr().out

    monkeypatch.delenv("JAX_MXMMA_CHIP")
    gpus += [
        types.SimpleNamespace(compute_capability=name, platform="gpu")
        for name in (target, "gfx950")
    ]
    assert rocm.target_chip() == "gfx950"
    assert selftest.error_bound(gpus[0], FORMATS["mxfp8_e4m3"], FORMATS["mxfp4"]) == 1e-3


@pytest.mark.parametrize(
    ("chip", "format", "bound"),
    [("sm_90", "fp8_row", 2e-3), ("sm_80", "fp8_row", 1e-4), ("sm_90", "mxfp8_e4m3", 1e-4)],
)
def test_only_hoppers_fp8_has_the_wide_bound(monkeypatch, chip, format, bound):
    card = types.SimpleNamespace(
        compute_capability=f"{chip[3]}.0", core_count=100, shared_memory_per_block_optin=1 << 17
    )
    monkeypatch.setattr(cuda, "devices", lambda: [card])
    formats, host = [FORMATS[format]] * 2, jax.devices("cpu")[0]
    assert selftest.error_bound(card, *formats) == bound
    assert selftest.error_bound(host, *formats, f"simulate:{chip}") == bound


def test_selftest_passes(capsys, monkeypatch, sweep):
    def some(other, against=selftest.against):
        """These checks compile the xla path too, which is slow."""
        names = ("to mxint8", "to fp8_128x128", "step, nvfp4", "mxfp8, experts", "x nvfp4")
        return (check for check in against(other) if sweep or check.name.endswith(names))

    monkeypatch.setattr(selftest, "against", some)
    assert main(["selftest"]) == 0
    text = capsys.readouterr().out
    for name in ("bfloat16 x nvfp4", "2:4 sparse int4", "quantize to mxint8", "step, nvfp4"):
        assert name in text
    assert "FAILED" not in text


def test_selftest_holds_nvidias_kernels_to_their_own_bounds(capsys, monkeypatch):
    def some(checks):
        names = ("bfloat16 x mxfp4", "fp8_row x fp8_row", "quantize to nvfp4")
        return lambda *other: (check for check in checks(*other) if check.name in names)

    for checks in ("against", "against_float64"):
        monkeypatch.setattr(selftest, checks, some(getattr(selftest, checks)))
    assert main(["selftest", "--implementation", "simulate:sm_90"]) == 0
    assert capsys.readouterr().out.count(" ok\n") >= 3


@pytest.mark.parametrize(
    ("name", "call", "spoil"),
    [
        ("mxfp4 x mxfp4", "scaled_matmul", lambda x: x * 1.001),
        ("mxfp4 x mxfp4", "scaled_matmul", lambda x: x.at[-1, -1].set(float("nan"))),
        ("experts, bfloat16 x mxfp4", "gather_matmul", lambda x: x.at[-1].multiply(1.001)),
        ("quantize to mxint8", "quantize", lambda x: x.at[-1, -1].set(1)),
        ("training step, mxfp8", "dot_general", lambda x: x * 1.001),
        ("across blocks, bfloat16 x nvfp4", "dot_general", lambda x: x.at[-1].multiply(1.001)),
        ("a_format=mxfp8 x mxfp4", "scaled_matmul", lambda x: x * 1.001),
    ],
)
def test_selftest_notices_a_wrong_result(capsys, monkeypatch, name, call, spoil):
    def wrong(*arguments, right=getattr(selftest_checks, call), **options):  # noqa: B008
        out = right(*arguments, **options)
        return out if options["implementation"] == "xla" else jax.tree.map(spoil, out)

    def only_that(checks):
        return lambda *other: (check for check in checks(*other) if check.name == name)

    monkeypatch.setattr(selftest_checks, call, wrong)
    for checks in ("against", "against_float64"):
        monkeypatch.setattr(selftest, checks, only_that(getattr(selftest, checks)))
    assert main(["selftest"]) == 1
    assert "FAILED, above" in capsys.readouterr().out


def test_selftest_goes_on_after_a_check_that_raises(capsys, monkeypatch):
    def refuse(a, *others, right=selftest_checks.sparse_matmul, **options):
        if a.dtype == "int8":
            raise RuntimeError("HIP error 209")
        return right(a, *others, **options)

    monkeypatch.setattr(selftest_checks, "sparse_matmul", refuse)
    assert main(["selftest", "--only", "sparse int"]) == 1
    assert re.search(r"int8 +FAILED: HIP error 209\n.*int4 .* ok\n", capsys.readouterr().out)
    assert main(["selftest", "--only", "no such check"]) == 1


def test_selftest_takes_gpus_that_are_not_the_default(monkeypatch):
    monkeypatch.setattr(rocm, "devices", lambda: ["a GPU"])
    assert "a GPU" in selftest._devices()


@pytest.mark.parametrize(
    ("options", "mnemonic"),
    [
        ("--chip gfx950:sramecc+:xnack- --a mxfp8 --b mxfp4", "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("--chip gfx1201 --a int8 --b int8 --sparse", "v_swmmac_i32_16x16x32_iu8"),
    ],
)
def test_kernel_writes_its_files(tmp_path, capsys, options, mnemonic):
    out = tmp_path / "new folder"
    assert main(["kernel", "--shape", "33,50,500", *options.split(), "--out", str(out)]) == 0
    assert "gpu.func" in (out / "kernel.mlir").read_text()
    assert mnemonic in (out / "kernel.s").read_text()
    assert (out / "kernel.hsaco").read_bytes().startswith(b"\x7fELF")
    assert "LDS" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sparse --b mxfp4", "with --sparse, expected float32"),
        ("--a int8", "integers on both sides or neither"),
        ("--config tile_m=3", "tile_m is 3"),
    ],
)
def test_kernel_explains_bad_options(capsys, options, message):
    assert main(["kernel", "--shape", "8,8,32", *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_kernel_explains_a_bad_shape(capsys):
    with pytest.raises(SystemExit):
        main(["kernel", "--shape", "8,0,32"])
    assert "expected three positive integers" in capsys.readouterr().err
