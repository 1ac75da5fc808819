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

  // Returns the values for one panel of a span. `Type` must be `type`.
  template <FactorType Type>
  TREADLE_INLINE VecF32 get(size_t index, int panel) const {
    constexpr int kPanelBytes = kLanes * Factor{Type, 0}.bits() / 8;
    const std::byte* span = data + index * kTilePanels * kPanelBytes;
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

  // Prefetches the values of `count` groups from `first` on, which may be a later strip's.
  TREADLE_INLINE void prefetch(int first, int count) const {
    if (!data) return;
    for (int byte = (first >> log2_groups_per_span) * span_bytes;
         byte < ((first + count) >> log2_groups_per_span) * span_bytes; byte += kCacheLineBytes)
      __builtin_prefetch(data + byte, 0, 2);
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
};

// Locates all the factors of one strip.
struct StripFactors {
  FactorArray arrays[kNumFactorRoles];

  // Writes the scales of `count` groups from `first` on. If `HasOffsets`, it writes their offsets
  // too, for integers that are their levels less the zero point less `shift`.
  template <bool HasOffsets>
  __attribute__((noinline, flatten)) void decode(GroupScales* out, int first, int count,
                                                 float shift) const {
    for_each_product(arrays[kScale], &arrays[kSuperScale], out, first, count,
                     [=](GroupScales& group, int p, VecF32 scale) {
                       group.scale.values[p] = scale;
                       if constexpr (HasOffsets) group.offset.values[p] = scale * shift;
                     });
    if constexpr (HasOffsets) {
      for_each_product(arrays[kOffset], &arrays[kSuperOffset], out, first, count,
                       [](GroupScales& group, int p, VecF32 x) { group.offset.values[p] += x; });
      for_each_product(arrays[kZero], nullptr, out, first, count,
                       [](GroupScales& group, int p, VecF32 zero) {
                         group.offset.values[p] -= zero * group.scale.values[p];
                       });
    }
  }

 private:
  // Calls body(out[i], panel, product) for each group first + i, unless there is no `fine` factor.
  static TREADLE_INLINE void for_each_product(const FactorArray& fine, const FactorArray* coarse,
                                              GroupScales* out, size_t first, size_t count,
                                              auto body) {
    if (!fine.data) return;
    fine.dispatch([=, fine = fine](auto fine_type) mutable {
      for (size_t group = first, end = first + count; group < end;) {
        VecF32 multipliers[kTilePanels];
        size_t span_end = end;
        TREADLE_UNROLL for (VecF32& multiplier : multipliers) multiplier = broadcast(1);
        if (coarse && coarse->data) {
          size_t index = group >> coarse->log2_groups_per_span;
          span_end = std::min(end, (index + 1) << coarse->log2_groups_per_span);
          coarse->dispatch([&](auto type) {
            TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p) multipliers[p] =
                coarse->get<type()>(index, p);
          });
        }
        auto emit = [&](size_t index) {
          TREADLE_UNROLL for (int p = 0; p < kTilePanels; ++p)
              body(*out, p, fine.get<fine_type()>(index, p) * multipliers[p]);
          ++out;
        };
        // The usual case has a loop of its own, since one client's speed depends on it.
        if (!fine.log2_groups_per_span)
          for (; group + 4 <= span_end; group += 4)
            emit(group), emit(group + 1), emit(group + 2), emit(group + 3);
        for (; group < span_end; ++group) emit(group >> fine.log2_groups_per_span);
      }
    });
  }
};

}  // namespace treadle::TREADLE_ISA
