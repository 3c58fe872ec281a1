// Intrinsics and PTX instructions that HIP lacks. "forge_x" takes the place of CUDA's "__x".

//@ forge_dp4a
__device__ inline int forge_dp4a(int left, int right, int total) {
  unsigned wrapping = total;
  for (int at = 0; at < 32; at += 8) wrapping += (signed char)(left >> at) * (signed char)(right >> at);
  return wrapping;
}
__device__ inline unsigned forge_dp4a(unsigned left, unsigned right, unsigned total) {
  for (int at = 0; at < 32; at += 8) total += (left >> at & 255) * (right >> at & 255);
  return total;
}
__device__ inline int forge_dp4a(char4 l, char4 r, int total) {
  return total + (signed char)l.x * (signed char)r.x + (signed char)l.y * (signed char)r.y +
         (signed char)l.z * (signed char)r.z + (signed char)l.w * (signed char)r.w;
}
__device__ inline unsigned forge_dp4a(uchar4 l, uchar4 r, unsigned total) {
  return total + l.x * r.x + l.y * r.y + l.z * r.z + l.w * r.w;
}

//@ forge_dp2a_lo
__device__ inline int forge_dp2a_lo(int left, int right, int total) {
  return unsigned(total) + short(left) * (signed char)right + (left >> 16) * (signed char)(right >> 8);
}
__device__ inline unsigned forge_dp2a_lo(unsigned left, unsigned right, unsigned total) {
  return total + (left & 65535) * (right & 255) + (left >> 16) * (right >> 8 & 255);
}

//@ forge_dp2a_hi
template <class Word> __device__ inline Word forge_dp2a_hi(Word left, Word right, Word total) {
  return forge_dp2a_lo(left, right >> 16, total);
}

//@ forge_int_hadd
__device__ inline int forge_int_hadd(int l, int r) { return (0ll + l + r) >> 1; }
template <class Half, class = typename std::enable_if<std::is_class<Half>::value>::type>
__device__ inline Half forge_int_hadd(Half l, Half r) { return __hadd(l, r); }

//@ forge_packed
// Applies a function to each pair of the 8-bit or 16-bit parts of two words.
template <class Part, class Apply>
__device__ inline unsigned forge_packed(unsigned left, unsigned right, Apply apply) {
  const unsigned bits = 8 * sizeof(Part);
  unsigned packed = 0;
  for (unsigned at = 0; at < 32; at += bits)
    packed |= (unsigned(apply(Part(left >> at), Part(right >> at))) & ((1u << bits) - 1)) << at;
  return packed;
}

//@ forge_rounded
// From a result rounded to nearest and the sign of what that lost, the result rounded down, up or to zero.
template <class Real>
__device__ inline Real forge_rounded(Real nearest, double lost, char mode) {
  const bool down = mode == 'd' || (mode == 'z' && nearest > 0), up = mode == 'u' || (mode == 'z' && nearest < 0);
  if (down && lost < 0) return nextafter(nearest, Real(-INFINITY));
  return up && lost > 0 ? nextafter(nearest, Real(INFINITY)) : nearest;
}

//@ forge_narrowed
__device__ inline float forge_narrowed(double exact, char mode) {
  return forge_rounded(float(exact), exact - float(exact), mode);
}

//@ forge_rounded_sum
template <class Real>
__device__ inline Real forge_rounded_sum(Real left, Real right, char mode) {
  const Real nearest = left + right;
  if (nearest == 0) return mode == 'd' ? -(-left - right) : nearest;
  if (__builtin_isinf(nearest))
    return __builtin_isinf(left) || __builtin_isinf(right) ? nearest : forge_rounded(nearest, -nearest, mode);
  const Real lost = fabs(left) < fabs(right) ? left - (nearest - right) : right - (nearest - left);
  return forge_rounded(nearest, lost, mode);
}

//@ forge_bfe
template <class Word>
__device__ inline Word forge_bfe(Word word, unsigned start, unsigned length) {
  const unsigned bits = 8 * sizeof(Word);
  start &= 255, length &= 255;
  if (length == 0) return 0;
  if (start >= bits) return word < 0 ? Word(-1) : 0;
  if (start + length >= bits) return word >> start;
  return Word(static_cast<unsigned long long>(word) << (bits - start - length)) >> (bits - length);
}

//@ forge_bfi
template <class Word>
__device__ inline Word forge_bfi(Word field, Word word, unsigned start, unsigned length) {
  const unsigned bits = 8 * sizeof(Word);
  start &= 255, length &= 255;
  if (start >= bits) return word;
  const Word hole = (length >= bits ? ~Word(0) : (Word(1) << length) - 1) << start;
  return (word & ~hole) | (field << start & hole);
}

//@ forge_prmt
__device__ inline unsigned forge_prmt(unsigned low, unsigned high, unsigned choices) {
  unsigned picked = 0;
  for (unsigned at = 0; at < 32; at += 8, choices >>= 4) {
    const unsigned octet = (choices & 4 ? high : low) >> 8 * (choices & 3) & 255;
    picked |= (choices & 8 ? (octet >> 7) * 255 : octet) << at;
  }
  return picked;
}

//@ forge_lop3
__device__ inline unsigned forge_lop3(unsigned first, unsigned second, unsigned third, unsigned truths) {
  unsigned bits = 0;
  for (unsigned row = 0; row < 8; ++row)
    if (truths >> row & 1) bits |= (row & 4 ? first : ~first) & (row & 2 ? second : ~second) & (row & 1 ? third : ~third);
  return bits;
}

//@ forge_nanosleep
// One step of s_sleep is 64 cycles: about 40 ns. CUDA sleeps for a millisecond at most.
__device__ inline void forge_nanosleep(unsigned nanoseconds) {
  for (unsigned slept = 0; slept < nanoseconds && slept < 1000000; slept += 40) __builtin_amdgcn_s_sleep(1);
}

//@ forge_tanhf
__device__ inline float forge_tanhf(float argument) { return tanhf(argument); }

//@ forge_ldcv
// A load past the first cache, which sees what other blocks have written.
template <class Value> __device__ inline Value forge_ldcv(const Value* address) {
  typedef typename std::conditional<alignof(Value) % 4 == 0, unsigned,
      typename std::conditional<alignof(Value) == 2, unsigned short, unsigned char>::type>::type Narrow;
  typedef typename std::conditional<alignof(Value) % 8 == 0, unsigned long long, Narrow>::type Piece;
  Piece pieces[sizeof(Value) / sizeof(Piece)];
  const volatile Piece* from = reinterpret_cast<const volatile Piece*>(address);
  for (Piece& piece : pieces) piece = *from++;
  Value loaded;
  __builtin_memcpy(&loaded, pieces, sizeof(Value));
  return loaded;
}

//@ forge_ldcg
template <class Value> __device__ inline Value forge_ldcg(const Value* address) { return forge_ldcv(address); }
