// The part of a generated CPU kernel that is the same for every rule. It includes nothing from
// torch, so that a kernel builds in under a second.
#include <omp.h>
#include <stdint.h>

#include <limits>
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
// A rule stores only whole numbers that fit in an integer format, so `Plain` serves those too.
template <typename T>
struct Plain {
  using Stored = T;
  static T load(T x) { return x; }
  static T store(T x) { return x; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float load(uint16_t x) { return bit_cast<float>(uint32_t(x) << 16); }
  static uint16_t store(float x) { return store_exact(round(x)); }
  static uint16_t store_exact(float x) { return bit_cast<uint32_t>(x) >> 16; }
  static float round(float x) {  // On 32 bits throughout: changing width costs more than this.
    const uint32_t bits = bit_cast<uint32_t>(x);
    return bit_cast<float>(x != x ? 0x7fc00000 : (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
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

inline float round_to_bfloat16(float x) { return BFloat16::round(x); }
inline float round_to_float16(float x) { return Float16::load(Float16::store(x)); }
inline float round_to_float32(float x) { return x; }
inline double round_to_float64(double x) { return x; }

// Ways to reduce. `term` is what an element adds, and `finish` what becomes of the whole.
template <typename T>
struct Sum {
  static constexpr T kStart = 0;
  static T term(T x) { return x; }
  static T join(T a, T b) { return a + b; }
  template <typename Result>
  static Result finish(T x) {
    return x;
  }
};

template <typename T>
struct Norm : Sum<T> {
  static T term(T x) { return x * x; }
  template <typename Result>
  static Result finish(T x) {  // Finite if all the elements are.
    const T root = __builtin_sqrt(x), most = std::numeric_limits<Result>::max();
    return root > most && root < std::numeric_limits<T>::infinity() ? most : root;
  }
};

template <typename T>
struct Max : Sum<T> {
  static constexpr T kStart = -std::numeric_limits<T>::infinity();
  static T join(T a, T b) { return select((a > b) | (a != a), a, b); }
};

template <typename T>
struct Largest : Max<T> {
  static constexpr T kStart = 0;
  static T term(T x) { return select(x < 0, -x, x); }
};

// clang-format off
#pragma omp declare reduction(larger : float, double : \
    omp_out = Max<decltype(+omp_in)>::join(omp_out, omp_in)) initializer(omp_priv = omp_orig)
// clang-format on

// Python fills these two in: see tiles.py.
struct Grid {
  const int32_t* owners;
  const int64_t (*extents)[4];
  const int64_t* work_before;  // For each tile, and for the end.
  int64_t tiles, tile[3];
};

struct Job {
  int64_t tensors;
  const Grid* grids;
  const int64_t* slots;
};

// Which of a loop's three axes a tensor has.
struct Spans {
  bool b, r, c;
};

// A box of one tensor. Partial results have one place for each tile along a reduced axis.
struct Tile {
  int64_t tensor, size[3], count[3], number[3], begin[3], end[3];

  Tile(const Grid& grid, int64_t owner, int64_t place) : tensor(owner) {
    for (int axis = 2; axis >= 0; --axis) {
      const int64_t step = grid.tile[axis];
      size[axis] = grid.extents[owner][axis + 1];
      count[axis] = size[axis] <= step ? size[axis] > 0 : (size[axis] + step - 1) / step;
      number[axis] = count[axis] > 1 ? place % count[axis] : 0;
      if (count[axis] > 1) place /= count[axis];
      begin[axis] = number[axis] * step;
      end[axis] = begin[axis] + step < size[axis] ? begin[axis] + step : size[axis];
    }
  }

  int64_t row(Spans has, int64_t b, int64_t r) const {
    return ((has.b ? b : 0) * (has.r ? size[1] : 1) + (has.r ? r : 0)) * (has.c ? size[2] : 1);
  }

  int64_t partials(Spans has, int64_t b, int64_t r) const {
    const int64_t line = (has.b ? b : number[0]) * along(has.r, 1) + (has.r ? r : number[1]);
    return line * along(has.c, 2) + (has.c ? 0 : number[2]);
  }

  template <typename T>
  void clear(Spans has, T* memory, T start) const {
    for (int64_t b = begin[0]; b < (has.b ? end[0] : begin[0] + 1); ++b) {
      for (int64_t r = begin[1]; r < (has.r ? end[1] : begin[1] + 1); ++r) {
        T* line = memory + partials(has, b, r);
        for (int64_t c = has.c ? begin[2] : 0; c < (has.c ? end[2] : 1); ++c) line[c] = start;
      }
    }
  }

  // Joins the partial results of all the tensor's tiles, in order.
  template <typename How, typename T, typename Result>
  void fold(Spans has, const T* from, Result* to) const {
    const int64_t length = (has.b ? size[0] : 1) * (has.r ? size[1] : 1) * (has.c ? size[2] : 1);
    T whole;  // Only a reduction of everything is wider than its result.
    T* sums = std::is_same_v<T, Result> ? reinterpret_cast<T*>(to) : &whole;
    for (int64_t i = 0; i < length; ++i) sums[i] = How::kStart;
    for (int64_t b = 0; b < along(has.b, 0); ++b) {
      for (int64_t r = 0; r < along(has.r, 1); ++r) {
        T* line = sums + row(has, b, r);
        for (int64_t c = 0; c < along(has.c, 2); ++c) {
          line[has.c ? c : 0] = How::join(line[has.c ? c : 0], *from++);
        }
      }
    }
    for (int64_t i = 0; i < length; ++i) to[i] = How::template finish<Result>(sums[i]);
  }

  int64_t along(bool kept, int axis) const { return kept ? size[axis] : count[axis]; }
};

// The tile at which a thread's equal share of the work begins.
inline int64_t share_start(const Grid& grid, int thread) {
  const int64_t goal = grid.work_before[grid.tiles] * thread / omp_get_num_threads();
  int64_t low = 0, high = grid.tiles;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    grid.work_before[middle] < goal ? low = middle + 1 : high = middle;
  }
  return low;
}

// Every thread calls these two. Shares are fixed, so that each loop finds its elements in the cache
// where the last one left them.
template <typename Body>
void for_each_tile(const Grid& grid, Body body) {
  const int64_t end = share_start(grid, omp_get_thread_num() + 1);
  for (int64_t i = share_start(grid, omp_get_thread_num()); i < end; ++i) {
    body(Tile(grid, grid.owners[i], i - grid.extents[grid.owners[i]][0]));
  }
#pragma omp barrier
}

template <typename Body>
void for_each_tensor(const Job& job, int loop, Body body) {
#pragma omp for schedule(static)
  for (int64_t t = 0; t < job.tensors; ++t) body(Tile(job.grids[loop], t, 0));
}

}  // namespace xla_optim
