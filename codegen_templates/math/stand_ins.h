// Stand-ins for MKL's float32 functions, which are slow on CPUs that MKL is not tuned for.
//
// A stand-in answers for most inputs, and leaves the others open for MKL. forms/estimates.py says
// where that has been compared with MKL on every input.
#pragma once

#include "runtime/routines.h"
#include "simd/arithmetic.h"
#include "simd/memory.h"

#ifdef SAFE_AVX2
namespace safe::estimates {

constexpr int lanes = register_bytes / sizeof(float);
using Floats = Vec<float, lanes>;
using Ints = Vec<int32_t, lanes>;

SAFE_INLINE Floats all(float value) { return splat<lanes>(value); }

// What `Function::at` returns. In an open lane, the value means nothing.
struct Answer {
  Floats value;
  Ints is_open;
};

// One bit for each lane.
using Chosen = std::conditional_t<lanes == 16, uint16_t, uint8_t>;

SAFE_INLINE Chosen bits_of(Ints mask) {
#ifdef SAFE_AVX512
  Chosen bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask));
#else
  int bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
#endif
  return bits;
}

constexpr int block = 1024;

// Replaces the values whose bits are set in `open` with MKL's results for them.
[[gnu::noinline]] inline void ask(void* routine, float* values, const uint64_t* open, int words) {
  constexpr int at_once = 4;  // so that the branch is nearly always the same
  int places[block + at_once], count = 0;
  for (int word = 0; word < words; ++word) {
    uint64_t bits = open[word];
    int* next = places + count;
    count += __builtin_popcountll(bits);
    do {
#pragma GCC unroll 4
      for (int k = 0; k < at_once; ++k, bits &= bits - 1) *next++ = 64 * word + __builtin_ctzll(bits | 1ull << 63);
    } while (bits);
  }
  float asked[block];
  for (int k = 0; k < count; ++k) asked[k] = values[places[k]];
  mkl_tile(routine, count, asked, asked);
  for (int k = 0; k < count; ++k) values[places[k]] = asked[k];
}

// A function with a `reach` needs no special care for the inputs whose `size` lies within it.
template <class Function, class = void>
constexpr bool has_reach = false;
template <class Function>
constexpr bool has_reach<Function, std::void_t<decltype(Function::reach)>> = true;

template <class Function>
SAFE_INLINE bool is_within_reach(const float* from, int length) {
  Words<Floats> largest{};
#pragma GCC unroll 4
  for (int i = 0; i < length; i += lanes) {
    largest = larger_or_second(largest, Function::size(read_vector<Floats>(from + i)));
  }
  return !any_lane(largest > Function::reach);
}

// As `mkl_tile`. `to` may be `from`.
template <class Function>
[[gnu::noinline]] void estimated(void* routine, int64_t count, float* to, const float* from) {
  if (const int rest = count % lanes) {
    count -= rest;
    Floats last = iota<Ints>() < rest ? load<lanes>(from + count, rest) : all(1);
    estimated<Function>(routine, lanes, reinterpret_cast<float*>(&last), reinterpret_cast<float*>(&last));
    store(to + count, last, rest);
  }
  for (; count > 0; count -= block, to += block, from += block) {
    const int length = lesser<int64_t>(count, block);
    if constexpr (has_reach<Function>) {
      if (is_within_reach<Function>(from, length)) {
        for (int i = 0; i < length; i += lanes) write_vector(to + i, Function::ordinary(read_vector<Floats>(from + i)));
        continue;
      }
    }
    uint64_t open[block / 64] = {};
    for (int k = 0; k < length / lanes; ++k) {
      const Floats x = read_vector<Floats>(from + k * lanes);
      const Answer answer = Function::at(x);
      write_vector(to + k * lanes, answer.is_open ? x : answer.value);
      write_vector(reinterpret_cast<Chosen*>(open) + k, bits_of(answer.is_open));
    }
    uint64_t any = 0;
    for (const uint64_t bits : open) any |= bits;
    if (any) ask(routine, to, open, divide_up(length, 64));
  }
}

// A package may run with another MKL, or where MKL picks other routines, than it was built with.
inline bool is_this_mkl(const char* version, int cpu_type) {
  const auto get_version = reinterpret_cast<void (*)(char*, int)>(borrow_if_there("MKL_Get_Version_String"));
  const auto get_cpu_type = reinterpret_cast<int (*)()>(borrow_if_there("mkl_vml_serv_cpu_detect"));
  char loaded[256] = {};
  if (get_version) get_version(loaded, sizeof loaded - 1);
  return __builtin_strstr(loaded, version) && get_cpu_type && get_cpu_type() == cpu_type;
}

// As `roots_checksum` in forms/estimates.py.
inline uint32_t roots_checksum(void* routine) {
  uint32_t sum = 0;
  for (uint32_t first = 0; first < 1 << 14; first += block) {
    float roots[block];
    for (int k = 0; k < block; ++k) roots[k] = bit_cast<float>(0x3f800000 + 1023 * (first + k));
    mkl_tile(routine, block, roots, roots);
    for (const float root : roots) sum = 31 * sum + bit_cast<uint32_t>(root);
  }
  return sum;
}

// Is called as `mkl_tile` is. Its fields name the MKL with which it has been compared.
template <class Function>
struct StandIn {
  const char* version;
  int cpu_type;
  uint32_t roots = 0;  // only for the square root

  SAFE_INLINE void operator()(void* routine, int64_t count, float* to, const float* from) const {
    static const bool holds = is_this_mkl(version, cpu_type) && (!roots || roots == roots_checksum(routine));
    holds ? estimated<Function>(routine, count, to, from) : mkl_tile(routine, count, to, from);
  }
};

}  // namespace safe::estimates
#endif
