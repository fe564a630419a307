// The FFI handler that launches every GPU kernel. The kernel travels in the call's attributes:
//
//   code_object    the linked ELF file
//   name, chip     the kernel's symbol, and what it was compiled for
//   grid           int64[3], in blocks
//   threads        int64, in a block
//   shared_bytes   int64, of dynamic shared memory
//   tensor_maps    int64[], if any: rows, row_bytes, box_rows, box_bytes of the first buffers
//
// Its arguments are the buffers, as buffers.h lists them: a tensor map for each that has one, and
// otherwise its address. A cluster's size is compiled into the code object.

#pragma once

#include "xla/ffi/api/ffi.h"

namespace mxmma::gpu {

struct HandlerParts {
  XLA_FFI_Handler *instantiate, *initialize, *execute;
  // Of a call site's state, to be registered before the stages.
  XLA_FFI_TypeId* type_id;
  const XLA_FFI_TypeInfo* type_info;
};

HandlerParts RocmHandler();
HandlerParts CudaHandler();

// The revision of an AMD GPU's silicon, by HIP's number for the GPU. It is 0 if HIP cannot say.
int AmdRevision(int device);

}  // namespace mxmma::gpu
