"""Wraps a few lines of MLIR in a kernel whose threads each load operands and store one result."""

import numpy as np

from jax_mxmma._core.formats import U8
from jax_mxmma._core.problem import Buffer
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.simulator import simulate

LDS_BYTES = 32768


def run_lanes(chip, body, result_bytes, operands, wave_size=None):
    """`operands` gives `%name` its MLIR type and an array with a row per thread.

    `body` may use `%thread` and `%lds`, and defines `%result`, whose type ends its last line.
    """
    arrays = [array for _, array in operands.values()]
    threads = len(arrays[0])
    sizes = [*(array.nbytes // threads for array in arrays), result_bytes]
    types = [*(type for type, _ in operands.values()), body.split()[-1]]
    names = [*operands, "result"]
    lines = []
    for name, type, size in zip(names, types, sizes, strict=True):
        raw, cast = f"vector<{size}xi8>", "vector.bitcast" if "vector" in type else "llvm.bitcast"
        place = f"%{name}.buffer, %{name}.offset, %zero"
        place_types = "!llvm.ptr<8>, i32, i32"
        lines += [
            f"%{name}.size = arith.constant {size} : i32",
            f"%{name}.offset = arith.muli %thread, %{name}.size : i32",
            f"%{name}.end = arith.constant {size * threads} : i64",
            f'%{name}.buffer = "rocdl.make.buffer.rsrc"(%{name}.pointer, %stride, %{name}.end, '
            "%flags) : (!llvm.ptr<1>, i16, i64, i32) -> !llvm.ptr<8>",
        ]
        if name == "result":
            store = f'"rocdl.raw.ptr.buffer.store"(%result, {place})'
            lines += [body, f"{store} : ({type}, {place_types}) -> ()"]
        else:
            lines += [
                f'%{name}.raw = "rocdl.raw.ptr.buffer.load"({place}) : ({place_types}) -> {raw}',
                f"%{name} = {cast} %{name}.raw : {raw} to {type}",
            ]
    arguments = ", ".join(f"%{name}.pointer: !llvm.ptr<1>" for name in names)
    statements = "\n".join(lines)
    mlir = f"""gpu.module @kernels {{
      llvm.mlir.global internal @lds() {{addr_space = 3 : i32}} : !llvm.array<{LDS_BYTES} x i8>
      gpu.func @lanes({arguments}) kernel {{
        %thread = rocdl.workitem.id.x : i32
        %lds = llvm.mlir.addressof @lds : !llvm.ptr<3>
        %zero = arith.constant 0 : i32
        %stride = arith.constant 0 : i16
        %flags = arith.constant {CHIPS[chip].buffer_flags} : i32
        {statements}
        gpu.return
      }}
    }}"""
    wave_size = wave_size or CHIPS[chip].wave_sizes[0]
    *inputs, output = (
        Buffer(name, (size * threads,), U8.dtype) for name, size in zip(names, sizes, strict=True)
    )
    kernel = Kernel(mlir, "lanes", chip, wave_size, (1, 1, 1), threads, (*inputs,), (output,))
    return simulate(kernel, {name: np.ascontiguousarray(x) for name, (_, x) in operands.items()})
