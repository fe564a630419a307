"""A HIP runtime that keeps HIP's rules, and runs kernels as Python functions on host memory."""

import ctypes
import dataclasses
import struct

import numpy as np
from launcher import doubles

INVALID_VALUE, INVALID_HANDLE, NOT_FOUND, CAPTURE_UNSUPPORTED = 1, 400, 500, 900
NO_BINARY, ASIC_REVISION = 209, 10012


@dataclasses.dataclass
class Launch:
    code_object: bytes
    name: str
    device: int
    grid: tuple
    block: tuple
    stream: int
    arguments: int

    def buffers(self, sizes):
        """The memory that each argument points to."""
        pointers = (ctypes.POINTER(ctypes.POINTER(ctypes.c_uint8)) * len(sizes)).from_address(
            self.arguments
        )
        return [
            np.ctypeslib.as_array(pointer[0], (size,)) if size else np.zeros(0, np.uint8)
            for pointer, size in zip(pointers, sizes, strict=True)
        ]


class Hip(doubles.Double):
    def __init__(self):
        super().__init__("libamdhip64.so.7")

    def reset(self, host, run):
        super().reset(host)
        self.last_error, self.run = 0, run
        self.revisions = {}  # By device.
        self.machine = None  # If set, the only chip whose code loads, as an ELF file numbers it.

    def _answer(self, name, arguments, count):
        if name == b"hipGetLastError":
            error, self.last_error = self.last_error, 0
            return error
        status = super()._answer(name, arguments, count)
        self.last_error = status or self.last_error
        return status

    def hipGetDevice(self, result):
        ctypes.c_int.from_address(result).value = self.device

    def hipDeviceGetAttribute(self, result, attribute, device):
        if attribute != ASIC_REVISION or device not in self.revisions:
            return INVALID_VALUE
        ctypes.c_int.from_address(result).value = self.revisions[device]

    def hipModuleLoadData(self, result, image):
        if self.capturing:
            return CAPTURE_UNSUPPORTED
        table, machine, entry, entries = struct.unpack("<40xQB9xHH2x", ctypes.string_at(image, 64))
        if self.machine not in (None, machine):
            return NO_BINARY
        return self._make(result, self.device, ctypes.string_at(image, table + entry * entries))

    def hipModuleUnload(self, module):
        del self._objects[module]

    def hipModuleGetFunction(self, result, module, name):
        device, code_object = self._objects[module]
        name = ctypes.string_at(name)
        if b"\0" + name + b".kd\0" not in code_object:
            return NOT_FOUND
        return self._make(result, device, code_object, name.decode())

    def hipModuleLaunchKernel(self, function, *rest):
        *sizes, shared_bytes, stream, arguments, extra = rest
        device, code_object, name = self._objects[function]
        if device != self.device:
            return INVALID_HANDLE
        if shared_bytes or extra:
            return INVALID_VALUE
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        self.launches.append(Launch(code_object, name, device, grid, block, stream, arguments))
        return self.run(self.launches[-1])
