// The half types. emulation.py adds the functions on them that a program names, from half_functions.py.
#pragma once
#include "hip_runtime.h"

struct __half_raw { unsigned short x; };
struct __half2_raw { unsigned short x, y; };
struct __half {
  _Float16 value;
  __half() = default;
  __half(__half_raw raw) : value(__builtin_bit_cast(_Float16, raw.x)) {}
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>> __half(Number number) : value(number) {}
  operator float() const { return value; }
  operator __half_raw() const { return __builtin_bit_cast(__half_raw, value); }
};
struct alignas(4) __half2 {
  __half x, y;
  __half2() = default;
  __half2(__half x, __half y) : x(x), y(y) {}
  __half2(__half2_raw raw) : x(__half_raw{raw.x}), y(__half_raw{raw.y}) {}
  operator __half2_raw() const { return __builtin_bit_cast(__half2_raw, *this); }
};
using half = __half;
using half2 = __half2;

#define EMULATED_HALF_OPERATOR(sign)                                                                \
  template <class Half, std::enable_if_t<std::is_same_v<Half, __half>, int> = 0>                    \
  Half operator sign(Half l, Half r) { return float(l) sign float(r); }                             \
  inline __half& operator sign##=(__half& l, __half r) { return l = l sign r; }                     \
  inline __half2 operator sign(__half2 l, __half2 r) { return {l.x sign r.x, l.y sign r.y}; }       \
  inline __half2& operator sign##=(__half2& l, __half2 r) { return l = l sign r; }
EMULATED_HALF_OPERATOR(+) EMULATED_HALF_OPERATOR(-) EMULATED_HALF_OPERATOR(*) EMULATED_HALF_OPERATOR(/)

inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline float __half2float(__half x) { return x; }
inline float __low2float(__half2 pair) { return pair.x; }
inline float __high2float(__half2 pair) { return pair.y; }
inline __half __low2half(__half2 pair) { return pair.x; }
inline __half __high2half(__half2 pair) { return pair.y; }
inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
inline __half2 make_half2(__half x, __half y) { return {x, y}; }
inline __half2 __halves2half2(__half x, __half y) { return {x, y}; }
inline __half2 __half2half2(__half x) { return {x, x}; }
inline __half2 __float2half2_rn(float x) { return {x, x}; }
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline __half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
inline unsigned short __half_as_ushort(__half x) { return __builtin_bit_cast(unsigned short, x); }
inline __half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }
