// Has dispatch.cc find every x86 extension, and be granted the tiles.

#pragma once

#include <cpuid.h>
#include <unistd.h>

#define __builtin_cpu_supports(feature) true
#define __get_cpuid_count(leaf, part, a, b, c, d) (*(d) = ~0u)
#define syscall(...) 0
