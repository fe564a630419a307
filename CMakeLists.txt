cmake_minimum_required(VERSION 3.18...3.31)
project(jax_mxmma LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
                OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE)
find_path(XLA_INCLUDE_DIR xla/ffi/api/ffi.h PATHS "${jaxlib_dir}/include" NO_DEFAULT_PATH REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cc csrc/cpu/*.cc csrc/gpu/*.cc)
# Of several copies of an inline function the linker keeps the first, so the order matters: the
# files that need more of the processor come last.
list(APPEND sources csrc/cpu/isa/portable.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND sources csrc/cpu/isa/avx2.cc csrc/cpu/isa/avx512.cc)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16)
  # Otherwise the float route's speed on Zen 3 depends on where the linker puts its loop.
  list(APPEND avx2 -falign-loops=64)
  set_source_files_properties(csrc/cpu/isa/avx2.cc PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(csrc/cpu/isa/avx512.cc PROPERTIES COMPILE_OPTIONS "${avx512}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND sources csrc/cpu/isa/neon.cc)
  # The file names its own extensions. Fusing what it does not could change the quantiser's bits.
  set(neon $<$<NOT:$<PLATFORM_ID:Darwin>>:-march=armv8-a> -ffp-contract=off)
  # GCC's early scheduling moves loads up until the registers spill.
  list(APPEND neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  set_source_files_properties(csrc/cpu/isa/neon.cc PROPERTIES COMPILE_OPTIONS "${neon}")
endif()

# Names this build in every custom call. The sources decide what a call means, so a change to any of
# them makes another release.
file(GLOB_RECURSE every_source CONFIGURE_DEPENDS csrc/*.cc csrc/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml ${every_source})
foreach(path ${every_source})
  file(SHA256 "${path}" own)
  string(SHA256 digest "${digest}${own}")
endforeach()
string(SUBSTRING "${digest}" 0 12 digest)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX REPLACE "version = \"(.*)\"" "\\1" version "${version}")
set_source_files_properties(csrc/release.cc PROPERTIES COMPILE_DEFINITIONS
                            "MXMMA_RELEASE=\"${version}+${digest}\"")

# With nanobind's runtime in a package of its own, one stable-ABI wheel serves Python 3.11 too.
nanobind_add_module(_native NOMINSIZE BACKEND_MODULE nanobind_backend ${sources})
target_include_directories(_native PRIVATE csrc)
target_include_directories(_native SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
# Vectors cross no library boundary, so how they are passed is of no interest.
target_compile_options(_native PRIVATE -Wno-psabi)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION jax_mxmma)
# NVRTC compiles these when a call is lowered.
install(DIRECTORY csrc/cuda/ DESTINATION jax_mxmma/cuda_sources)
