// Describes a packed weight matrix, and the checkpoint rows from which it is packed.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "runtime/memory.h"
#include "runtime/quant_scheme.h"

namespace treadle {

// The formats in which weights can be stored; formats/formats.h says how to add one. Checkpoints
// arrive in one of the first four, and `pack` relies on those coming first.
enum class Format {
  kFloat32,
  kFloat16,
  kBfloat16,
  kFloat8,
  kPackedBfloat16,
  kInt16,
  kInt8,
  kInt6,
  kInt4,
  kPreciseInt8,
  kQuantized  // as the checkpoint quantised them
};

// The type of the numbers that a kernel multiplies. kBfloat16 stands for AMX's tiles.
enum class Arithmetic { kFloat32, kBfloat16, kInt16, kInt8 };
inline constexpr int kNumArithmetics = 4;

// The activation functions, which backends/weights.py describes.
enum class Activation { kSilu, kSigmoid, kTanh, kGelu, kGeluTanh, kClampedSwiglu };

// Most cores read several streams of memory faster than one, so an expert's blocks are interleaved
// over equal regions of memory, called planes. Their number is this or 1.
inline constexpr int kMaxPlanes = 4;

// Returns the number of planes that this CPU reads fastest.
int preferred_num_planes();

// Takes the experts that a layer still needs. Returns one or more of them, each with the slot in
// which it lies until the next call, and waits for the disk if need be.
using ExpertLoader = std::function<std::vector<std::pair<int, int>>(const std::vector<int>&)>;

// Holds `num_experts` weight matrices of [out_features][in_features], packed for one instruction
// set (see kernels/layout.h). A dense layer has one. A gated matrix has a gate row and an up row
// for each output.
struct PackedMatrix {
  Format format;
  int num_experts, out_features, in_features;
  bool gated;
  Memory memory;  // a slot for each expert, in order, unless there is an `expert_loader`
  // Says how the first four formats are multiplied. The others have only one way.
  Arithmetic arithmetic = Arithmetic::kFloat32;
  size_t slot_bytes = 0;
  QuantScheme scheme{};  // for Format::kQuantized
  // If this is set, each expert's column k multiplies input input_order[expert][k], or zero if that
  // is negative.
  std::shared_ptr<const std::vector<int>> input_order = nullptr;
  // Parts of a fused matrix can differ in format. `next` then has the outputs that follow this
  // one's, or, if it `is_up_proj`, the up rows that go with this one's gate rows.
  std::shared_ptr<const PackedMatrix> next = nullptr;
  bool is_up_proj = false;
  std::shared_ptr<const ExpertLoader> expert_loader = nullptr;
  // Is set if this is one rank's shard, to the index of its first expert or embedding row.
  std::optional<int> shard_offset = std::nullopt;
  // If this is set, each matmul updates it with the largest input magnitude that each expert has
  // seen.
  std::shared_ptr<std::vector<float>> input_absmax = nullptr;
  int num_planes = preferred_num_planes();
  Activation activation = Activation::kSilu;  // of the gate
};

// Holds the LoRA adapters' B for one run of a matrix's outputs, as backends/weights.py describes.
struct LoraPart {
  PackedMatrix lora_b;
  int first_input, first_output;
};

// Holds the bytes of one packed expert, and of each of the planes at its start.
struct MatrixSize {
  size_t expert_bytes, plane_bytes;
};

// Points to [num_rows][in_features] weights as a checkpoint stores them, and says where in a
// PackedMatrix they belong.
struct CheckpointRows {
  const void* data;
  Format format;
  int expert, first_row, num_rows;
  bool is_up_proj;  // whether these are a gated matrix's up rows rather than its gate rows
  const float* scales = nullptr;  // float8 only: [num_rows][ceil(in_features / kScaleGroupSize)]
};

// The number of consecutive weights in a row that share one float8 scale.
inline constexpr int kScaleGroupSize = 64;

// CheckpointRows::first_row must be a multiple of this. No instruction set has a wider panel.
inline constexpr int kPackRowAlignment = 16;

}  // namespace treadle
