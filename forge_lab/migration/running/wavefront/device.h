// HIP's device functions. Those that communicate between lanes first synchronize them with meet().
#pragma once

namespace emulation {
template <class Type> using Same = typename std::common_type<Type>::type;  // blocks template deduction

// Reading from an inactive lane gives 0, as the hardware's ds_bpermute does.
template <class Value> Value from_lane(Value held, unsigned source) {
  unsigned words[(sizeof(Value) + 3) / 4] = {};
  memcpy(words, &held, sizeof held);
  for (unsigned& word : words) word = meet(word).values[source % LANES];
  memcpy(static_cast<void*>(&held), words, sizeof held);
  return held;
}

template <class Integer, class Real> Integer saturated(Real whole) {
  using Limits = std::numeric_limits<Integer>;
  return whole != whole ? 0 : whole <= Limits::min() ? Limits::min() : whole >= Limits::max() ? Limits::max() : Integer(whole);
}
}

constexpr int warpSize = emulation::LANES;
inline unsigned __lane_id() { return emulation::lane(); }

inline void __syncthreads() { emulation::meet(0, true); }
inline int __syncthreads_count(int vote) { return emulation::meet(vote, true).true_votes; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __threadfence_block() { emulation::meet(); }
inline void __threadfence() { emulation::meet(); }
inline void __threadfence_system() { emulation::meet(); }
inline void __builtin_amdgcn_wave_barrier() { emulation::meet(); }
inline void __builtin_amdgcn_s_sleep(int) { emulation::meet(); }
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __ockl_grid_sync() { puts("The emulation has no barrier across blocks."), exit(1); }
inline bool __ockl_grid_is_valid() { return false; }

inline unsigned long long __ballot(int vote) {
  const emulation::Meeting& meeting = emulation::meet(vote);
  unsigned long long votes = 0;
  for (int lane = 0; lane < warpSize; ++lane) votes |= (meeting.values[lane] ? 1ull : 0) << lane;
  return votes;
}
inline int __any(int vote) { return __ballot(vote) != 0; }
inline int __all(int vote) { return __ballot(!vote) == 0; }

// Source lanes are computed as in HIP 5, whose __shfl does not take its lane modulo the width.
#define EMULATED_SHUFFLE(name, Offset, source)                                            \
  template <class Value> Value emulated##name(Value held, Offset by, int width) {         \
    const int self = __lane_id(), first = self & -width;                                  \
    return emulation::from_lane(held, source);                                            \
  }                                                                                       \
  template <class Value, class... Width, class = std::enable_if_t<sizeof...(Width) < 2>>  \
  Value name(Value held, Offset by, Width... width) { return emulated##name(held, by, (warpSize, ..., width)); }
EMULATED_SHUFFLE(__shfl, int, first + by)
EMULATED_SHUFFLE(__shfl_up, unsigned, self - int(by) < first ? self : self - by)
EMULATED_SHUFFLE(__shfl_down, unsigned, self - first + by >= unsigned(width) ? self : self + by)
EMULATED_SHUFFLE(__shfl_xor, int, (self ^ by) >= first + width ? self : self ^ by)

#define EMULATED_ATOMIC(name, result)                                                                   \
  template <class Value, class = std::enable_if_t<std::is_arithmetic_v<Value>>>                         \
  Value name(Value* address, emulation::Same<Value> given) {                                            \
    emulation::meet();                                                                                  \
    const Value old = *address;                                                                         \
    return *address = result, old;                                                                      \
  }                                                                                                     \
  template <class Value> Value name##_system(Value* address, emulation::Same<Value> given) { return name(address, given); }
EMULATED_ATOMIC(atomicAdd, old + given) EMULATED_ATOMIC(atomicSub, old - given) EMULATED_ATOMIC(atomicExch, given)
EMULATED_ATOMIC(atomicMin, given < old ? given : old) EMULATED_ATOMIC(atomicMax, given > old ? given : old)
EMULATED_ATOMIC(atomicAnd, old & given) EMULATED_ATOMIC(atomicOr, old | given) EMULATED_ATOMIC(atomicXor, old ^ given)
EMULATED_ATOMIC(atomicInc, old >= given ? 0 : old + 1) EMULATED_ATOMIC(atomicDec, !old || old > given ? given : old - 1)
template <class Value> Value atomicCAS(Value* address, emulation::Same<Value> expected, emulation::Same<Value> offered) {
  emulation::meet();
  const Value old = *address;
  return *address = old == expected ? offered : old, old;
}

// Plain functions, so that they are preferred to std::min in a program that uses that namespace.
#define EMULATED_EXTREMES(Type)                                     \
  inline Type min(Type l, Type r) { return r < l || l != l ? r : l; } \
  inline Type max(Type l, Type r) { return l < r || l != l ? r : l; }
EMULATED_EXTREMES(int) EMULATED_EXTREMES(unsigned) EMULATED_EXTREMES(long) EMULATED_EXTREMES(unsigned long)
EMULATED_EXTREMES(long long) EMULATED_EXTREMES(unsigned long long) EMULATED_EXTREMES(float) EMULATED_EXTREMES(double)

// The counts are unsigned, as in HIP.
inline unsigned __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline unsigned __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline unsigned long long __brevll(unsigned long long bits) {
  unsigned long long reversed = 0;
  for (int at = 0; at < 64; ++at) reversed |= (bits >> at & 1) << (63 - at);
  return reversed;
}
inline unsigned __brev(unsigned bits) { return __brevll(bits) >> 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return (uint64_t(high) << 32 | low) << (by & 31) >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (uint64_t(high) << 32 | low) >> (by & 31); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned picked = 0;
  for (int at = 0; at < 4; ++at) picked |= ((uint64_t(high) << 32 | low) >> 8 * (choices >> 4 * at & 7) & 255) << 8 * at;
  return picked;
}
inline int __mul24(int l, int r) { return int64_t(l << 8 >> 8) * (r << 8 >> 8); }
inline unsigned __umul24(unsigned l, unsigned r) { return (l & 0xffffff) * (r & 0xffffff); }
inline int __mulhi(int l, int r) { return int64_t(l) * r >> 32; }
inline unsigned __umulhi(unsigned l, unsigned r) { return uint64_t(l) * r >> 32; }
inline unsigned long long __umul64hi(unsigned long long l, unsigned long long r) { return (unsigned __int128)l * r >> 64; }
inline unsigned __sad(int l, int r, unsigned total) { return total + (l < r ? unsigned(r) - l : unsigned(l) - r); }
inline long long clock64() { return clock(); }
template <class Value> Value __ldg(const volatile Value* address) { return *const_cast<const Value*>(address); }

#define EMULATED_BITS(name, To, From) inline To name(From value) { return __builtin_bit_cast(To, value); }
EMULATED_BITS(__float_as_int, int, float) EMULATED_BITS(__int_as_float, float, int)
EMULATED_BITS(__float_as_uint, unsigned, float) EMULATED_BITS(__uint_as_float, float, unsigned)
EMULATED_BITS(__double_as_longlong, long long, double) EMULATED_BITS(__longlong_as_double, double, long long)
#define EMULATED_ROUNDING(name, Integer, Real)                                               \
  inline Integer name##_rn(Real x) { return emulation::saturated<Integer>(rint(x)); }        \
  inline Integer name##_rz(Real x) { return emulation::saturated<Integer>(trunc(x)); }       \
  inline Integer name##_rd(Real x) { return emulation::saturated<Integer>(floor(x)); }       \
  inline Integer name##_ru(Real x) { return emulation::saturated<Integer>(ceil(x)); }
EMULATED_ROUNDING(__float2int, int, float) EMULATED_ROUNDING(__float2uint, unsigned, float)
EMULATED_ROUNDING(__double2int, int, double) EMULATED_ROUNDING(__float2ll, long long, float)
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline float __double2float_rn(double x) { return x; }

// glibc declares functions of these names for its own use.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __sincosf sincosf
#define __fmaf_rn fmaf
#define __fma_rn fma
inline float __fdividef(float l, float r) { return l / r; }
inline float __fdiv_rn(float l, float r) { return l / r; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float sinpif(float x) { return sin(M_PI * x); }
inline float cospif(float x) { return cos(M_PI * x); }
inline float normcdff(float x) { return erfc(-x / M_SQRT2) / 2; }
