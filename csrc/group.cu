// The two halves of `group`, on CUB: a radix sort over only the bits in use, and the start of each run.
//
// The caller owns all memory, so nothing here allocates or waits. With no scratch, a function only reports
// the bytes that it needs. Each returns a cudaError_t.

#include <cstdint>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>
#include <thrust/iterator/counting_iterator.h>

namespace {

template <typename Key>
struct StartsRun {
  const Key* sorted;
  __device__ bool operator()(int32_t k) const { return k == 0 || sorted[k] != sorted[k - 1]; }
};

// `Key` is unsigned: CUB flips the top bit of a signed one, and keys are never negative.
template <typename Launch>
cudaError_t on_device(int device, int key_bytes, Launch launch) {
  if (cudaError_t error = cudaSetDevice(device)) return error;
  cudaError_t error = key_bytes == 4 ? launch(uint32_t{}) : launch(uint64_t{});
  cudaError_t last = cudaGetLastError();
  return error ? error : last;
}

}  // namespace

#define SD_EXPORT extern "C" __attribute__((visibility("default")))

// Stable. `positions` holds 0, 1, 2, ...
SD_EXPORT int sort_keys(void* scratch, size_t* bytes, int device, cudaStream_t stream, int key_bytes, int count,
                        const void* keys, void* sorted, const int32_t* positions, int32_t* order, int bits) {
  return on_device(device, key_bytes, [&](auto key) {
    using Key = decltype(key);
    return cub::DeviceRadixSort::SortPairs(scratch, *bytes, static_cast<const Key*>(keys),
                                           static_cast<Key*>(sorted), positions, order, count, 0, bits, stream);
  });
}

// Writes the first `*runs` of `starts`, and leaves the rest as it is.
SD_EXPORT int find_runs(void* scratch, size_t* bytes, int device, cudaStream_t stream, int key_bytes, int count,
                        const void* sorted, int32_t* starts, int32_t* runs) {
  return on_device(device, key_bytes, [&](auto key) {
    using Key = decltype(key);
    return cub::DeviceSelect::If(scratch, *bytes, thrust::counting_iterator<int32_t>(0), starts, runs, count,
                                 StartsRun<Key>{static_cast<const Key*>(sorted)}, stream);
  });
}

SD_EXPORT const char* describe_error(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }
