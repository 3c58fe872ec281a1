// Cooperative groups with CUDA's meaning. HIP's coalesced groups have 64 lanes, and older releases lack
// votes, reductions and scans. These helpers replace HIP's header: a file cannot use both.

//@ forge_groups
// Cooperative groups, in which a warp is 32 lanes: one half of a 64-lane wavefront.
namespace cooperative_groups {
class thread_group {
 public:
  enum reach { in_warp, in_block, in_grid };
  __device__ thread_group(reach scope, unsigned long long place, unsigned long long threads)
      : scope_(scope), place_(place), threads_(threads) {}
  __device__ unsigned thread_rank() const { return place_; }
  __device__ unsigned size() const { return threads_; }
  __device__ unsigned num_threads() const { return threads_; }
  __device__ void sync() const {
    if (scope_ == in_warp) forge_syncwarp();
    else if (scope_ == in_block) __syncthreads();
    else __ockl_grid_sync();
  }

 protected:
  reach scope_;
  unsigned long long place_, threads_;
};
struct thread_block : thread_group {
  __device__ thread_block()
      : thread_group(in_block, threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z),
                     blockDim.x * blockDim.y * blockDim.z) {}
  __device__ static void sync() { __syncthreads(); }
  __device__ static dim3 group_index() { return dim3(blockIdx.x, blockIdx.y, blockIdx.z); }
  __device__ static dim3 thread_index() { return dim3(threadIdx.x, threadIdx.y, threadIdx.z); }
  __device__ static dim3 group_dim() { return dim3(blockDim.x, blockDim.y, blockDim.z); }
  __device__ static dim3 dim_threads() { return group_dim(); }
};
__device__ inline thread_block this_thread_block() { return thread_block(); }
template <class Group> __device__ inline void sync(const Group& group) { group.sync(); }
template <class Group> __device__ inline auto thread_rank(const Group& group) -> decltype(group.thread_rank()) {
  return group.thread_rank();
}
template <class Group> __device__ inline auto group_size(const Group& group) -> decltype(group.size()) {
  return group.size();
}
}

//@ forge_grid_groups: this_grid grid_group
namespace cooperative_groups {  // adds to forge_groups
struct grid_group : thread_group {
  __device__ grid_group()
      : thread_group(in_grid, block_rank() * thread_block().size() + thread_block().thread_rank(),
                     num_blocks() * thread_block().size()) {}
  __device__ unsigned long long thread_rank() const { return place_; }
  __device__ unsigned long long size() const { return threads_; }
  __device__ unsigned long long num_threads() const { return threads_; }
  __device__ static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  __device__ static unsigned long long block_rank() {
    return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z);
  }
  __device__ static dim3 block_index() { return thread_block::group_index(); }
  __device__ static dim3 group_dim() { return dim3(gridDim.x, gridDim.y, gridDim.z); }
  __device__ static dim3 dim_blocks() { return group_dim(); }
  __device__ static bool is_valid() { return __ockl_grid_is_valid(); }
};
__device__ inline grid_group this_grid() { return grid_group(); }
}

//@ forge_lane_groups: tiled_partition thread_block_tile coalesced_threads coalesced_group this_thread
namespace cooperative_groups {  // adds to forge_groups
// Any set of the lanes of one warp.
class coalesced_group : public thread_group {
 public:
  __device__ explicit coalesced_group(unsigned members, unsigned index = 0, unsigned siblings = 1)
      : thread_group(in_warp, __popc(members & ((1u << (__lane_id() & 31)) - 1)), __popc(members)),
        members_(members), index_(index), siblings_(siblings) {}
  __device__ unsigned members() const { return members_; }
  __device__ unsigned meta_group_rank() const { return index_; }
  __device__ unsigned meta_group_size() const { return siblings_; }
  template <class Value> __device__ Value shfl(Value held, unsigned place) const {
    return forge_from_lane(held, forge_fns(members_, 0, place % size() + 1));
  }
  template <class Value> __device__ Value shfl_up(Value held, unsigned by) const {
    return shfl(held, by <= thread_rank() ? thread_rank() - by : thread_rank());
  }
  template <class Value> __device__ Value shfl_down(Value held, unsigned by) const {
    return shfl(held, by < size() - thread_rank() ? thread_rank() + by : thread_rank());
  }
  __device__ int any(int vote) const { return forge_ballot_sync(members_, vote) != 0; }
  __device__ int all(int vote) const { return forge_ballot_sync(members_, !vote) == 0; }
  __device__ unsigned ballot(int vote) const { return by_rank(forge_ballot_sync(members_, vote)); }
  template <class Value> __device__ unsigned match_any(Value held) const {
    return by_rank(forge_match_any_sync(members_, held));
  }
  template <class Value> __device__ unsigned match_all(Value held, int& same) const {
    same = forge_match_any_sync(members_, held) == members_;
    return same ? by_rank(members_) : 0;
  }

