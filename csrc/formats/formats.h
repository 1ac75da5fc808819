// A format says how weights are stored and multiplied. It has
//
//   Block             kDepth inputs of a strip: kTilePanels panels of kLanes outputs each
//   encode, decode    between one panel of a block and its kDepth columns, one lane an output
//   Input             the form in which it wants kDepth activations of one row
//   multiply          adds blocks times the Inputs of up to kRows rows to their sums, and asks its
//                     prefetcher for kFetches lines a block
//   prepare           makes an Input; or, if that is costly, `quantise` makes kLanes of them
//   Expanded, expand  if decoding is costly, a format that many rows multiply faster
#pragma once

#include "formats/float8.h"
#include "formats/floats.h"
#include "formats/int16.h"
#include "formats/integers.h"
#include "formats/packed_bfloat16.h"
#include "runtime/matrix.h"
#ifdef TREADLE_AMX
#include "formats/amx_bfloat16.h"
#endif

namespace treadle::TREADLE_ISA {

#ifdef TREADLE_AMX
using Bfloat16 = AmxBfloat16;
#else
using Bfloat16 = FloatFormat<Bfloat16Pair>;
struct TileScope {};
#endif

// Unpacking pays only with AVX-512's registers, and AMX's tiles read straight from memory.
using PackedBfloat16 =
    std::conditional_t<kLanes == 16 && std::is_same_v<Bfloat16, FloatFormat<Bfloat16Pair>>,
                       CodedFormat<PackedBfloat16Codes, Bfloat16Pair>, Bfloat16>;

// Calls body(F{}) with the type that implements `format`.
inline auto with_format(Format format, auto body) {
  switch (format) {
    case Format::kFloat32: return body(FloatFormat<Float32Pair>{});
    case Format::kFloat16: return body(FloatFormat<Float16Pair>{});
    case Format::kBfloat16: return body(Bfloat16{});
    case Format::kFloat8: return body(Float8{});
    case Format::kPackedBfloat16: return body(PackedBfloat16{});
    case Format::kInt16: return body(Int16{});
    case Format::kInt8: return body(IntegerFormat<Int8Codes>{});
    case Format::kInt6: return body(NarrowFormat<Int6Codes>{});
    case Format::kInt4: return body(NarrowFormat<Int4Codes>{});
  }
  throw std::invalid_argument("unknown weight format");
}

}  // namespace treadle::TREADLE_ISA
