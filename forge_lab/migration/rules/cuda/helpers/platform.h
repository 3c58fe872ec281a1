// Features of nvcc and CUDA's headers that HIP, or an older HIP, lacks.
// The overloads are templates, so that a newer HIP's own are preferred to them.

//@ FORGE_CUDA_VERSION
#define FORGE_CUDA_VERSION 11080

//@ FORGE_CUDA_MAJOR
#define FORGE_CUDA_MAJOR 11

//@ FORGE_CUDA_MINOR
#define FORGE_CUDA_MINOR 8

//@ FORGE_PREFERRED
#ifdef __clang__  // breaks a tie with HIP's own overload
#define FORGE_PREFERRED __attribute__((enable_if(true, "")))
#else
#define FORGE_PREFERRED
#endif

//@ forge_min_max
// CUDA has min and max for every pair of number types. HIP would convert a mixed pair to int or to double.
template <class Left, class Right, class Both = decltype(Left() + Right())>
__host__ __device__ inline typename std::enable_if<std::is_arithmetic<Both>::value, Both>::type (min)(Left l, Right r)
    FORGE_PREFERRED {
  return Both(r) < Both(l) || l != l ? Both(r) : Both(l);
}
template <class Left, class Right, class Both = decltype(Left() + Right())>
__host__ __device__ inline typename std::enable_if<std::is_arithmetic<Both>::value, Both>::type (max)(Left l, Right r)
    FORGE_PREFERRED {
  return Both(l) < Both(r) || l != l ? Both(r) : Both(l);
}

//@ forge_math_constants
#if __has_include(<hip/hip_math_constants.h>)
#include <hip/hip_math_constants.h>
#endif

//@ forge_isShared
__device__ inline unsigned forge_isShared(const void* address) {
  return __builtin_amdgcn_is_shared((const __attribute__((address_space(0))) void*)address);
}

//@ forge_properties
#if HIP_VERSION_MAJOR < 6  // HIP 5 lacks these properties. On its GPUs, these others give the answer
#define deviceOverlap concurrentKernels
#define asyncEngineCount concurrentKernels
#define unifiedAddressing canMapHostMemory
#define regsPerMultiprocessor regsPerBlock
#endif

//@ forge_legacy_stream
#ifndef hipStreamLegacy
#define hipStreamLegacy hipStream_t(nullptr)
#endif

//@ forge_float_sincos
template <class = void> __host__ __device__ inline void sincos(float angle, float* sine, float* cosine) {
  sincosf(angle, sine, cosine);
}

//@ forge_unit_clamp
template <class = void> __device__ inline float saturate(float argument) { return __saturatef(argument); }

//@ forge_unconstructed
// Shared memory for a class with a constructor, which nvcc does not run there either.
template <class Value> struct forge_unconstructed {
  alignas(Value) unsigned char bytes[sizeof(Value)];
  __device__ Value& value() { return *reinterpret_cast<Value*>(bytes); }
};

//@ forge_short_swap
template <class = void>
__device__ inline unsigned short atomicCAS(unsigned short* address, unsigned short expected, unsigned short offered) {
  __hip_atomic_compare_exchange_strong(address, &expected, offered, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

//@ forge_any_ldg
template <class Value> __device__ inline Value __ldg(const Value* address) { return *address; }

//@ forge_any_shfl
template <class Value> __device__ inline Value __shfl(Value held, int source, int lanes) {
  return forge_from_lane(held, (__lane_id() & -lanes) + (source & (lanes - 1)));
}
template <class Value> __device__ inline Value __shfl_up(Value held, unsigned by, int lanes) {
  return forge_from_lane(held, __lane_id() - (by <= (__lane_id() & (lanes - 1)) ? by : 0));
}
template <class Value> __device__ inline Value __shfl_down(Value held, unsigned by, int lanes) {
  return forge_from_lane(held, __lane_id() + (by < lanes - (__lane_id() & (lanes - 1)) ? by : 0));
}
template <class Value> __device__ inline Value __shfl_xor(Value held, int flip, int lanes) {
  const unsigned self = __lane_id() & 31, source = self ^ (flip & 31);
  return forge_from_lane(held, source > (self | (lanes - 1)) ? self : source);
}

//@ forge_host_math
template <class = void> __host__ inline float rsqrtf(float argument) { return 1 / sqrtf(argument); }
template <class = void> __host__ inline double rsqrt(double argument) { return 1 / sqrt(argument); }
template <class = void> __host__ inline float normcdff(float argument) { return erfcf(-argument / sqrtf(2)) / 2; }
template <class = void> __host__ inline double normcdf(double argument) { return erfc(-argument / sqrt(2.0)) / 2; }

//@ forge_wide_atomics
template <class = void> __device__ inline long long atomicMin(long long* address, long long offered) {
  return __hip_atomic_fetch_min(address, offered, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
template <class = void> __device__ inline long long atomicMax(long long* address, long long offered) {
  return __hip_atomic_fetch_max(address, offered, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

//@ forge_system_atomics
template <class = void> __device__ inline unsigned atomicInc_system(unsigned* address, unsigned most) {
  for (unsigned seen = *address;;) {
    const unsigned before = seen;
    if ((seen = atomicCAS_system(address, before, before >= most ? 0 : before + 1)) == before) return before;
  }
}
template <class = void> __device__ inline unsigned atomicDec_system(unsigned* address, unsigned most) {
  for (unsigned seen = *address;;) {
    const unsigned before = seen;
    if ((seen = atomicCAS_system(address, before, before - 1 >= most ? most : before - 1)) == before) return before;
  }
}

//@ forge_locations
// CUDA 13 names a place by a structure, and HIP by a device's number.
#if HIP_VERSION < 70100000
#define hipMemLocationTypeHost hipMemLocationTypeInvalid
#endif
inline int forge_device_of(hipMemLocation place) {
  return place.type == hipMemLocationTypeDevice ? place.id : hipCpuDeviceId;
}
inline hipError_t hipMemAdvise(const void* memory, size_t bytes, hipMemoryAdvise advice, hipMemLocation place) {
  return hipMemAdvise(memory, bytes, advice, forge_device_of(place));
}
inline hipError_t hipMemPrefetchAsync(const void* memory, size_t bytes, hipMemLocation place, unsigned,
                                      hipStream_t queue = 0) {
  return hipMemPrefetchAsync(memory, bytes, forge_device_of(place), queue);
}
