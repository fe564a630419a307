// The extension module only hands out handlers. Python registers them.

#include <nanobind/nanobind.h>

#include "buffers.h"
#include "cpu/dispatch.h"
#include "cpu/handlers.h"
#include "gpu/handler.h"

namespace nb = nanobind;

namespace {

nb::capsule Capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

nb::dict CpuStages(XLA_FFI_Handler* instantiate) {
  nb::dict stages;
  stages["instantiate"] = Capsule(instantiate);
  stages["execute"] = Capsule(MxmmaCpuExecute);
  return stages;
}

nb::tuple GpuStagesAndState(const mxmma::gpu::HandlerParts& handler) {
  nb::dict stages, state;
  stages["instantiate"] = Capsule(handler.instantiate);
  stages["initialize"] = Capsule(handler.initialize);
  stages["execute"] = Capsule(handler.execute);
  state["type_id"] = nb::capsule(handler.type_id);
  state["type_info"] = nb::capsule(handler.type_info);
  return nb::make_tuple(stages, state);
}

}  // namespace

NB_MODULE(_native, module) {
  module.attr("release") = nb::str(mxmma::kRelease);
  module.def("cpu_handlers", [] {
    nb::dict handlers;
    handlers["matmul"] = CpuStages(MxmmaCpuMatmul);
    handlers["peaks"] = CpuStages(MxmmaCpuPeaks);
    handlers["quantize"] = CpuStages(MxmmaCpuQuantize);
    return handlers;
  });
  module.def("cpu_instruction_sets", [] {
    nb::list names;
    for (const auto* set : mxmma::cpu::InstructionSets()) names.append(set->name);
    return names;
  });
  module.def("gpu_handlers", [] {
    nb::dict handlers;
    handlers["rocm"] = GpuStagesAndState(mxmma::gpu::RocmHandler());
    handlers["cuda"] = GpuStagesAndState(mxmma::gpu::CudaHandler());
    return handlers;
  });
  module.def("amd_revision", &mxmma::gpu::AmdRevision);
}
