// Maps each `Format` to the type that implements it, and says how to add a weight format.
//
// A format is a struct of types, constants and static functions that says how one block of weights
// is stored and multiplied. Packing, embedding lookup, threading, bias and experts are written
// once, in kernels/packing.h and kernels/matmul.h, as templates over that struct. They use these
// terms:
//
//   panel   kLanes consecutive outputs (rows of the weight matrix), one in each lane of a vector
//   column  one input's weights for a panel, as a VecF32
//   strip   kTilePanels panels, which are multiplied together
//   block   kBlockK consecutive columns of a strip
//   tile    the accumulators of a few rows of activations for one strip
//
// Weights that a checkpoint has quantised need no new format: formats/quantized.h takes any that
// runtime/quant_scheme.h can describe.
//
// To add a format:
//
// 1. Write the struct in a new header in this folder. FloatFormat in floats.h is the simplest
//    example, and Int16Format in int16.h the simplest that quantises. It must have these members:
//
//    kArithmetic          The type of the numbers that it multiplies.
//    kBlockK              The number of columns in a block, a multiple of 16.
//    kMaxRows             The most rows that one call of `multiply` takes.
//    kPrefetchesPerBlock  The number of cache lines that `multiply` prefetches for each block.
//    WeightBlock          A plain struct that stores one block, with any scales. It must fit in
//                         kSliceBytes (kernels/matmul.h). Padding panels stay as zero bytes.
//    ActivationBlock      A plain struct that stores kBlockK activations of one row.
//
//    void encode(WeightBlock& block, int panel, VecF32* columns)
//        Stores kBlockK columns as one panel of the block. It may overwrite `columns`.
//    void decode(const WeightBlock& block, int panel, VecF32* columns)
//        Reads one panel's columns back, for embedding lookup.
//    void pack_activations(ActivationBlock& activations, const float* values, int count)
//        Fills `activations` from `values`, with zeros past `count`. A format of int8 arithmetic
//        has ActivationBlock::quantise instead, which fills kLanes blocks at a time.
//    template <int Rows>
//    void multiply(StripAcc* acc, const ActivationBlock* activations,
//                  BlockStream<WeightBlock> blocks, int num_blocks, Prefetcher prefetcher)
//        Adds the product of activations[num_blocks][Rows] and the blocks to acc[Rows]. For each
//        block it calls prefetcher.next_block(), then prefetches kPrefetchesPerBlock lines. A row's
//        result must not depend on Rows, nor on how the blocks are divided among calls.
//
//    If decoding is costly, also define ExpandedFormat, a format with the same ActivationBlock and
//    bit-identical results, and expand(ExpandedFormat::WeightBlock&, const WeightBlock&). More than
//    kMaxRows rows then share blocks that are expanded once.
//
//    Most formats need only a small codec in place of all this:
//
//    - Rotated integers of up to 8 bits: one in integer_codecs.h, for IntegerFormat or
//      SubByteFormat (integers.h).
//    - Weights that decode to int16: one in int16_codecs.h, for Int16Format (int16.h).
//    - Weights that decode to floats: one for CompressedFormat (compressed.h).
//
// 2. Add an enumerator at the end of `Format` in runtime/matrix.h.
// 3. Include the header below, and add a case to `dispatch_encodable_format`.
// 4. Export the enumerator in `bind_storage` in bindings.cpp, and list it in
//    src/treadle/backends/cpu/_kernels.pyi.
// 5. Make the loader choose it. `WeightStore.choose_format` in src/treadle/backends/cpu/store.py
//    looks up the value of --quantization in `Format` by name, so add the name to that option's
//    choices in src/treadle/engine/options.py, and to its help in src/treadle/cli/flags.py.
// 6. Add it to the list of formats in tests/native/compare.cpp, which compares instruction sets,
//    to FORMATS in tests/test_quantization.py, which tests accuracy, and to docs/quantization.md.
#pragma once

#include "formats/float8.h"
#include "formats/floats.h"
#include "formats/int16.h"
#include "formats/integers.h"
#include "formats/packed_bfloat16.h"
#include "formats/quantized.h"
#include "runtime/matrix.h"
#ifdef TREADLE_AMX
#include "formats/amx_bfloat16.h"
#endif

namespace treadle::TREADLE_ISA {

#ifndef TREADLE_AMX
struct AmxTileScope {};  // without AMX there is nothing to configure
#endif

// Packed bfloat16 is bfloat16 compressed without loss, for float32 arithmetic. Unpacking pays only
// with AVX-512's registers, so elsewhere it falls back to plain bfloat16.
using PackedBfloat16Format =
    std::conditional_t<kLanes == 16, CompressedFormat<PackedBfloat16Codec, Bfloat16Pair>,
                       FloatFormat<Bfloat16Pair>>;

// Does as `dispatch_format`, for the formats that are made from floats. AMX takes only bfloat16,
// and leaves float16 and FP8 to int16.
inline auto dispatch_encodable_format(const PackedMatrix& matrix, auto body) {
  bool is_float32 = matrix.arithmetic == Arithmetic::kFloat32;
  switch (matrix.format) {
    case Format::kFloat32:
      return is_float32 ? body(FloatFormat<Float32Pair>{}) : body(Int16Format<Int16Codec>{});
    case Format::kFloat16:
      return is_float32 ? body(FloatFormat<Float16Pair>{}) : body(Int16Format<Int16Codec>{});
    case Format::kBfloat16:
#ifdef TREADLE_AMX
      if (matrix.arithmetic == Arithmetic::kBfloat16) return body(AmxBfloat16Format{});
#endif
      return is_float32 ? body(FloatFormat<Bfloat16Pair>{})
                        : body(Int16Format<Bfloat16ToInt16Codec>{});
    case Format::kFloat8:
      return is_float32 ? body(Float8Format{}) : body(Int16Format<Float8ToInt16Codec>{});
    case Format::kPackedBfloat16: return body(PackedBfloat16Format{});
    case Format::kInt16: return body(Int16Format<Int16Codec>{});
    case Format::kInt8: return body(IntegerFormat<Int8Codec>{});
    case Format::kPreciseInt8: return body(IntegerFormat<PreciseInt8Codec>{});
    case Format::kInt6: return body(SubByteFormat<Int6Codec>{});
    case Format::kInt4: return body(SubByteFormat<Int4Codec>{});
    default: throw std::invalid_argument("this format is not made from floats");
  }
}

// Calls body(F{}), where F is the type that implements the matrix's format and arithmetic, and
// returns its result.
inline auto dispatch_format(const PackedMatrix& matrix, auto body) {
  return matrix.format == Format::kQuantized ? dispatch_quantized_format(matrix.scheme, body)
                                             : dispatch_encodable_format(matrix, body);
}

}  // namespace treadle::TREADLE_ISA
