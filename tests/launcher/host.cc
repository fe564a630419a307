// Lets XLA's CPU runtime call a GPU handler, by adding what it lacks: a stream, and the initialize
// stage. Attributes, buffers, state and errors stay XLA's own.

#include <atomic>

#include "xla/ffi/api/c_api.h"

extern "C" {

XLA_FFI_Handler* initialize;
XLA_FFI_Handler* execute;
void* stream;
std::atomic<bool> capturing;

static XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = stream;
  return nullptr;
}

XLA_FFI_Error* InitializeAndExecute(XLA_FFI_CallFrame* original) {
  const auto* extension = original->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) return execute(original);

  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = initialize(&frame)) return error;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  capturing = true;
  XLA_FFI_Error* error = execute(&frame);
  capturing = false;
  return error;
}

bool IsCommandBufferCompatible() {
  XLA_FFI_Metadata metadata = {};
  metadata.struct_size = XLA_FFI_Metadata_STRUCT_SIZE;
  XLA_FFI_Metadata_Extension extension = {
      {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
  XLA_FFI_CallFrame frame = {};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.extension_start = &extension.extension_base;
  return !execute(&frame) && metadata.traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}
}
