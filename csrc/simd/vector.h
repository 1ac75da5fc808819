// One register of 32-bit lanes. Arithmetic, comparisons and `?:` come from the compiler's vector
// extensions, and a cast between the types keeps the bits. Each instruction set adds the rest:
//
//   kTileRows, kTilePanels   a tile of sums that fits its registers
//   fma, any, load_f16, store_f16, load_i16, load_i8
//   look_up                  replaces each byte, from 0 to 15, with its entry in a table
//   dot                      adds each lane's four weight bytes times its four signed activation
//                            bytes to DotSums. Those are Words, or Halves that take two products
//                            each and wrap round. Weights are unsigned unless kSignedWeights
//   widen                    turns DotSums into one integer a lane
//   dot_pairs                adds the products of each lane's two signed 16-bit halves to Ints
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#define TREADLE_INLINE inline __attribute__((always_inline))
#define TREADLE_UNROLL _Pragma("GCC unroll 32")

namespace treadle::TREADLE_ISA {

inline constexpr int kLanes = TREADLE_LANES;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

template <class T = Vec>
TREADLE_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
TREADLE_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

// Subtracting zero changes no value, not even -0, so the compiler drops it.
TREADLE_INLINE Vec broadcast(float value) { return value - Vec{}; }

// Stops the compiler from regrouping or reordering a tile's sums, which would spill its registers.
template <class T>
TREADLE_INLINE T pinned(T value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#elif TREADLE_LANES < 16 || defined(__AVX512F__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

TREADLE_INLINE void fence() { asm volatile("" ::: "memory"); }

TREADLE_INLINE Vec to_floats(Ints value) { return __builtin_convertvector(value, Vec); }

TREADLE_INLINE Words widen_u16(const uint16_t* source) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Narrow>(source), Words);
}

// 0, 1, 2, ...
TREADLE_INLINE Ints lane_indices() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Ints{I...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Lane i takes lane Pick(i) of `a` followed by `b`.
template <auto Pick>
TREADLE_INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick(I)...);
#else
    return __builtin_shuffle(a, b, Ints{Pick(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

}  // namespace treadle::TREADLE_ISA
