// The core of HIP on the CPU. Device memory is host memory, and every call has finished when it returns.
#pragma once
#include <assert.h>
#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <limits>
#include <new>
#include <type_traits>
#include <utility>

#include "../wavefront.h"

// The port's helpers then supply what HIP 5.2 lacks, such as bfloat16.
#define HIP_VERSION_MAJOR 5
#define HIP_VERSION 50200000
#define HIP_INCLUDE_HIP_HIP_RUNTIME_API_H
#ifndef __HIP_PLATFORM_AMD__
#define __HIP_PLATFORM_AMD__
#endif
#define __host__
#define __device__
#define __global__
#define __constant__
#define __managed__
#define __shared__ static  // one block runs at a time
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(fact)
#define HIP_SYMBOL(name) name
#define HIP_KERNEL_NAME(...) __VA_ARGS__
#define hipLaunchKernelGGL(kernel, grid, block, bytes, stream, ...) \
  emulation::launch([&] { kernel(__VA_ARGS__); }, grid, block, bytes, stream)

#define EMULATED_VECTORS(name, Part)                                                       \
  struct name##1 { Part x; };                                                              \
  struct alignas(2 * sizeof(Part)) name##2 { Part x, y; };                                 \
  struct alignas(sizeof(Part) < 4 ? 4 * sizeof(Part) : 16) name##4 { Part x, y, z, w; };   \
  inline name##2 make_##name##2(Part x, Part y) { return {x, y}; }                         \
  inline name##3 make_##name##3(Part x, Part y, Part z) { return {x, y, z}; }              \
  inline name##4 make_##name##4(Part x, Part y, Part z, Part w) { return {x, y, z, w}; }
#define EMULATED_ALL_VECTORS(name, Part) struct name##3 { Part x, y, z; }; EMULATED_VECTORS(name, Part)
EMULATED_VECTORS(uint, unsigned)
EMULATED_ALL_VECTORS(char, signed char) EMULATED_ALL_VECTORS(uchar, unsigned char)
EMULATED_ALL_VECTORS(short, short) EMULATED_ALL_VECTORS(ushort, unsigned short) EMULATED_ALL_VECTORS(int, int)
EMULATED_ALL_VECTORS(long, long) EMULATED_ALL_VECTORS(ulong, unsigned long)
EMULATED_ALL_VECTORS(longlong, long long) EMULATED_ALL_VECTORS(ulonglong, unsigned long long)
EMULATED_ALL_VECTORS(float, float) EMULATED_ALL_VECTORS(double, double)

#include "../device.h"
#include "../host.h"
