// The part of a generated CPU kernel that is the same for every rule. It includes nothing from
// torch, so that a kernel builds in under a second.
#include <omp.h>
#include <stdint.h>

#include <type_traits>

namespace xla_optim {

template <typename To, typename From>
inline To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

// On the bits: the compiler turns chains of `?:` into branches, which stop vectorisation.
template <typename T>
inline T select(bool condition, T a, T b) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  const Bits mask = -Bits(condition);
  return bit_cast<T>(Bits((bit_cast<Bits>(a) & mask) | (bit_cast<Bits>(b) & ~mask)));
}

// Storage formats. The conversions are branch-free, so loops over them vectorise.
template <typename T>
struct Plain {
  using Stored = T;
  static T load(T x) { return x; }
  static T store(T x) { return x; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float load(uint16_t x) { return bit_cast<float>(uint32_t(x) << 16); }
  static uint16_t store(float x) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static float load(uint16_t x) {
    const uint32_t size = x & 0x7fff;
    const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 2 * kRebias : kRebias);
    return bit_cast<float>((size < 0x400 ? subnormal : normal) | (uint32_t(x & 0x8000) << 16));
  }
  static uint16_t store(float x) {
    const uint32_t bits = bit_cast<uint32_t>(x), size = bits & 0x7fffffff;
    // Floats from 0.5 to 1 are spaced like subnormal halves, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t finite = size < kRebias + (1 << 23) ? subnormal : normal;
    const uint32_t half = size > 0x7f800000 ? 0x7e00 : finite > 0x7c00 ? 0x7c00 : finite;
    return half | ((bits >> 16) & 0x8000);
  }
};

inline float round_to_bfloat16(float x) { return BFloat16::load(BFloat16::store(x)); }
inline float round_to_float16(float x) { return Float16::load(Float16::store(x)); }
inline float round_to_float32(float x) { return x; }
inline double round_to_float64(double x) { return x; }

// Below this many elements for each thread, waking a thread costs more than it saves.
constexpr int64_t kElementsPerThread = 16384;

// Calls body(tensor, begin, end) so that each thread gets an equal share of all the elements.
template <typename Body>
void for_each_span(int64_t tensors, const int64_t* sizes, int threads, Body body) {
  int64_t total = 0;
  for (int64_t t = 0; t < tensors; ++t) total += sizes[t];
  const int64_t useful = total / kElementsPerThread + 1;
#pragma omp parallel num_threads(useful < threads ? useful : threads)
  {
    const int64_t share = total / omp_get_num_threads() + 1;
    int64_t begin = share * omp_get_thread_num(), end = begin + share;
    for (int64_t t = 0; t < tensors && end > 0; begin -= sizes[t], end -= sizes[t], ++t) {
      if (begin < sizes[t]) body(t, begin > 0 ? begin : 0, end < sizes[t] ? end : sizes[t]);
    }
  }
}

}  // namespace xla_optim
