"""From a function to its final HLO, for a chip that is only described."""

import faulthandler
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_mxmma._rocm.hardware.chips import CHIPS, SIMDS_PER_UNIT

from . import placeholders
from .cases import CASES


def compile_case(name, chip, layer, libraries):
    """The final HLO of a case, compiled over the placeholders in the folder `libraries`.

    It gets a process of its own, forked from one that has done the imports and never started JAX.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jax_mxmma", "flydsl._mlir.ir"])
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_compile_case, name, chip, layer, libraries).result()
        except BrokenProcessPool:
            raise RuntimeError(f"the plugin crashed on {name} for {chip} at {layer}") from None


def _compile_case(name, chip, layer, libraries):
    faulthandler.enable()
    load_plugin(libraries)
    case = CASES[name]
    return compile_for(
        chip, case.function, jax.eval_shape(case.arguments, layer.arrays()), case.specs
    )


def load_plugin(libraries):
    """Registers the plugin without starting its backend. Call it before JAX starts."""
    placeholders.load(libraries)
    placeholders.pretend_there_is_a_gpu()
    jax.config.update("jax_platforms", "cpu")
    jax.devices()


def compile_for(chip, function, arguments, specs=None):
    """The final HLO of `function`. `specs` shard its arguments over four "devices"."""
    os.environ["JAX_MXMMA_CHIP"] = chip
    topology = topologies.get_topology_desc(
        platform="rocm", target_config=_describe(CHIPS[chip]), topology=f"1x1x{4 if specs else 1}"
    )
    mesh = Mesh(topology.devices, "devices")
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs or PartitionSpec())
    return jax.jit(function, in_shardings=shardings).lower(*arguments).compile().as_text()


def _describe(chip):
    """XLA's `GpuTargetConfigProto`. Its sizes and rates steer fusion."""
    device = {
        "core_count": chip.units,
        "fpus_per_core": 128,
        "clock_rate_ghz": chip.clock_ghz,
        "threads_per_warp": chip.wave_sizes[0],
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": SIMDS_PER_UNIT * chip.simd_waves * chip.wave_sizes[0],
        "registers_per_block_limit": SIMDS_PER_UNIT * chip.simd_register_bytes // 4,
        "registers_per_core_limit": SIMDS_PER_UNIT * chip.simd_register_bytes // 4,
        "shared_memory_per_block": chip.lds_bytes,
        "shared_memory_per_block_optin": chip.lds_bytes,
        "shared_memory_per_core": chip.unit_lds_bytes,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16,
        "block_dim_limit_z": 2**16,
        "l2_cache_size": 2**22,
        "device_memory_size": 2**37,
        "memory_bandwidth": round(chip.memory_tb_per_s * 1e12),
        "rocm_compute_capability": f'{{ gcn_arch_name: "{chip.name}" }}',
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return f'platform_name: "ROCM" dnn_version_info {{}} gpu_device_info {{ {fields} }}'
