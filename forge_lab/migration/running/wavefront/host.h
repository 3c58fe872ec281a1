// HIP's runtime API: one device, memory, streams, events and launches.
#pragma once

enum hipError_t {
  hipSuccess, hipErrorInvalidValue, hipErrorOutOfMemory, hipErrorInvalidConfiguration = 9, hipErrorNoDevice = 100,
  hipErrorInvalidDevice, hipErrorNotReady = 600
};
enum hipMemcpyKind { hipMemcpyHostToHost, hipMemcpyHostToDevice, hipMemcpyDeviceToHost, hipMemcpyDeviceToDevice, hipMemcpyDefault };
// Each enumerator's value is what hipDeviceGetAttribute returns for it.
enum hipDeviceAttribute_t {
  hipDeviceAttributeMultiprocessorCount = 4, hipDeviceAttributeWarpSize = emulation::LANES,
  hipDeviceAttributeMaxThreadsPerBlock = emulation::BLOCK_THREADS, hipDeviceAttributeMaxThreadsPerMultiProcessor = 2048,
  hipDeviceAttributeMaxSharedMemoryPerBlock = emulation::SHARED_BYTES, hipDeviceAttributeComputeCapabilityMajor = 9,
  hipDeviceAttributeComputeCapabilityMinor = 4, hipDeviceAttributeClockRate = 1000000
};
// Flags and hints, none of which changes a result here.
enum {
  hipStreamDefault, hipStreamNonBlocking, hipEventDefault, hipEventBlockingSync, hipEventDisableTiming,
  hipHostMallocDefault, hipHostMallocPortable, hipHostMallocMapped, hipHostMallocWriteCombined, hipHostRegisterDefault,
  hipMemAttachGlobal, hipDeviceMapHost, hipCpuDeviceId, hipFuncCachePreferShared, hipFuncCachePreferL1,
  hipFuncAttributeMaxDynamicSharedMemorySize, hipFuncAttributePreferredSharedMemoryCarveout
};
typedef struct ihipStream_t* hipStream_t;
typedef timespec* hipEvent_t;
struct hipDeviceProp_t {
  char name[256] = "CPU emulation", gcnArchName[256] = "emulation";
  size_t totalGlobalMem = size_t(1) << 31, totalConstMem = 65536, memPitch = INT_MAX;
  size_t sharedMemPerBlock = emulation::SHARED_BYTES, maxSharedMemoryPerMultiProcessor = emulation::SHARED_BYTES;
  int warpSize = emulation::LANES, maxThreadsPerBlock = emulation::BLOCK_THREADS, maxThreadsPerMultiProcessor = 2048;
  int maxThreadsDim[3] = {1024, 1024, 1024}, maxGridSize[3] = {INT_MAX, 65536, 65536};
  int major = 9, minor = 4, multiProcessorCount = 4, regsPerBlock = 65536, l2CacheSize = 1 << 22;
  int clockRate = 1000000, memoryClockRate = 1000000, memoryBusWidth = 64, computeMode = 0, ECCEnabled = 0;
  int canMapHostMemory = 1, concurrentKernels = 1, managedMemory = 1, integrated = 0, cooperativeLaunch = 0;
};

namespace emulation {
inline hipError_t last_error;
inline hipError_t fail(hipError_t error) { return last_error = error; }

template <class Kernel> void launch(Kernel kernel, dim3 grid, dim3 block, size_t shared_bytes = 0, hipStream_t = 0) {
  const size_t threads = size_t(block.x) * block.y * block.z;
  if (!threads || threads > BLOCK_THREADS || !grid.x || !grid.y || !grid.z) fail(hipErrorInvalidConfiguration);
  else if (shared_bytes > SHARED_BYTES) fail(hipErrorInvalidValue);
  else run([](void* closure) { (*static_cast<Kernel*>(closure))(); }, &kernel, grid, block);
}
}

inline hipError_t hipPeekAtLastError() { return emulation::last_error; }
inline hipError_t hipGetLastError() { return std::exchange(emulation::last_error, hipSuccess); }
inline const char* hipGetErrorString(hipError_t error) {
  return !error ? "no error" : error == hipErrorOutOfMemory ? "out of memory" : "invalid argument or configuration";
}
inline const char* hipGetErrorName(hipError_t error) { return error ? hipGetErrorString(error) : "hipSuccess"; }

#define EMULATED_NOTHING(name) template <class... Any> hipError_t name(Any...) { return hipSuccess; }
EMULATED_NOTHING(hipDeviceSynchronize) EMULATED_NOTHING(hipDeviceReset) EMULATED_NOTHING(hipSetDeviceFlags)
EMULATED_NOTHING(hipStreamSynchronize) EMULATED_NOTHING(hipStreamDestroy) EMULATED_NOTHING(hipStreamQuery)
EMULATED_NOTHING(hipStreamWaitEvent) EMULATED_NOTHING(hipEventSynchronize) EMULATED_NOTHING(hipEventQuery)
EMULATED_NOTHING(hipMemPrefetchAsync) EMULATED_NOTHING(hipHostRegister) EMULATED_NOTHING(hipHostUnregister)
EMULATED_NOTHING(hipFuncSetAttribute) EMULATED_NOTHING(hipFuncSetCacheConfig) EMULATED_NOTHING(hipDeviceSetCacheConfig)

