// Runs a grid on one CPU thread, a block at a time. Each lane is a coroutine that runs until it calls meet().
//
// A wavefront executes one instruction at a time for all its active lanes, and runs divergent branches in turn.
// To get the same order, the lanes that are earliest in the program run first, together. A lane's place is its
// stack of return addresses, with the iteration of each loop that it is in.
#include "wavefront.h"

#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <mutex>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
alignas(256) char dynamic_shared[SHARED_BYTES];

namespace {
constexpr size_t STACK_BYTES = 1 << 20, GUARD_BYTES = 1 << 16, PLACE_WORDS = 256;

struct Lane {
  enum { runnable, waiting, done } state;
  jmp_buf resume;
  void* first_frame;  // null until the coroutine has been started
  dim3 index;
  Loop* loops;
  uintptr_t place[PLACE_WORDS];  // innermost first
  unsigned depth, value;
  bool barrier;
};

struct Wavefront {
  Meeting meeting;
  bool at_barrier, done;
};

Lane lanes[BLOCK_THREADS];
Wavefront wavefronts[BLOCK_THREADS / LANES];
thread_local Lane* current;  // null in host code
jmp_buf scheduler;
void (*kernel)(void*);
void* closure;
std::mutex one_grid_at_a_time;

// Every line is flushed, so that a program that crashes or is stopped still shows what it printed.
const int line_buffered = setvbuf(stdout, nullptr, _IOLBF, 0);

__attribute__((noinline)) void yield() {
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

// Each coroutine is reused for the same thread index in every block.
void lane_main() {
  current->first_frame = __builtin_frame_address(0);
  for (;;) {
    kernel(closure);
    current->state = Lane::done;
    yield();
  }
}

__attribute__((noinline)) void resume(Lane& lane) {
  current = &lane;
  threadIdx = lane.index;
  if (_setjmp(scheduler)) return;
  if (lane.first_frame) _longjmp(lane.resume, 1);
  void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) perror("The emulation has no memory for a lane"), exit(1);
  mprotect(stack, GUARD_BYTES, PROT_NONE);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&start, lane_main, 0);
  setcontext(&start);
}

// Returns a negative number if `left` is earlier in the program than `right`, and 0 if they are at the same place.
int compare(const Lane& left, const Lane& right) {
  for (unsigned l = left.depth, r = right.depth; l && r;)
    if (left.place[--l] != right.place[--r]) return left.place[l] < right.place[r] ? -1 : 1;
  return 0;
}

// Runs each runnable lane to its next meet(), then makes the lanes at the earliest place runnable again.
void step(Wavefront& wavefront, Lane* first, unsigned count) {
  const Lane* earliest = nullptr;
  for (Lane* lane = first; lane < first + count; ++lane) {
    if (lane->state == Lane::runnable) resume(*lane);
    if (lane->state == Lane::waiting && (!earliest || compare(*lane, *earliest) < 0)) earliest = lane;
  }
  wavefront.done = !earliest;
  if (wavefront.done) return;
  wavefront.meeting = {};
  wavefront.at_barrier = earliest->barrier;
  for (unsigned at = 0; at < count; ++at)
    if (first[at].state == Lane::waiting && !compare(first[at], *earliest)) {
      first[at].state = Lane::runnable;
      wavefront.meeting.present |= 1ull << at;
      wavefront.meeting.values[at] = first[at].value;
    } else if (first[at].state == Lane::waiting && first[at].barrier && wavefront.at_barrier) {
      puts("Lanes of one wavefront wait at different barriers. On the GPU they would pass them in turn."), exit(1);
    }
}

// A barrier counts wavefronts, not threads, and does not wait for one that has ended.
void release_barrier(unsigned count) {
  unsigned threads = 0, true_votes = 0;
  for (unsigned at = 0; at < count; ++at) {
    if (wavefronts[at].done) continue;
    if (!wavefronts[at].at_barrier) return;
    threads += __builtin_popcountll(wavefronts[at].meeting.present);
    for (unsigned value : wavefronts[at].meeting.values) true_votes += value != 0;
  }
  for (unsigned at = 0; at < count; ++at)
    wavefronts[at].at_barrier = false, wavefronts[at].meeting.threads = threads, wavefronts[at].meeting.true_votes = true_votes;
}

void run_block(unsigned threads) {
  const unsigned count = (threads + LANES - 1) / LANES;
  for (unsigned at = 0; at < threads; ++at) lanes[at].state = Lane::runnable;
  for (unsigned at = 0; at < count; ++at) wavefronts[at].done = wavefronts[at].at_barrier = false;
  for (unsigned left = count; left; release_barrier(count))
    for (unsigned at = 0; at < count; ++at)
      if (!wavefronts[at].done && !wavefronts[at].at_barrier) {
        step(wavefronts[at], lanes + at * LANES, at + 1 < count ? LANES : threads - at * LANES);
        left -= wavefronts[at].done;
      }
}
}

unsigned lane() { return current ? (current - lanes) % LANES : 0; }

__attribute__((noinline)) const Meeting& meet(unsigned value, bool barrier) {
  static const Meeting alone = {};
  if (!current) return alone;
  Lane& lane = *current;
  const Loop* loop = lane.loops;
  lane.depth = 0;
  // A frame starts with the address of its caller's frame, and then the return address.
  for (void** frame = (void**)__builtin_frame_address(0); frame != lane.first_frame; frame = (void**)frame[0]) {
    if (lane.depth + 64 > PLACE_WORDS) puts("The emulation has no room for calls this deep."), exit(1);
    lane.place[lane.depth++] = (uintptr_t)frame[1];
    for (; loop && loop->frame == frame[0]; loop = loop->outer) {
      lane.place[lane.depth++] = loop->iteration;
      lane.place[lane.depth++] = (uintptr_t)loop->start;
    }
  }
  lane.state = Lane::waiting, lane.value = value, lane.barrier = barrier;
  yield();
  return wavefronts[(&lane - lanes) / LANES].meeting;
}

void run(void (*function)(void*), void* arguments, dim3 grid, dim3 block) {
  const std::lock_guard<std::mutex> lock(one_grid_at_a_time);
  kernel = function, closure = arguments, gridDim = grid, blockDim = block;
  const unsigned threads = block.x * block.y * block.z;
  for (unsigned at = 0; at < threads; ++at)
    lanes[at].index = dim3(at % block.x, at / block.x % block.y, at / block.x / block.y);
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block(threads);
  current = nullptr;
}

Loop::Loop() : frame(*(void**)__builtin_frame_address(0)), start(__builtin_return_address(0)) {
  if (current) outer = current->loops, current->loops = this;
}

Loop::~Loop() {
  if (current) current->loops = outer;
}
}

// The hooks that -fsanitize=thread calls before each access. Calling meet() at volatile ones keeps the lanes in
// step through a warp-synchronous reduction, and lets other wavefronts run while one polls a flag.
extern "C" {
#define HOOKS(bytes)                                        \
  void __tsan_read##bytes(void*) {}                         \
  void __tsan_write##bytes(void*) {}                        \
  void __tsan_volatile_read##bytes(void*) { emulation::meet(); } \
  void __tsan_volatile_write##bytes(void*) { emulation::meet(); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_init() {}
void __tsan_read_range(void*, size_t) {}
void __tsan_write_range(void*, size_t) {}
void __tsan_vptr_update(void*, void*) {}
// The standard library's own atomics, in host code.
#define ATOMICS(bits, Word)                                                                                        \
  Word __tsan_atomic##bits##_load(Word* at, int) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }                 \
  void __tsan_atomic##bits##_store(Word* at, Word word, int) { __atomic_store_n(at, word, __ATOMIC_SEQ_CST); }     \
  Word __tsan_atomic##bits##_fetch_add(Word* at, Word word, int) { return __sync_fetch_and_add(at, word); }
ATOMICS(8, uint8_t) ATOMICS(32, uint32_t) ATOMICS(64, uint64_t)
}
