// How 64 rotated weights become integers times one scale, and how those lie in memory.
//
// A quad is four neighbouring bytes in a 32-bit lane. A run is the quads whose products are summed
// in 16 bits, which AVX2 does twice as fast as in 32: one sum takes each quad's first two products,
// and another its last two. Scales keep the norm of either sum's weights, and of its activations,
// within 181. By Cauchy-Schwarz it then stays within 181^2 < 2^15, so it is exact for any input.
#pragma once

#include "simd/hadamard.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kQuads = kGroup / 4;

// The least scale at which the values round to within 127, and each sum's values to within 181.
template <int RunQuads>
TREADLE_INLINE Vec byte_scale(const Vec* group) {
  constexpr float kNormLimit = RunQuads == 4 ? 179.5 : 178;  // rounding adds sqrt(terms) / 2
  Vec peak{}, squares{};
  for (const Vec* run = group; run < group + kGroup; run += 4 * RunQuads) {
    Vec sums[4] = {}, peaks[4] = {};
    for (const Vec* quad = run; quad < run + 4 * RunQuads; quad += 4) {
      TREADLE_UNROLL for (int i = 0; i < 4; ++i) {
        sums[i] += quad[i] * quad[i], peaks[i] = max(peaks[i], abs(quad[i]));
      }
    }
    peak = max(peak, max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
    squares = max(squares, max(sums[0] + sums[1], sums[2] + sums[3]));
  }
  return max(peak * (1.f / 127), sqrt(squares) * (1 / kNormLimit));
}

// A group of zeros has no scale to divide by.
TREADLE_INLINE Vec reciprocal(Vec scale) { return abs(scale) > 1e-30f ? 1.f / scale : Vec{}; }

// Weights' scales are stored as bfloat16. Rounding them away from zero keeps the limits above.
TREADLE_INLINE Vec stored_scale(Vec scale) {
  return scale == scale ? Vec((Words(scale) + 0xffff) & 0xffff0000) : scale;
}

TREADLE_INLINE Words make_quad(auto byte) {
  return (Words(byte(0)) & 0xff) | (Words(byte(1)) & 0xff) << 8 | (Words(byte(2)) & 0xff) << 16 |
         Words(byte(3)) << 24;
}

// Codes are a quarter of a block: four quads for each panel. `get` returns one quad as bytes, each
// a weight plus kZero. `code` is what `set` stores for a weight that has been divided by its scale.
template <int Zero, int RunQuads>
struct ByteCodes {
  static constexpr int kZero = Zero, kRunQuads = RunQuads;
  Words quads[4][kTilePanels];

  TREADLE_INLINE Words get(int quad, int panel) const { return quads[quad][panel]; }
  TREADLE_INLINE void set(int panel, const Words* codes) {
    TREADLE_UNROLL for (int quad = 0; quad < 4; ++quad) quads[quad][panel] = codes[quad];
  }
};

struct Int8Codes : ByteCodes<kSignedWeights ? 0 : 128, 4> {
  static Vec scale(const Vec* group) { return byte_scale<kRunQuads>(group); }
  static Ints code(Vec x) { return to_ints(x) + kZero; }
};

// Weights from -32 to 31 have a norm within 181 over a whole group's run.
using SmallByteCodes = ByteCodes<32, kQuads>;

// Tries mapping the largest magnitude to each of `peaks`, and returns the scale with the least
// squared error. A negative peak mirrors the levels, which differ on the two sides of zero.
template <class Codes>
Vec search_scale(const Vec* group, std::initializer_list<float> peaks) {
  Vec peak{}, best_fit{};
  for (int i = 0; i < kGroup; ++i) peak = max(peak, abs(group[i]));
  Vec best = peak;
  for (float target : peaks) {
    Vec inverse = reciprocal(peak) * target, overlap{}, energy{};
    for (int i = 0; i < kGroup; ++i) {
      Vec level = to_floats(Codes::level(Codes::code(group[i] * inverse)));
      overlap += level * group[i], energy += level * level;
    }
    Vec scale = overlap / energy, fit = scale * overlap;
    best = fit > best_fit ? scale : best;
    best_fit = max(fit, best_fit);
  }
  return best;
}

// Three quads in the low six bits of their bytes, and a fourth spread over the high two.
struct Int6Codes {
  static constexpr int kZero = SmallByteCodes::kZero, kRunQuads = SmallByteCodes::kRunQuads;
  Words quads[3][kTilePanels];

  static Vec scale(const Vec* group) { return search_scale<Int6Codes>(group, {32, -32, 31, -31}); }
  static Ints code(Vec x) { return to_ints(min(max(x, broadcast(-32)), broadcast(31))) + kZero; }
  static Ints level(Ints code) { return code - kZero; }

  TREADLE_INLINE Words get(int quad, int panel) const {
    if (quad < 3) return quads[quad][panel] & 0x3f3f3f3f;
    auto high = [&](int i) { return (quads[i][panel] & 0xc0c0c0c0) >> (6 - 2 * i); };
    return high(0) | high(1) | high(2);
  }
  void set(int panel, const Words* codes) {
    for (int i = 0; i < 3; ++i) quads[i][panel] = codes[i] | (codes[3] << (6 - 2 * i) & 0xc0c0c0c0);
  }
};

// Two quads share their bytes. The 16 levels are fitted to normal values under `search_scale`.
struct Int4Codes {
  static constexpr int kZero = SmallByteCodes::kZero, kRunQuads = SmallByteCodes::kRunQuads;
  static constexpr uint8_t kLevels[16] = {0,  7,  13, 17, 21, 24, 27, 30,
                                          33, 36, 39, 42, 45, 49, 53, 59};
  Words quads[2][kTilePanels];

  static Vec scale(const Vec* group) {
    return search_scale<Int4Codes>(group, {35, -35, 32.5, -32.5, 30, -30, 27.5, -27.5});
  }
  static Ints code(Vec x) {
    Ints index{};
    TREADLE_UNROLL for (int i = 1; i < 16; ++i) {
      index -= x > (kLevels[i - 1] + kLevels[i]) / 2.f - kZero;
    }
    return index;
  }
  static Ints level(Ints code) { return Ints(look_up(kLevels, Words(code))) - kZero; }

  TREADLE_INLINE Words get(int quad, int panel) const {
    return look_up(kLevels, quads[quad / 2][panel] >> quad % 2 * 4 & 0x0f0f0f0f);
  }
  void set(int panel, const Words* codes) {
    for (int i = 0; i < 2; ++i) quads[i][panel] = codes[2 * i] | codes[2 * i + 1] << 4;
  }
};

}  // namespace treadle::TREADLE_ISA
