// The interface between an emulated HIP program and the scheduler that runs its lanes.
#pragma once
#include <stddef.h>

struct alignas(4) uint3 { unsigned x, y, z; };
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 other) : x(other.x), y(other.y), z(other.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
constexpr unsigned LANES = 64, BLOCK_THREADS = 1024, SHARED_BYTES = 65536;
extern char dynamic_shared[SHARED_BYTES];

// The values exchanged by the lanes of a wavefront that called meet() at the same place.
struct Meeting {
  unsigned long long present;  // one bit for each of those lanes
  unsigned values[LANES];      // 0 for the others
  unsigned threads, true_votes;  // after a barrier: the threads that arrived, and those that passed nonzero
};

// Waits until no lane of this wavefront is earlier in the program. A barrier also waits for the other wavefronts.
const Meeting& meet(unsigned value = 0, bool barrier = false);
unsigned lane();
void run(void (*kernel)(void*), void* closure, dim3 grid, dim3 block);

// Counts a loop's iterations, so that lanes are ordered by iteration first and by code address second.
struct Loop {
  Loop();
  ~Loop();
  __attribute__((always_inline)) bool next() { return !++iteration; }
  Loop* outer;
  void *frame, *start;
  size_t iteration = 0;
};
}
