"""Why JAX's ROCm plugin gives no GPU, when JAX would go on with the CPU."""

import functools
import importlib.metadata
import logging

import jax


@functools.cache
def failure() -> str | None:
    """The reason that an installed plugin did not start, unless `JAX_PLATFORMS` leaves it out.

    JAX gives its reason only once, so call this before anything else asks for a device.
    """
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    platforms = set((jax.config.jax_platforms or "rocm").split(","))
    if not (any("rocm" in name for name in plugins.names) and platforms & {"rocm", "gpu"}):
        return None

    # JAX logs what goes wrong as it loads a plugin, and raises what goes wrong as it starts one.
    logged: list[BaseException] = []

    def note(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1] and "rocm" in record.getMessage():
            logged.append(record.exc_info[1])
        return True

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(note)
    try:
        jax.local_devices(backend="rocm")
    except RuntimeError as error:
        return f"JAX's ROCm plugin is installed, but did not start: {next(iter(logged), error)}"
    finally:
        logger.removeFilter(note)
    return None
