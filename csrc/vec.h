// Fixed-width vectors on the compiler's own vector types. One source serves AVX2, AVX-512 and NEON,
// and builds in a tenth of the time that ATen's vector headers take.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#define SD_INLINE inline __attribute__((always_inline))
#define SD_INLINE_LAMBDA __attribute__((always_inline))

namespace sd {

struct Half { uint16_t bits; };
struct BFloat16 { uint16_t bits; };
struct Bool { uint8_t byte; };

template <class T, int N>
struct VecOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };

template <class T, int N>
using Vec = typename VecOf<T, N>::type;

template <class To, class From>
SD_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
SD_INLINE constexpr T min(T a, T b) { return a < b ? a : b; }

template <class T>
SD_INLINE T max(T a, T b) { return a > b ? a : b; }

// Subtracting zero keeps the sign of -0.0, which adding would lose.
template <class V, class T>
SD_INLINE V splat(T value) { return value - V{}; }

template <class T, int N>
SD_INLINE Vec<T, N> load_bits(const void* source) {
  Vec<T, N> v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

// On x86 the conversions are written as instructions: the header of the intrinsics takes three times as long
// to parse as a kernel to build, and GCC splits the generic conversions in halves.
template <int N>
SD_INLINE Vec<float, N> widen(const BFloat16* source) {
#ifdef __AVX2__
  if constexpr (N >= 8) {
    Vec<uint32_t, N> wide;
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(load_bits<uint16_t, N>(source)));
    return bit_cast<Vec<float, N>>(wide << 16);
  }
#endif
  return bit_cast<Vec<float, N>>(__builtin_convertvector(load_bits<uint16_t, N>(source), Vec<uint32_t, N>) << 16);
}

template <int N>
SD_INLINE Vec<float, N> widen(const Half* source) {
  const auto bits = load_bits<uint16_t, N>(source);
  Vec<float, N> v{};
#ifdef __AVX2__
  if constexpr (N >= 8) {
    asm("vcvtph2ps %1, %0" : "=v"(v) : "vm"(bits));
  } else {
    Vec<uint16_t, 8> padded{};
    Vec<float, 4> wide;
    for (int i = 0; i < N; ++i) padded[i] = bits[i];
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(padded));
    for (int i = 0; i < N; ++i) v[i] = wide[i];
  }
#elif defined(SD_HALF_TYPES)
  for (int i = 0; i < N; ++i) v[i] = bit_cast<_Float16, uint16_t>(bits[i]);
#endif
  return v;
}

template <int N>
SD_INLINE Vec<uint16_t, N> narrow(Vec<float, N> v, BFloat16) {
  using Bits = Vec<uint32_t, N>;
  const Bits bits = bit_cast<Bits>(v);
  const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : Bits{} + 0x7fc0, Vec<uint16_t, N>);
}

template <int N>
SD_INLINE Vec<uint16_t, N> narrow(Vec<float, N> v, Half) {
  Vec<uint16_t, N> bits{};
#ifdef __AVX2__
  if constexpr (N >= 8) {
    asm("vcvtps2ph $0, %1, %0" : "=v"(bits) : "v"(v));  // to the nearest, ties to even
  } else {
    Vec<float, 4> padded{};
    Vec<uint16_t, 8> narrowed;
    for (int i = 0; i < N; ++i) padded[i] = v[i];
    asm("vcvtps2ph $0, %1, %0" : "=v"(narrowed) : "v"(padded));
    for (int i = 0; i < N; ++i) bits[i] = narrowed[i];
  }
#elif defined(SD_HALF_TYPES)
  for (int i = 0; i < N; ++i) bits[i] = bit_cast<uint16_t>(static_cast<_Float16>(v[i]));
#endif
  return bits;
}

// N elements of any storage type, as the accumulation type. A Bool becomes 0 or 1.
template <class Acc, int N, class T>
SD_INLINE Vec<Acc, N> load(const T* source) {
  if constexpr (std::is_same_v<T, Bool>) {
    return __builtin_convertvector(
        __builtin_convertvector(load_bits<uint8_t, N>(source), Vec<int32_t, N>), Vec<Acc, N>);
  } else if constexpr (std::is_floating_point_v<T>) {
    return __builtin_convertvector(load_bits<T, N>(source), Vec<Acc, N>);
  } else {
    return __builtin_convertvector(widen<N>(source), Vec<Acc, N>);
  }
}

