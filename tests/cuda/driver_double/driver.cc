// Stands in for libcuda.so.1. Each call goes to a method of `Driver`, in driver_scenarios.py.

#include "forward.h"

extern "C" {

int cuGetErrorString(int, const char** text) {
  *text = "what CUDA calls it";
  return 0;
}

int cuCtxGetCurrent(void** context) { return Forward(__func__, context); }

int cuModuleLoadData(void** module, const void* image) { return Forward(__func__, module, image); }

int cuModuleUnload(void* module) { return Forward(__func__, module); }

int cuModuleGetFunction(void** function, void* module, const char* name) {
  return Forward(__func__, function, module, name);
}

int cuFuncSetAttribute(void* function, int attribute, int value) {
  return Forward(__func__, function, attribute, value);
}

int cuTensorMapEncodeTiled(void* map, int type, uint32_t rank, void* address, const uint64_t* sizes,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                           int interleave, int swizzle, int promotion, int fill) {
  return Forward(__func__, map, type, rank, address, sizes, strides, box, steps, interleave,
                 swizzle, promotion, fill);
}

int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                   void* stream, void** arguments, void** extra) {
  return Forward(__func__, function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared,
                 stream, arguments, extra);
}
}
