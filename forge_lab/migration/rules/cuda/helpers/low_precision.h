// Half, bfloat16 and fp8. half_functions.py generates the functions on them whose names follow a pattern.

//@ forge_half_atomics
// atomicAdd for half, half2 and bfloat16: a compare-and-swap on the word that holds the value.
template <class Value, class = typename std::enable_if<std::is_class<Value>::value && sizeof(Value) <= 4>::type>
__device__ inline Value atomicAdd(Value* address, typename std::common_type<Value>::type added) {
  const size_t within = reinterpret_cast<size_t>(address) & 3;
  unsigned* word = reinterpret_cast<unsigned*>(reinterpret_cast<char*>(address) - within);
  for (unsigned seen = *word;;) {
    const unsigned expected = seen;
    Value before;
    __builtin_memcpy(&before, reinterpret_cast<char*>(&seen) + within, sizeof(Value));
    const Value after = before + added;
    __builtin_memcpy(reinterpret_cast<char*>(&seen) + within, &after, sizeof(Value));
    if ((seen = atomicCAS(word, expected, seen)) == expected) return before;
  }
}

//@ forge_bfloat16
#include <hip/hip_fp16.h>
#if HIP_VERSION >= 50700000
#include <hip/hip_bf16.h>
#else  // an older HIP: the same bits, computed in float and rounded to the nearest even
#define FORGE_OWN_BFLOAT16
#define FORGE_BOTH __host__ __device__ inline
struct __hip_bfloat16 {
  unsigned short bits;
  __hip_bfloat16() = default;
  FORGE_BOTH __hip_bfloat16(float wide) {
    const unsigned word = __builtin_bit_cast(unsigned, wide);
    bits = wide != wide ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  FORGE_BOTH operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};
struct alignas(4) __hip_bfloat162 { __hip_bfloat16 x, y; };
#define FORGE_OPERATION(sign)                                                                               \
  template <class Same, class = typename std::enable_if<std::is_same<Same, __hip_bfloat16>::value>::type>   \
  FORGE_BOTH Same operator sign(Same l, Same r) { return float(l) sign float(r); }                          \
  FORGE_BOTH __hip_bfloat16& operator sign##=(__hip_bfloat16& l, __hip_bfloat16 r) { return l = l sign r; } \
  FORGE_BOTH __hip_bfloat162 operator sign(__hip_bfloat162 l, __hip_bfloat162 r) { return {l.x sign r.x, l.y sign r.y}; } \
  FORGE_BOTH __hip_bfloat162& operator sign##=(__hip_bfloat162& l, __hip_bfloat162 r) { return l = l sign r; }
FORGE_OPERATION(+) FORGE_OPERATION(-) FORGE_OPERATION(*) FORGE_OPERATION(/)
FORGE_BOTH __hip_bfloat16 __float2bfloat16(float wide) { return wide; }
FORGE_BOTH float __bfloat162float(__hip_bfloat16 narrow) { return narrow; }
FORGE_BOTH __hip_bfloat162 __float22bfloat162_rn(float2 pair) { return {pair.x, pair.y}; }
FORGE_BOTH __hip_bfloat162 __halves2bfloat162(__hip_bfloat16 low, __hip_bfloat16 high) { return {low, high}; }
FORGE_BOTH float2 __bfloat1622float2(__hip_bfloat162 pair) { return make_float2(pair.x, pair.y); }
FORGE_BOTH float __low2float(__hip_bfloat162 pair) { return pair.x; }
FORGE_BOTH float __high2float(__hip_bfloat162 pair) { return pair.y; }
#undef FORGE_OPERATION
#undef FORGE_BOTH
#endif

//@ forge_to_16_bits
// Rounds to half or bfloat16: to the nearest even ('n'), towards zero ('z'), down ('d') or up ('u').
#include <hip/hip_fp16.h>
template <class Narrow> __host__ __device__ inline Narrow forge_to_16_bits(float wide, char mode) {
  Narrow narrow(wide);
  const float nearest = float(narrow);
  if (mode == 'n' || nearest == wide || wide != wide) return narrow;
  unsigned short bits;
  __builtin_memcpy(&bits, &narrow, 2);
  bits += (mode != 'z' && (mode == 'u') == (wide > 0)) - (fabsf(nearest) > fabsf(wide));
  __builtin_memcpy(static_cast<void*>(&narrow), &bits, 2);
  return narrow;
}
// A wider value is first rounded to the float whose last bit is odd, so that rounding twice does no harm.
template <class Narrow, class Wide> __host__ __device__ inline Narrow forge_to_16_bits(Wide exact, char mode) {
  const float nearest = float(exact);
  const bool above = nearest >= 9.223372036854775808e18f && std::is_same<Wide, long long>::value;
  const bool beyond = above || (nearest >= 1.8446744073709551616e19f && std::is_integral<Wide>::value);
  typedef typename std::conditional<sizeof(Wide) == 8, Wide, double>::type Both;
  const int outward = beyond ? -1 : ((Both(exact) > Both(nearest)) - (Both(exact) < Both(nearest))) * (exact < 0 ? -1 : 1);
  const unsigned word = __builtin_bit_cast(unsigned, nearest);
  return forge_to_16_bits<Narrow>(__builtin_bit_cast(float, word & 1 ? word : word + outward), mode);
}

//@ forge_pair
template <class Pair, class Wide> __host__ __device__ inline Pair forge_pair(Wide low, Wide high) {
  typedef typename std::conditional<std::is_same<Pair, __half2>::value, __half, decltype(Pair::x)>::type Narrow;
  return Pair{forge_to_16_bits<Narrow>(low, 'n'), forge_to_16_bits<Narrow>(high, 'n')};
}

//@ forge_saturated
// CUDA's conversions to an integer stop at its limits, and turn NaN into 0, or for 64 bits into the top bit.
#include <limits>
template <class Integer> __host__ __device__ inline Integer forge_saturated(float whole) {
  constexpr Integer least = (std::numeric_limits<Integer>::min)(), most = (std::numeric_limits<Integer>::max)();
  if (whole != whole) return sizeof(Integer) == 8 ? Integer(1ull << 63) : 0;
  return whole <= float(least) ? least : whole >= float(most) ? most : Integer(whole);
}

//@ forge_fp8
// CUDA's fp8 formats, converted in software. gfx942's own (FNUZ) have other bits and another range.
#include <hip/hip_fp16.h>
typedef unsigned char forge_fp8_storage_t;
typedef unsigned short forge_fp8x2_storage_t;
typedef unsigned forge_fp8x4_storage_t;
enum forge_saturation_t { forge_NOSAT, forge_SATFINITE };
enum forge_fp8_interpretation_t { forge_E4M3, forge_E5M2 };
#define FORGE_BOTH __host__ __device__ inline
FORGE_BOTH forge_fp8_storage_t forge_cvt_double_to_fp8(double wide, forge_saturation_t limit, forge_fp8_interpretation_t kind) {
  const int digits = kind == forge_E4M3 ? 3 : 2, least = kind == forge_E4M3 ? -6 : -14;
  const int largest = kind == forge_E4M3 ? 0x7e : 0x7b, sign = __builtin_signbit(wide) ? 0x80 : 0;
  if (wide != wide) return 0x7f;
  const double size = fmin(fabs(wide), 1e6);
  const int exponent = size < ldexp(1.0, least) ? least : ilogb(size);
  const int bits = ((exponent - least) << digits) + int(rint(ldexp(size, digits - exponent)));
  return sign | (bits <= largest ? bits : largest + (limit == forge_NOSAT));
}
FORGE_BOTH float forge_fp8_value(forge_fp8_storage_t stored, forge_fp8_interpretation_t kind) {
  const int digits = kind == forge_E4M3 ? 3 : 2, least = kind == forge_E4M3 ? -6 : -14, bits = stored & 0x7f;
  if (bits > (kind == forge_E4M3 ? 0x7e : 0x7c)) return __builtin_nanf("");
  const int above = bits >> digits ? (bits >> digits) - 1 : 0;
  const bool endless = kind == forge_E5M2 && bits == 0x7c;
  const float size = endless ? __builtin_inff() : ldexpf(bits - (above << digits), least + above - digits);
  return stored & 0x80 ? -size : size;
}
FORGE_BOTH forge_fp8_storage_t forge_cvt_float_to_fp8(float wide, forge_saturation_t limit, forge_fp8_interpretation_t kind) {
  return forge_cvt_double_to_fp8(wide, limit, kind);
}
FORGE_BOTH forge_fp8_storage_t forge_cvt_halfraw_to_fp8(__half_raw wide, forge_saturation_t limit, forge_fp8_interpretation_t kind) {
  return forge_cvt_double_to_fp8(float(__half(wide)), limit, kind);
}
FORGE_BOTH forge_fp8x2_storage_t forge_cvt_float2_to_fp8x2(float2 wide, forge_saturation_t limit, forge_fp8_interpretation_t kind) {
  return forge_cvt_double_to_fp8(wide.x, limit, kind) | forge_cvt_double_to_fp8(wide.y, limit, kind) << 8;
}
FORGE_BOTH __half_raw forge_cvt_fp8_to_halfraw(forge_fp8_storage_t stored, forge_fp8_interpretation_t kind) {
  return __half(forge_fp8_value(stored, kind));
}
FORGE_BOTH __half2_raw forge_cvt_fp8x2_to_halfraw2(forge_fp8x2_storage_t stored, forge_fp8_interpretation_t kind) {
  return __floats2half2_rn(forge_fp8_value(stored & 255, kind), forge_fp8_value(stored >> 8, kind));
}
template <forge_fp8_interpretation_t Kind> struct forge_fp8 {
  forge_fp8_storage_t __x;
  forge_fp8() = default;
  FORGE_BOTH explicit forge_fp8(double wide) : __x(forge_cvt_double_to_fp8(wide, forge_SATFINITE, Kind)) {}
  template <class Value> FORGE_BOTH explicit forge_fp8(Value wide) : forge_fp8(double(float(wide))) {}
  template <class Value> FORGE_BOTH explicit operator Value() const { return Value(forge_fp8_value(__x, Kind)); }
};
template <forge_fp8_interpretation_t Kind> struct forge_fp8x2 {
  forge_fp8x2_storage_t __x;
  forge_fp8x2() = default;
  FORGE_BOTH explicit forge_fp8x2(float2 wide) : __x(forge_cvt_float2_to_fp8x2(wide, forge_SATFINITE, Kind)) {}
  FORGE_BOTH explicit forge_fp8x2(__half2 wide) : forge_fp8x2(__half22float2(wide)) {}
  FORGE_BOTH explicit operator float2() const { return make_float2(forge_fp8_value(__x & 255, Kind), forge_fp8_value(__x >> 8, Kind)); }
  FORGE_BOTH explicit operator __half2() const { return __half2(forge_cvt_fp8x2_to_halfraw2(__x, Kind)); }
};
template <forge_fp8_interpretation_t Kind> struct forge_fp8x4 {
  forge_fp8x4_storage_t __x;
  forge_fp8x4() = default;
  FORGE_BOTH explicit forge_fp8x4(float4 wide)
      : __x(forge_fp8x2<Kind>(make_float2(wide.x, wide.y)).__x | unsigned(forge_fp8x2<Kind>(make_float2(wide.z, wide.w)).__x) << 16) {}
  FORGE_BOTH explicit operator float4() const {
    return make_float4(forge_fp8_value(__x & 255, Kind), forge_fp8_value(__x >> 8 & 255, Kind),
                       forge_fp8_value(__x >> 16 & 255, Kind), forge_fp8_value(__x >> 24, Kind));
  }
};
typedef forge_fp8<forge_E4M3> forge_fp8_e4m3;
typedef forge_fp8<forge_E5M2> forge_fp8_e5m2;
typedef forge_fp8x2<forge_E4M3> forge_fp8x2_e4m3;
typedef forge_fp8x2<forge_E5M2> forge_fp8x2_e5m2;
typedef forge_fp8x4<forge_E4M3> forge_fp8x4_e4m3;
typedef forge_fp8x4<forge_E5M2> forge_fp8x4_e5m2;
#undef FORGE_BOTH
