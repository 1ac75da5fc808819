// The SIMD vector types, each one register wide, and the helpers that all instruction sets share.
// Arithmetic, comparisons and `?:` come from the compiler's vector extensions, and a cast between
// the types keeps the bits. Each instruction set's header defines TREADLE_LANES and adds these:
//
//   kTileRows, kTilePanels  The shape of the register tile: kTileRows by kTilePanels vectors of
//                           accumulators fit in the registers.
//   fma(a, b, c)            Returns a * b + c.
//   any_lane(mask)          Returns whether a comparison was true in any lane.
//   load_f16, load_i16,     Load kLanes values of that type and convert them to floats.
//   load_i8
//   load_i8_pairs           Loads 2 * kLanes signed bytes and widens them to 16 bits.
//   store_f16               Rounds floats to float16 and stores them.
//   lookup_bytes            Replaces each byte, from 0 to 15, with its entry in a table.
//   multiply_i8             Multiplies unsigned bytes by signed bytes, and adds neighbouring
//                           products. Each sum must fit in 16 bits.
//   multiply_i16            Multiplies signed 16-bit values, and adds each lane's two products.
//   dot_i8                  Multiplies each lane's four weight bytes by its four signed activation
//                           bytes, and adds the products to a DotAcc. Weights are unsigned unless
//                           kSignedWeights is true.
//   DotAcc                  Is VecU32, or VecU16, whose elements take two of the four products
//                           each and wrap on overflow.
//   dot_i16                 Adds the result of `multiply_i16` to a VecI32.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#define TREADLE_INLINE inline __attribute__((always_inline))
#define TREADLE_UNROLL _Pragma("GCC unroll 32")

namespace treadle::TREADLE_ISA {

inline constexpr int kLanes = TREADLE_LANES;  // 32-bit lanes in a vector
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

using VecF32 = float __attribute__((vector_size(4 * kLanes)));
using VecI32 = int32_t __attribute__((vector_size(4 * kLanes)));
using VecU32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using VecI16 = int16_t __attribute__((vector_size(4 * kLanes)));
using VecU16 = uint16_t __attribute__((vector_size(4 * kLanes)));
using HalfWidthU16 = uint16_t __attribute__((vector_size(2 * kLanes)));

// Loads a value from an address of any alignment. Keep to scalars and vectors in inner loops: GCC
// copies a struct through the stack in 16-byte pieces, and reading those back as a vector stalls.
template <class T = VecF32>
TREADLE_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

// Stores a value at an address of any alignment.
template <class T>
TREADLE_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

// Returns `value` in every lane. Subtracting zero changes no value, not even -0, so the compiler
// drops the subtraction.
TREADLE_INLINE VecF32 broadcast(float value) { return value - VecF32{}; }

// Returns `value` unchanged, in a register and opaque to the optimiser. This stops the compiler
// from regrouping or reordering a tile's sums, which would spill its registers.
template <class T>
TREADLE_INLINE T keep_in_register(T value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#elif TREADLE_LANES < 16 || defined(__AVX512F__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Stops the compiler from moving memory accesses across this point. It emits no instruction.
TREADLE_INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

TREADLE_INLINE VecF32 to_floats(VecI32 value) { return __builtin_convertvector(value, VecF32); }

// Loads kLanes 16-bit values and zero-extends each to 32 bits.
TREADLE_INLINE VecU32 load_u16(const uint16_t* source) {
  return __builtin_convertvector(load<HalfWidthU16>(source), VecU32);
}

// Stores the low 16 bits of each lane.
TREADLE_INLINE void store_u16(void* target, VecU32 value) {
  store(target, __builtin_convertvector(value, HalfWidthU16));
}

// Returns the vector 0, 1, 2, ..., kLanes - 1.
TREADLE_INLINE VecI32 lane_indices() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return VecI32{I...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Returns the vector whose lane i is lane SourceLane(i) of the concatenation of `a` and `b`.
template <auto SourceLane>
TREADLE_INLINE VecF32 shuffle(VecF32 a, VecF32 b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, SourceLane(I)...);
#else
    return __builtin_shuffle(a, b, VecI32{SourceLane(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

}  // namespace treadle::TREADLE_ISA
