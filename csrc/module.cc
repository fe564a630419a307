// The extension module only hands out handlers. Python registers them.
//
// It keeps to Python's stable ABI, so that one wheel serves every version. Py_BuildValue's `N`
// takes over a reference, and passes on the error of a null one.

#include <Python.h>

#include "buffers.h"
#include "cpu/dispatch.h"
#include "cpu/handlers.h"
#include "gpu/handler.h"

namespace {

template <class T>
PyObject* Capsule(T* pointer) {
  return PyCapsule_New((void*)pointer, nullptr, nullptr);
}

PyObject* CpuStages(XLA_FFI_Handler* instantiate) {
  return Py_BuildValue("{sNsN}", "instantiate", Capsule(instantiate), "execute",
                       Capsule(MxmmaCpuExecute));
}

PyObject* GpuStagesAndState(const mxmma::gpu::HandlerParts& handler) {
  return Py_BuildValue("({sNsNsN}{sNsN})", "instantiate", Capsule(handler.instantiate),
                       "initialize", Capsule(handler.initialize), "execute",
                       Capsule(handler.execute), "type_id", Capsule(handler.type_id), "type_info",
                       Capsule(handler.type_info));
}

PyObject* CpuHandlers(PyObject*, PyObject*) {
  return Py_BuildValue("{sNsNsN}", "matmul", CpuStages(MxmmaCpuMatmul), "peaks",
                       CpuStages(MxmmaCpuPeaks), "quantize", CpuStages(MxmmaCpuQuantize));
}

PyObject* CpuInstructionSets(PyObject*, PyObject*) {
  const auto& sets = mxmma::cpu::InstructionSets();
  PyObject* names = PyList_New(sets.size());
  for (size_t i = 0; names && i < sets.size(); ++i) {
    PyObject* name = PyUnicode_FromString(sets[i]->name);
    if (!name || PyList_SetItem(names, i, name)) Py_CLEAR(names);
  }
  return names;
}

PyObject* GpuHandlers(PyObject*, PyObject*) {
  return Py_BuildValue("{sNsN}", "rocm", GpuStagesAndState(mxmma::gpu::RocmHandler()), "cuda",
                       GpuStagesAndState(mxmma::gpu::CudaHandler()));
}

PyObject* AmdRevision(PyObject*, PyObject* arguments) {
  int device;
  if (!PyArg_ParseTuple(arguments, "i", &device)) return nullptr;
  return PyLong_FromLong(mxmma::gpu::AmdRevision(device));
}

PyMethodDef methods[] = {{"cpu_handlers", CpuHandlers, METH_NOARGS},
                         {"cpu_instruction_sets", CpuInstructionSets, METH_NOARGS},
                         {"gpu_handlers", GpuHandlers, METH_NOARGS},
                         {"amd_revision", AmdRevision, METH_VARARGS},
                         {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddStringConstant(module, "release", mxmma::kRelease)) Py_CLEAR(module);
  return module;
}
