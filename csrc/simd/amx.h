// AVX-512 VNNI with AMX's eight tiles of 16 rows by 64 bytes: Sapphire Rapids and later.
// Tiles 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 the two panels of a strip.
// GCC's tile intrinsics do not say that they touch memory, hence the fences.
#pragma once

#include "simd/avx512.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kAmxRows = 16, kAmxStride = kTilePanels * sizeof(Vec);

// Gives this thread the tiles while it lives.
class TileScope {
 public:
  TileScope() {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } static constexpr kShapes;
    _tile_loadconfig(&kShapes);
  }
  ~TileScope() { _tile_release(); }
};

// `weights` is 16 vectors for each panel, as [vector][panel].
TREADLE_INLINE void load_weight_tiles(const void* weights) {
  _tile_loadd(6, weights, kAmxStride);
  _tile_loadd(7, static_cast<const Vec*>(weights) + 1, kAmxStride);
}

// Sixteen `dot`s for each of 16 rows, which lie `stride` bytes apart.
TREADLE_INLINE void dot_tiles(Ints (*sums)[kTilePanels], const void* activations, size_t stride,
                              const void* weights) {
  fence();
  _tile_zero(0);
  _tile_zero(1);
  _tile_loadd(4, activations, stride);
  load_weight_tiles(weights);
  _tile_dpbsud(0, 4, 6);
  _tile_dpbsud(1, 4, 7);
  _tile_stored(0, &sums[0][0], kAmxStride);
  _tile_stored(1, &sums[0][1], kAmxStride);
  fence();
}

// Float sums of 16 rows, or of 32 if `Tall`, that stay in tiles while bfloat16 products are added.
template <bool Tall>
struct SumTiles {
  static TREADLE_INLINE void load(const Vec (*sums)[kTilePanels]) {
    fence();
    _tile_loadd(0, &sums[0][0], kAmxStride);
    _tile_loadd(1, &sums[0][1], kAmxStride);
    if constexpr (!Tall) return;
    _tile_loadd(2, &sums[kAmxRows][0], kAmxStride);
    _tile_loadd(3, &sums[kAmxRows][1], kAmxStride);
  }

  static TREADLE_INLINE void multiply_add(const void* activations, size_t stride) {
    _tile_loadd(4, activations, stride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (!Tall) return;
    _tile_loadd(5, static_cast<const char*>(activations) + kAmxRows * stride, stride);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }

  static TREADLE_INLINE void store(Vec (*sums)[kTilePanels]) {
    _tile_stored(0, &sums[0][0], kAmxStride);
    _tile_stored(1, &sums[0][1], kAmxStride);
    if constexpr (Tall) {
      _tile_stored(2, &sums[kAmxRows][0], kAmxStride);
      _tile_stored(3, &sums[kAmxRows][1], kAmxStride);
    }
    fence();
  }
};

}  // namespace treadle::TREADLE_ISA