template <class Acc, class T>
SD_INLINE Acc load_one(const T* source) {
  if constexpr (std::is_floating_point_v<T>) return *source;
  else return load<Acc, 1>(source)[0];
}

template <class T, class V>
SD_INLINE void store(T* target, V v) {
  constexpr int N = sizeof(V) / sizeof(v[0]);
  if constexpr (std::is_same_v<T, Bool>) {
    const auto bytes = __builtin_convertvector((v != 0) & 1, Vec<uint8_t, N>);
    std::memcpy(target, &bytes, sizeof bytes);
  } else if constexpr (std::is_floating_point_v<T>) {
    const auto converted = __builtin_convertvector(v, Vec<T, N>);
    std::memcpy(target, &converted, sizeof converted);
  } else {
    const auto bits = narrow<N>(__builtin_convertvector(v, Vec<float, N>), T{});
    std::memcpy(target, &bits, sizeof bits);
  }
}

template <class Acc, int N>
SD_INLINE Acc sum_lanes(Vec<Acc, N> v) {
  if constexpr (N == 1) {
    return v[0];
  } else {
    Vec<Acc, N / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return sum_lanes<Acc, N / 2>(halves[0] + halves[1]);
  }
}

template <class T, int N>
SD_INLINE bool any_lane(Vec<T, N> v) {
  if constexpr (sizeof v == 8) {
    return bit_cast<uint64_t>(v);
  } else {
    Vec<T, N / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return any_lane<T, N / 2>(halves[0] | halves[1]);
  }
}

// Gather instructions beat single loads only at this width.
#ifdef __AVX512F__
constexpr bool kHasGathers = true;
SD_INLINE Vec<float, 16> gather(const float* x, Vec<int32_t, 16> ids) {
  return __builtin_ia32_gathersiv16sf(Vec<float, 16>{}, x, ids, -1, sizeof *x);
}
SD_INLINE Vec<double, 8> gather(const double* x, Vec<int32_t, 8> ids) {
  return __builtin_ia32_gathersiv8df(Vec<double, 8>{}, x, ids, -1, sizeof *x);
}
#else
constexpr bool kHasGathers = false;
#endif

// Keeps a product from being fused into a sum in one program and not in another.
template <class V>
SD_INLINE V rounded(V v) {
#if defined(__x86_64__)
  if constexpr (sizeof(V) >= 16) asm("" : "+v"(v));
#elif defined(__aarch64__)
  if constexpr (sizeof(V) >= 16) asm("" : "+w"(v));
#else
  if constexpr (sizeof(V) >= 16) asm("" : "+m"(v));
#endif
  else asm("" : "+m"(v));
  return v;
}

constexpr int kCacheLine = 64;

// The last byte is asked for too, because a span need not start on a line.
template <int Bytes>
SD_INLINE void prefetch(const void* start) {
  const char* bytes = static_cast<const char*>(start);
#pragma GCC unroll 16
  for (int at = 0; at < Bytes; at += kCacheLine) __builtin_prefetch(bytes + at);
  if constexpr (Bytes > 8) __builtin_prefetch(bytes + Bytes - 1);
}

// For data that a call reads once, and that should not push other data out of the cache. Given that hint,
// Intel's CPUs keep it out of their last cache too, and the next call waits for memory.
SD_INLINE void prefetch_stream(const void* at) {
#ifdef __x86_64__
  if (!__builtin_cpu_is("amd")) return __builtin_prefetch(at);
#endif
  __builtin_prefetch(at, 0, 0);
}

template <class T>
SD_INLINE void prefetch_for_writing(const T* start, int64_t count) {
  const char *bytes = reinterpret_cast<const char*>(start), *last = bytes + count * sizeof(T) - (count > 0);
  for (; bytes < last; bytes += kCacheLine) __builtin_prefetch(bytes, 1);
  __builtin_prefetch(last, 1);
}

}  // namespace sd
