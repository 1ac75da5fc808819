// The SIMD layer for AMX (Sapphire Rapids and later), which adds eight tile registers of 16 rows by
// 64 bytes to AVX-512 VNNI. Tiles 0 to 3 hold accumulators, 4 and 5 activations, and 6 and 7 the
// two panels of a strip of weights. GCC's tile intrinsics do not declare that they touch memory, so
// they need compiler barriers.
#pragma once

#include "simd/avx512.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kAmxRows = 16, kAmxStride = kTilePanels * sizeof(VecF32);

// Configures this thread's tile registers, and releases them when it goes out of scope.
class AmxTileScope {
 public:
  AmxTileScope() {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes_per_row[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } static constexpr kTileConfig;
    _tile_loadconfig(&kTileConfig);
  }
  ~AmxTileScope() { _tile_release(); }
};

// Loads tiles 6 and 7 from `weights`, which holds vectors as [16][panel].
TREADLE_INLINE void load_weight_tiles(const void* weights) {
  _tile_loadd(6, weights, kAmxStride);
  _tile_loadd(7, static_cast<const VecF32*>(weights) + 1, kAmxStride);
}

// Writes the int8 dot products of 16 rows of 64 signed activations with a strip's unsigned weights
// to sums[16][panel]. The rows lie `stride` bytes apart. This does the work of 16 `dot_i8` calls
// for each row and panel.
TREADLE_INLINE void dot_i8_tiles(VecI32 (*sums)[kTilePanels], const void* activations,
                                 size_t stride, const void* weights) {
  compiler_barrier();
  _tile_zero(0);
  _tile_zero(1);
  _tile_loadd(4, activations, stride);
  load_weight_tiles(weights);
  _tile_dpbsud(0, 4, 6);
  _tile_dpbsud(1, 4, 7);
  _tile_stored(0, &sums[0][0], kAmxStride);
  _tile_stored(1, &sums[0][1], kAmxStride);
  compiler_barrier();
}

// Keeps the float accumulators of 16 rows, or of 32 if `TwoTilesHigh`, in tile registers while
// bfloat16 products are added to them.
template <bool TwoTilesHigh>
struct AccumulatorTiles {
  static TREADLE_INLINE void load(const VecF32 (*sums)[kTilePanels]) {
    compiler_barrier();
    _tile_loadd(0, &sums[0][0], kAmxStride);
    _tile_loadd(1, &sums[0][1], kAmxStride);
    if constexpr (!TwoTilesHigh) return;
    _tile_loadd(2, &sums[kAmxRows][0], kAmxStride);
    _tile_loadd(3, &sums[kAmxRows][1], kAmxStride);
  }

  // Adds the products of the loaded weight tiles with rows of 32 bfloat16 activations, which lie
  // `stride` bytes apart.
  static TREADLE_INLINE void multiply_add(const void* activations, size_t stride) {
    _tile_loadd(4, activations, stride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (!TwoTilesHigh) return;
    _tile_loadd(5, static_cast<const char*>(activations) + kAmxRows * stride, stride);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }

  static TREADLE_INLINE void store(VecF32 (*sums)[kTilePanels]) {
    _tile_stored(0, &sums[0][0], kAmxStride);
    _tile_stored(1, &sums[0][1], kAmxStride);
    if constexpr (TwoTilesHigh) {
      _tile_stored(2, &sums[kAmxRows][0], kAmxStride);
      _tile_stored(3, &sums[kAmxRows][1], kAmxStride);
    }
    compiler_barrier();
  }
};

}  // namespace treadle::TREADLE_ISA
