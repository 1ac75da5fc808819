#pragma once

#include <optional>
#include <vector>

#include "runtime/memory.h"

namespace treadle {

// How weights are stored. Checkpoints arrive in one of the first four.
enum class Format {
  kFloat32,
  kFloat16,
  kBfloat16,
  kFloat8,
  kPackedBfloat16,
  kInt16,
  kInt8,
  kInt6,
  kInt4
};

// `experts` weight matrices of one shape, packed for one instruction set (see kernels/packing.h).
// A gated matrix has a gate row and an up row for each output.
struct Matrix {
  Format format;
  int experts, outputs, inputs;
  bool gated;
  Memory memory;
  // If set, other ranks hold the other experts, or the other rows of an embedding table.
  std::optional<int> first = std::nullopt;
  // If set, products keep the largest magnitude that each expert has had as an input here.
  std::shared_ptr<std::vector<float>> input_peaks = nullptr;
};

// Rows of `Matrix::inputs` values as a checkpoint holds them, and where they belong.
struct SourceRows {
  const void* data;
  Format format;
  int expert, first, count;
  bool up;                        // the second half of a gated matrix
  const float* scales = nullptr;  // of float8 rows: one for each kScaleGroup inputs of each
};

inline constexpr int kScaleGroup = 64;

// A core reads several streams of memory faster than one, so a matrix is spread over this many.
inline constexpr int kPlanes = 4;

// SourceRows::first is a multiple of this, which no instruction set's panel exceeds.
inline constexpr int kPackRows = 16;

}  // namespace treadle
