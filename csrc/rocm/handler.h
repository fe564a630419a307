// The one FFI handler that launches every AMD kernel. The kernel travels in the call's attributes:
//
//   code_object   the linked ELF file
//   name, chip    the kernel's symbol, and what it was compiled for
//   grid          int64[3], in workgroups
//   threads       int64, in a workgroup
//
// Its arguments are the addresses of the buffers, as buffers.h lists them.

#ifndef JAX_MXMMA_CSRC_ROCM_HANDLER_H_
#define JAX_MXMMA_CSRC_ROCM_HANDLER_H_

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(MxmmaRocmInstantiate);
XLA_FFI_DECLARE_HANDLER_SYMBOL(MxmmaRocmInitialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(MxmmaRocmExecute);

namespace mxmma::rocm {

// The type of a call site's state, to be registered before the handler.
XLA_FFI_TypeId* StateTypeId();
const XLA_FFI_TypeInfo* StateTypeInfo();

}  // namespace mxmma::rocm

#endif  // JAX_MXMMA_CSRC_ROCM_HANDLER_H_