inline hipError_t hipSetDevice(int device) { return device ? emulation::fail(hipErrorInvalidDevice) : hipSuccess; }
inline hipError_t hipGetDevice(int* device) { return *device = 0, hipSuccess; }
inline hipError_t hipGetDeviceCount(int* count) { return *count = 1, hipSuccess; }
inline hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) { return *properties = {}, hipSuccess; }
inline hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int) { return *value = which, hipSuccess; }
inline hipError_t hipMemGetInfo(size_t* unused, size_t* total) {
  return *unused = *total = hipDeviceProp_t().totalGlobalMem, hipSuccess;
}
template <class Kernel> hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  return *blocks = 2, hipSuccess;
}
template <class Kernel> hipError_t hipOccupancyMaxPotentialBlockSize(int* grid, int* block, Kernel, size_t = 0, int most = 0) {
  return *grid = 8, *block = most && most < 256 ? most : 256, hipSuccess;
}

template <class Value> hipError_t hipMalloc(Value** memory, size_t bytes) {
  void* aligned;
  if (posix_memalign(&aligned, 256, bytes + 256)) return emulation::fail(hipErrorOutOfMemory);
  return *memory = static_cast<Value*>(memset(aligned, 0, bytes)), hipSuccess;
}
template <class Value> hipError_t hipMallocManaged(Value** memory, size_t bytes, unsigned = 0) { return hipMalloc(memory, bytes); }
template <class Value> hipError_t hipHostMalloc(Value** memory, size_t bytes, unsigned = 0) { return hipMalloc(memory, bytes); }
template <class Value> hipError_t hipMallocAsync(Value** memory, size_t bytes, hipStream_t) { return hipMalloc(memory, bytes); }
inline hipError_t hipMallocPitch(void** memory, size_t* pitch, size_t width, size_t height) {
  return hipMalloc(memory, (*pitch = (width + 255) / 256 * 256) * height);
}
inline hipError_t hipHostGetDevicePointer(void** device, void* host, unsigned) { return *device = host, hipSuccess; }
inline hipError_t hipFree(void* memory) { return free(memory), hipSuccess; }
inline hipError_t hipHostFree(void* memory) { return hipFree(memory); }
inline hipError_t hipFreeAsync(void* memory, hipStream_t) { return hipFree(memory); }
inline hipError_t hipMemset(void* to, int byte, size_t bytes) { return memset(to, byte, bytes), hipSuccess; }
inline hipError_t hipMemsetAsync(void* to, int byte, size_t bytes, hipStream_t = 0) { return hipMemset(to, byte, bytes); }
inline hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind) { return memmove(to, from, bytes), hipSuccess; }
inline hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t = 0) {
  return hipMemcpy(to, from, bytes, kind);
}
inline hipError_t hipMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                              hipMemcpyKind) {
  for (size_t row = 0; row < height; ++row) memmove((char*)to + row * to_pitch, (const char*)from + row * from_pitch, width);
  return hipSuccess;
}
template <class Symbol>
hipError_t hipMemcpyToSymbol(Symbol& to, const void* from, size_t bytes, size_t at = 0, hipMemcpyKind kind = hipMemcpyDefault) {
  return hipMemcpy((char*)&to + at, from, bytes, kind);
}
template <class Symbol>
hipError_t hipMemcpyFromSymbol(void* to, Symbol& from, size_t bytes, size_t at = 0, hipMemcpyKind kind = hipMemcpyDefault) {
  return hipMemcpy(to, (const char*)&from + at, bytes, kind);
}
template <class Symbol> hipError_t hipGetSymbolAddress(void** address, Symbol& symbol) { return *address = (void*)&symbol, hipSuccess; }

inline hipError_t hipStreamCreate(hipStream_t* stream) { return *stream = nullptr, hipSuccess; }
inline hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) { return hipStreamCreate(stream); }
inline hipError_t hipEventCreate(hipEvent_t* event) { return *event = new timespec(), hipSuccess; }
inline hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return hipEventCreate(event); }
inline hipError_t hipEventDestroy(hipEvent_t event) { return delete event, hipSuccess; }
inline hipError_t hipEventRecord(hipEvent_t event, hipStream_t = 0) { return clock_gettime(CLOCK_MONOTONIC, event), hipSuccess; }
inline hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
  return *milliseconds = (end->tv_sec - start->tv_sec) * 1e3 + (end->tv_nsec - start->tv_nsec) * 1e-6, hipSuccess;
}
