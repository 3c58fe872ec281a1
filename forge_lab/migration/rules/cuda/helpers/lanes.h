// Warp intrinsics on 32 lanes. In every file here, a line "//@ name" starts a helper. A ported file gets
// the helpers that it names, and those that they name in turn, comments included.
// Everything here is C++11, and uses only what HIP 5.2 and later releases have in common.

//@ forge_ballot_sync
// A CUDA warp is one half of a 64-lane wavefront. This is the vote of the caller's own half.
__device__ inline unsigned forge_ballot_sync(unsigned members, int vote) {
  return static_cast<unsigned>(__ballot(vote) >> (__lane_id() & 32)) & members;
}

//@ forge_any_sync
__device__ inline int forge_any_sync(unsigned members, int vote) { return forge_ballot_sync(members, vote) != 0; }

//@ forge_all_sync
__device__ inline int forge_all_sync(unsigned members, int vote) { return forge_ballot_sync(members, !vote) == 0; }

//@ forge_uni_sync
__device__ inline int forge_uni_sync(unsigned members, int vote) {
  const unsigned ayes = forge_ballot_sync(members, vote), noes = forge_ballot_sync(members, !vote);
  return ayes == 0 || noes == 0;
}

//@ forge_activemask
__device__ inline unsigned forge_activemask() { return forge_ballot_sync(0xffffffffu, 1); }

//@ forge_syncwarp
// The lanes of a wavefront run in step. What is left of __syncwarp is the ordering of memory.
__device__ inline void forge_syncwarp(unsigned = 0xffffffffu) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

//@ forge_from_lane
// The value that a lane of the caller's 32 holds, of any plain type.
template <class Value>
__device__ inline Value forge_from_lane(Value held, unsigned source) {
  int words[(sizeof(Value) + 3) / 4] = {};
  __builtin_memcpy(words, &held, sizeof(Value));
  for (int& word : words) word = __shfl(word, source & 31, 32);
  __builtin_memcpy(&held, words, sizeof(Value));
  return held;
}

//@ forge_match_any_sync
template <class Value>
__device__ inline unsigned forge_match_any_sync(unsigned members, Value held) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &held, sizeof(Value));
  unsigned equals = 0;
  for (unsigned source = 0; source < 32; ++source) equals |= unsigned(forge_from_lane(bits, source) == bits) << source;
  return equals & members;
}

//@ forge_match_all_sync
template <class Value>
__device__ inline unsigned forge_match_all_sync(unsigned members, Value held, int* same) {
  *same = forge_match_any_sync(members, held) == members;
  return *same ? members : 0;
}

//@ forge_fold
// Combines, in the order of the lanes, the values of those in `chosen`. Without any, it gives `held`.
template <class Value, class Combine>
__device__ inline Value forge_fold(unsigned chosen, Value held, Combine combine) {
  Value folded = held;
  for (unsigned source = 0; source < 32; ++source) {
    const Value theirs = forge_from_lane(held, source);
    if (chosen >> source & 1) folded = chosen & ((1u << source) - 1) ? combine(folded, theirs) : theirs;
  }
  return folded;
}

//@ forge_fns
// The position of the n-th set bit from `start`: upwards, or downwards for a negative n.
__device__ inline unsigned forge_fns(unsigned bits, unsigned start, int nth) {
  if (nth == 0) return bits >> start & 1 ? start : 0xffffffffu;
  const int stride = nth > 0 ? 1 : -1;
  for (unsigned position = start; position < 32; position += stride)
    if (bits >> position & 1 && (nth -= stride) == 0) return position;
  return 0xffffffffu;
}

//@ forge_warp_size
// Ported kernels work in groups of 32 lanes, so that is the size for the host to plan with.
inline hipError_t forge_warp_size(int* lanes, hipDeviceAttribute_t attribute, int device_index) {
  const hipError_t outcome = hipDeviceGetAttribute(lanes, attribute, device_index);
  if (outcome == hipSuccess) *lanes = 32;
  return outcome;
}
