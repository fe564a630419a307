"""The MLIR inside AMD's flydsl wheel. Its namespace is private, so only this module imports it.

Run as a script, this is the compiler's child process. It then imports nothing of the package,
because the package imports JAX.
"""

import os
import pickle

try:
    from flydsl._mlir import ir, passmanager
except ImportError as error:
    from jax_mxmma._core.problem import UnsupportedError

    raise UnsupportedError(
        f"AMD kernels need the MLIR toolchain, which does not import ({error}); "
        "install jax_mxmma with its `rocm` extra"
    ) from error


def _code_object(source: str, pipeline: str, options: dict[str, bool], toolkit: str) -> bytes:
    from flydsl._mlir._mlir_libs._mlirDialectsFly import set_llvm_option_bool
    from flydsl._mlir.dialects import gpu

    for name, value in options.items():
        set_llvm_option_bool(name, value)
    os.environ["ROCM_PATH"] = toolkit
    with ir.Context() as context:
        context.enable_multithreading(False)
        module = ir.Module.parse(source)
        passmanager.PassManager.parse(pipeline).run(module.operation)
        (binary,) = module.body.operations
        return gpu.ObjectAttr(binary.attributes["objects"][0]).object


def _serve() -> None:
    """Answers each pickled request on stdin with a code object, or MLIR's complaint."""
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever LLVM or the linker prints belongs in the log.
    # Logs the very text that is assembled. Asking for it as a result would run LLVM twice.
    ir._GlobalDebug.flag = True
    ir._GlobalDebug.set_types("serialize-to-isa")
    while requests.peek(1):
        reply: bytes | str
        try:
            reply = _code_object(*pickle.load(requests))
        except ir.MLIRError as error:
            reply = str(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
