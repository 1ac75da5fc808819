// What kernels build from the instruction set being compiled.
#pragma once

#include <algorithm>
#include <type_traits>

#include TREADLE_SIMD_HEADER

namespace treadle::TREADLE_ISA {

// Both return `b` where either is NaN.
TREADLE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
TREADLE_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

template <int Distance>
constexpr int partner_lane(int lane) {
  return lane ^ Distance;
}

template <int Distance = kLanes / 2>
TREADLE_INLINE float reduce(Vec value, auto combine) {
  value = combine(value, shuffle<partner_lane<Distance>>(value, value));
  if constexpr (Distance == 1) return value[0];
  else return reduce<Distance / 2>(value, combine);
}

TREADLE_INLINE float sum_lanes(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return a + b; });
}

TREADLE_INLINE float max_lanes(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return max(a, b); });
}

template <int Size, int Offset>
constexpr int corner_lane(int lane) {
  return (lane & Size ? kLanes + lane - Size : lane) + Offset;
}

// Swaps the off-diagonal corners of ever smaller squares.
template <int Size = kLanes / 2>
TREADLE_INLINE void transpose(Vec (&square)[kLanes]) {
  TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    Vec a = square[i], b = square[i + Size];
    square[i] = shuffle<corner_lane<Size, 0>>(a, b);
    square[i + Size] = shuffle<corner_lane<Size, Size>>(a, b);
  }
  if constexpr (Size > 1) transpose<Size / 2>(square);
}

// Gives each of kLanes rows a lane of `columns`. read(row, column) returns a row's next values.
TREADLE_INLINE void read_columns(Vec* columns, int count, auto read) {
  for (int column = 0; column < count; column += kLanes) {
    Vec square[kLanes];
    TREADLE_UNROLL for (int row = 0; row < kLanes; ++row) square[row] = read(row, column);
    transpose(square);
    TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) columns[column + i] = square[i];
  }
}

// The reverse: calls write(row, column, values) for the first `rows` lanes.
TREADLE_INLINE void write_columns(const Vec* columns, int count, int rows, auto write) {
  for (int column = 0; column < count; column += kLanes) {
    Vec square[kLanes];
    TREADLE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = columns[column + i];
    transpose(square);
    TREADLE_UNROLL for (int row = 0; row < kLanes; ++row) {
      if (row < rows) write(row, column, square[row]);
    }
  }
}

// Reads `count` values, any number from below zero to above kLanes, and fills the other lanes.
TREADLE_INLINE Vec load_some(const float* source, int count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(source);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? source[lane] : fill;
  return load(lanes);
}

TREADLE_INLINE void store_some(float* target, int count, Vec value) {
  if (count >= kLanes) [[likely]]
    return store(target, value);
  float lanes[kLanes];
  store(lanes, value);
  for (int lane = 0; lane < count; ++lane) target[lane] = lanes[lane];
}

// Adding this to a float below 2^22 rounds it to an integer, which then sits in the low bits.
inline constexpr float kRounder = 0x1.8p23f;

// The nearest integer, ties to even, of a value below 2^22.
TREADLE_INLINE Ints to_ints(Vec value) {
  return Ints(Words(value + kRounder) - Words(broadcast(kRounder)));
}

// e^x for x <= 0, to 2 parts in 10^7. Exactly 1 at 0, and exactly 0 below -87 or for NaN.
template <int Count>
TREADLE_INLINE void exp_negative(Vec (&x)[Count]) {
  Vec rounded[Count], r[Count], series[Count];
  TREADLE_UNROLL for (int i = 0; i < Count; ++i) {
    rounded[i] = fma(x[i], broadcast(1.44269504f), broadcast(kRounder));
    Vec n = rounded[i] - kRounder;
    r[i] = fma(n, broadcast(2.12194440e-4f), fma(n, broadcast(-0.693359375f), x[i]));
    series[i] = broadcast(1.f / 720);
  }
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    TREADLE_UNROLL for (int i = 0; i < Count; ++i) series[i] =
        fma(series[i], r[i], broadcast(term));
  }
  TREADLE_UNROLL for (int i = 0; i < Count; ++i) {
    x[i] = x[i] >= -87.f ? Vec(Words(series[i]) + (Words(rounded[i]) << 23)) : Vec{};
  }
}

TREADLE_INLINE Vec exp_negative(Vec x) {
  Vec one[] = {x};
  exp_negative(one);
  return one[0];
}

TREADLE_INLINE Vec abs(Vec x) { return Vec(Words(x) & 0x7fffffff); }

TREADLE_INLINE Vec sqrt(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

TREADLE_INLINE Vec sigmoid(Vec x) {
  Vec decay = exp_negative(-abs(x));
  return (x < 0.f ? decay : broadcast(1)) / (1.f + decay);
}

TREADLE_INLINE Vec silu(Vec x) {
  Vec decay = exp_negative(-abs(x));
  return (x < 0.f ? x * decay : x) / (1.f + decay);
}

// One row's sums for a strip: kTilePanels panels of kLanes outputs.
using StripSums = Vec[kTilePanels];

// Calls body(row, panel) for each register of a tile.
template <int Rows>
TREADLE_INLINE void for_tile(auto body) {
  TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
    TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) body(r, p);
  }
}

// One step of a register tile: sums[r][p] += input(r) * weights(p).
template <int Rows, int Panels>
TREADLE_INLINE void multiply_add(Vec (&sums)[Rows][Panels], auto input, auto weights) {
  Vec loaded[Panels];
  TREADLE_UNROLL for (int p = 0; p < Panels; ++p) loaded[p] = weights(p);
  TREADLE_UNROLL for (int r = 0; r < Rows; ++r) {
    Vec x = broadcast(input(r));
    TREADLE_UNROLL for (int p = 0; p < Panels; ++p) sums[r][p] = fma(x, loaded[p], sums[r][p]);
  }
  fence();  // keeps the next step's loads from taking registers early
}

// Calls `body` with `value`, from 1 to Most, as a compile-time constant.
template <int Most>
TREADLE_INLINE void with_constant(int value, auto body) {
  if constexpr (Most > 1)
    if (value < Most) return with_constant<Most - 1>(value, body);
  body(std::integral_constant<int, Most>{});
}

// Cuts `count` things into the fewest runs of at most `most`, as equal as they can be, and calls
// body(first, size) for each.
TREADLE_INLINE void for_even_runs(int count, int most, auto body) {
  for (int first = 0, left = (count + most - 1) / most; left > 0; --left) {
    int size = left == 1 ? count - first : (count - first + left - 1) / left;
    body(first, size);
    first += size;
  }
}

}  // namespace treadle::TREADLE_ISA
