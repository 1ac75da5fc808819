// Stores the scales and offsets of weights that came quantised, and multiplies them out. Each
// factor of runtime/quant_scheme.h keeps the checkpoint's type and has an array of its own, so the
// kernels need not be compiled for each way of storing scales.
#pragma once

#include "formats/scales.h"

namespace treadle::TREADLE_ISA {

inline constexpr int kStripWidth = kTilePanels * kLanes;

// Holds what a group's integers are multiplied by, and what is then added, for a strip.
struct GroupScales {
  Float32Scales scale, offset;
};

// Locates one factor's values for a strip. They lie as [span][panel][lane], except that two panels
// of 4-bit values share their bytes.
struct FactorArray {
  std::byte* data = nullptr;  // null if there is no such factor
  FactorType type;
  int span_bytes, log2_groups_per_span;

  // Returns the values for one panel of the span that holds `group`. `Type` must be `type`.
  template <FactorType Type>
  TREADLE_INLINE VecF32 get(int group, int panel) const {
    constexpr int kPanelBytes = kLanes * Factor{Type, 0}.bits() / 8;
    const std::byte* span = data + (group >> log2_groups_per_span) * kTilePanels * kPanelBytes;
    auto halves = reinterpret_cast<const uint16_t*>(span) + panel * kLanes;
    auto bytes = reinterpret_cast<const int8_t*>(span);
    if constexpr (Type == FactorType::kFloat32) return load(span + panel * kPanelBytes);
    if constexpr (Type == FactorType::kFloat16) return load_f16(halves);
    if constexpr (Type == FactorType::kBfloat16) return VecF32(load_u16(halves) << 16);
    if constexpr (Type == FactorType::kInt8) return load_i8(bytes + panel * kLanes);
    if constexpr (Type == FactorType::kUint4)
      return to_floats(round_to_ints(load_i8(bytes + panel / 2 * kLanes)) >> panel % 2 * 4 & 15);
    if constexpr (Type == FactorType::kFloat8) {
      VecF32 code = load_i8(bytes + panel * kLanes);
      return code < 8 ? code * 0x1p-9f : VecF32((round_to_ints(code) << 20) + (120 << 23));
    }
  }

  // Stores values[0] to values[count - 1] in one output's spans, which must still be zero.
  void set(int panel, int lane, const std::byte* values, int count) const {
    auto copy = [&]<class T>(T) {
      for (int i = 0; i < count; ++i)
        store(data + i * span_bytes + (panel * kLanes + lane) * sizeof(T),
              load<T>(values + i * sizeof(T)));
    };
    switch (Factor{type, 0}.bits()) {
      case 32: return copy(uint32_t{});
      case 16: return copy(uint16_t{});
      case 8: return copy(uint8_t{});
    }
    for (int i = 0; i < count; ++i)
      data[i * span_bytes + panel / 2 * kLanes + lane] |= values[i] << panel % 2 * 4;
  }

  // Calls body(type), with `type` as a std::integral_constant.
  TREADLE_INLINE void dispatch(auto body) const {
    dispatch_constant<6>(int(type) + 1, [&](auto number) {
      body(std::integral_constant<FactorType, FactorType(number() - 1)>{});
    });
  }

  // Prefetches the values of the `count` groups that come `distance` after `first`. Arrays are
  // contiguous, so those may be the next strip's.
  TREADLE_INLINE void prefetch(int first, int count, int distance) const {
    if (!data) return;
    auto address = [&](int group) {
      return uintptr_t(data) + ((group + distance) >> log2_groups_per_span) * span_bytes;
    };
    for (uintptr_t at = address(first); at < address(first + count); at += kCacheLineBytes)
      __builtin_prefetch(reinterpret_cast<const void*>(at));
  }
};

// Locates all the factors of one strip.
struct StripFactors {
  FactorArray arrays[kNumFactorRoles];

  // Writes the scales and offsets of `count` groups from `first` on, for integers that are their
  // levels less the zero point less `shift`.
  __attribute__((noinline, flatten)) void decode(GroupScales* out, int first, int count,
                                                 float shift) const {
    for_each_product(arrays[kScale], arrays[kSuperScale], first, count,
                     [=](int i, int p, VecF32 scale) {
                       out[i].scale.values[p] = scale, out[i].offset.values[p] = scale * shift;
                     });
    for_each_product(arrays[kOffset], arrays[kSuperOffset], first, count,
                     [=](int i, int p, VecF32 offset) { out[i].offset.values[p] += offset; });
    for_each_product(arrays[kZero], {}, first, count, [=](int i, int p, VecF32 zero) {
      out[i].offset.values[p] -= zero * out[i].scale.values[p];
    });
  }

 private:
  static constexpr int kPrefetchDistanceGroups = 64;

  // Calls body(i, panel, product) for each group first + i, unless there is no `fine` factor.
  static TREADLE_INLINE void for_each_product(const FactorArray fine, const FactorArray coarse,
                                              int first, int count, auto body) {
    if (!fine.data) return;
    fine.prefetch(first, count, kPrefetchDistanceGroups);
    coarse.prefetch(first, count, kPrefetchDistanceGroups);
    for (int group = first, end = first + count; group < end;) {
      VecF32 multipliers[kTilePanels];
      int span_end = end;
      if (coarse.data) {
        span_end = std::min(end, (group | ((1 << coarse.log2_groups_per_span) - 1)) + 1);
        coarse.dispatch([&](auto type) {
          for_each_in_tile<1>([&](int, int p) { multipliers[p] = coarse.get<type()>(group, p); });
        });
      } else {
        for_each_in_tile<1>([&](int, int p) { multipliers[p] = broadcast(1); });
      }
      fine.dispatch([&](auto type) {
        for (; group < span_end; ++group)
          for_each_in_tile<1>([&](int, int p) {
            body(group - first, p, fine.get<type()>(group, p) * multipliers[p]);
          });
      });
    }
  }
};

}  // namespace treadle::TREADLE_ISA
