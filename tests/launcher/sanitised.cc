// One vendor's handler as one translation unit, which halves its build.

#include DRIVER_SOURCE
#include "release.cc"

extern "C" {
mxmma::gpu::HandlerParts handler = mxmma::gpu::MAKE_HANDLER();
}
