// Describes weights that a checkpoint has already quantised, such as GGUF's and AWQ's. It mirrors
// src/treadle/backends/quantized.py. A weight is
//
//   (level - zero_point - zero) * scale * super_scale + offset * super_offset
//
// where `level` is its code, or its code's entry in a table. The last five are factors: each is an
// array with one value for every `span` inputs of each output.
#pragma once

#include <array>
#include <bit>
#include <optional>
#include <vector>

#include "runtime/common.h"

namespace treadle {

enum FactorRole { kScale, kSuperScale, kOffset, kSuperOffset, kZero, kNumFactorRoles };

// kFloat8 is E4M3, and must not be negative.
enum class FactorType { kFloat32, kFloat16, kBfloat16, kFloat8, kInt8, kUint4 };

struct Factor {
  FactorType type;
  int span;  // a power of two

  constexpr int bits() const { return std::array{32, 16, 16, 8, 8, 4}[size_t(type)]; }
};

struct QuantScheme {
  int bits = 0, zero_point = 0;
  std::vector<int> levels;  // 16 or none. With them, `bits` is 4 and `zero_point` is 0
  std::array<std::optional<Factor>, kNumFactorRoles> factors;

  // Returns whether weights can lie outside -32 to 31, which takes another kind of product.
  bool is_wide() const { return bits == 8 || max_level() > 31; }

  // Returns the number of weights whose integer products are added up before they are scaled.
  int group_size() const {
    for (const auto& factor : factors)
      if (factor && factor->span < 32) return 16;
    return bits == 4 || bits == 5 || bits == 8 ? 32 : 16;
  }

  // Throws unless the kernels have a format for this scheme.
  void validate() const {
    require(bits >= 2 && bits <= 8 && bits != 7, "codes must have 2 to 6 bits, or 8");
    require(levels.empty() || (levels.size() == 16 && bits == 4 && !zero_point),
            "only 4-bit codes can have a table of levels");
    require(max_level() <= (is_wide() ? 127 : 15), "the levels are too large");
    for (const auto& factor : factors)
      require(!factor || (factor->span >= 16 && std::has_single_bit(unsigned(factor->span))),
              "a factor must span 16 inputs, or a larger power of two");
    require(factors[kScale].has_value(), "there must be a scale");
    require(!factors[kOffset] || !factors[kZero], "there can be offsets or zeros, but not both");
    if (is_wide())
      require(!factors[kOffset] && !factors[kZero] && (bits < 8 || zero_point == 128),
              "8-bit weights must be symmetric");
    if (is_wide() || (levels.empty() && (bits == 4 || bits == 5)))
      require(group_size() == 32, "these codes need groups of 32 or more");
  }

 private:
  int max_level() const {
    int largest = 0;
    for (int level : levels) largest = std::max({largest, level, -level});
    return largest;
  }
};

// Points to rows of quantised weights, and says where in a PackedMatrix they belong.
struct QuantizedRows {
  const uint8_t* codes;  // [num_rows][width], one in each byte
  // Each is [num_rows][ceil(width / span)], or null. A 4-bit value takes a byte.
  std::array<const void*, kNumFactorRoles> factors;
  int expert, first_row, num_rows, width;
  bool is_up_proj;
};

}  // namespace treadle