 private:
  __device__ unsigned by_rank(unsigned lanes) const {
    unsigned ranks = 0, place = 0;
    for (unsigned rest = members_; rest; rest &= rest - 1) ranks |= unsigned((lanes & rest & -rest) != 0) << place++;
    return ranks;
  }
  unsigned members_, index_, siblings_;
};
template <unsigned Lanes, class Parent = void>
struct thread_block_tile : coalesced_group {
  static_assert(Lanes && Lanes <= 32 && !(Lanes & (Lanes - 1)), "a tile is a power of two, up to 32 threads");
  __device__ thread_block_tile(unsigned index, unsigned siblings)
      : coalesced_group(0xffffffffu >> (32 - Lanes) << first(), index, siblings) {}
  template <class Other> __device__ thread_block_tile(const thread_block_tile<Lanes, Other>& tile)
      : coalesced_group(tile) {}
  __device__ static constexpr unsigned size() { return Lanes; }
  __device__ static constexpr unsigned num_threads() { return Lanes; }
  __device__ static unsigned thread_rank() { return __lane_id() & (Lanes - 1); }
  template <class Value> __device__ Value shfl(Value held, unsigned place) const {
    return forge_from_lane(held, first() + place % Lanes);
  }
  template <class Value> __device__ Value shfl_up(Value held, unsigned by) const {
    return shfl(held, by <= thread_rank() ? thread_rank() - by : thread_rank());
  }
  template <class Value> __device__ Value shfl_down(Value held, unsigned by) const {
    return shfl(held, by < Lanes - thread_rank() ? thread_rank() + by : thread_rank());
  }
  template <class Value> __device__ Value shfl_xor(Value held, unsigned flip) const {
    return shfl(held, thread_rank() ^ flip);
  }

 private:
  __device__ static unsigned first() { return __lane_id() & (32 - Lanes); }
};
template <unsigned Lanes, class Parent>
__device__ inline thread_block_tile<Lanes, Parent> tiled_partition(const Parent& whole) {
  return thread_block_tile<Lanes, Parent>(whole.thread_rank() / Lanes, (whole.size() + Lanes - 1) / Lanes);
}
__device__ inline thread_group tiled_partition(const thread_group& whole, unsigned lanes) {
  const unsigned rest = whole.size() - whole.thread_rank() / lanes * lanes;
  return thread_group(thread_group::in_warp, whole.thread_rank() % lanes, rest < lanes ? rest : lanes);
}
__device__ inline coalesced_group tiled_partition(const coalesced_group& whole, unsigned lanes) {
  const unsigned index = whole.thread_rank() / lanes;
  return coalesced_group(forge_match_any_sync(whole.members(), index), index, (whole.size() + lanes - 1) / lanes);
}
__device__ inline coalesced_group coalesced_threads() { return coalesced_group(forge_ballot_sync(0xffffffffu, 1)); }
__device__ inline thread_block_tile<1> this_thread() { return thread_block_tile<1>(0, 1); }
}

//@ forge_labeled_groups: labeled_partition binary_partition
namespace cooperative_groups {  // adds to forge_lane_groups
template <class Label> __device__ inline coalesced_group labeled_partition(const coalesced_group& whole, Label tag) {
  const unsigned members = forge_match_any_sync(whole.members(), tag), lowest = members & -members;
  const unsigned leaders = forge_ballot_sync(whole.members(), lowest == 1u << (__lane_id() & 31));
  return coalesced_group(members, __popc(leaders & (lowest - 1)), __popc(leaders));
}
__device__ inline coalesced_group binary_partition(const coalesced_group& whole, bool tag) {
  return labeled_partition(whole, tag);
}
}

//@ forge_group_reductions: reduce inclusive_scan exclusive_scan
namespace cooperative_groups {  // adds to forge_lane_groups
template <class Value> struct plus { __device__ Value operator()(Value l, Value r) const { return l + r; } };
template <class Value> struct less { __device__ Value operator()(Value l, Value r) const { return r < l ? r : l; } };
template <class Value> struct greater { __device__ Value operator()(Value l, Value r) const { return l < r ? r : l; } };
template <class Value> struct bit_and { __device__ Value operator()(Value l, Value r) const { return l & r; } };
template <class Value> struct bit_or { __device__ Value operator()(Value l, Value r) const { return l | r; } };
template <class Value> struct bit_xor { __device__ Value operator()(Value l, Value r) const { return l ^ r; } };
template <unsigned Lanes, class Parent, class Value, class Combine>
__device__ inline Value reduce(const thread_block_tile<Lanes, Parent>& tile, Value held, Combine combine) {
  for (unsigned flip = Lanes / 2; flip; flip /= 2) held = combine(held, tile.shfl_xor(held, flip));
  return held;
}
template <class Value, class Combine>
__device__ inline Value reduce(const coalesced_group& group, Value held, Combine combine) {
  return forge_fold(group.members(), held, combine);
}
template <class Group, class Value, class Combine = plus<Value>>
__device__ inline Value inclusive_scan(const Group& group, Value held, Combine combine = Combine()) {
  for (unsigned by = 1; by < 32; by *= 2) {
    const Value earlier = group.shfl_up(held, by);
    if (by <= group.thread_rank()) held = combine(earlier, held);
  }
  return held;
}
template <class Group, class Value, class Combine = plus<Value>>
__device__ inline Value exclusive_scan(const Group& group, Value held, Combine combine = Combine()) {
  const Value earlier = group.shfl_up(cooperative_groups::inclusive_scan(group, held, combine), 1);
  return group.thread_rank() ? earlier : Value();
}
}

//@ forge_group_copies: memcpy_async
namespace cooperative_groups {  // adds to forge_groups; the copy is over by the time that it returns
template <class Group>
__device__ inline void memcpy_async(const Group& group, void* to, const void* from, size_t bytes) {
  for (size_t at = group.thread_rank(); at < bytes; at += group.size())
    static_cast<char*>(to)[at] = static_cast<const char*>(from)[at];
}
template <class Group> __device__ inline void wait(const Group& group) { group.sync(); }
template <unsigned Pending, class Group> __device__ inline void wait_prior(const Group& group) { group.sync(); }
}
