// Stands in for libamdhip64.so.7. Each call goes to a method of `Hip`, in hip_double.py.

#include "forward.h"

extern "C" {

const char* hipGetErrorString(int) { return "what HIP calls it"; }

int hipGetLastError() { return Forward(__func__); }

int hipGetDevice(int* device) { return Forward(__func__, device); }

int hipDeviceGetAttribute(int* value, int attribute, int device) {
  return Forward(__func__, value, attribute, device);
}

int hipModuleLoadData(void** module, const void* image) { return Forward(__func__, module, image); }

int hipModuleUnload(void* module) { return Forward(__func__, module); }

int hipModuleGetFunction(void** function, void* module, const char* name) {
  return Forward(__func__, function, module, name);
}

int hipModuleLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                          void* stream, void** arguments, void** extra) {
  return Forward(__func__, function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared,
                 stream, arguments, extra);
}
}
