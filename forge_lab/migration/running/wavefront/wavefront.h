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

// What the lanes of a wavefront that reached one place together brought there.
struct Meeting {
  unsigned long long present;  // a bit for each of them
  unsigned values[LANES];      // 0 for the others
  unsigned threads, ayes;      // after a barrier: how many of the block arrived, and how many with a value
};

// Waits until no lane of the caller's wavefront is behind it. At a barrier, it then waits for the other wavefronts.
const Meeting& meet(unsigned value = 0, bool barrier = false);
unsigned lane();
void run(void (*kernel)(void*), void* closure, dim3 grid, dim3 block);

// Counts a loop's iterations, so that a lane in the next iteration is ahead of one later in this.
struct Loop {
  Loop();
  ~Loop();
  __attribute__((always_inline)) bool next() { return !++iteration; }
  Loop* outer;
  void *frame, *start;
  size_t iteration = 0;
};
}
