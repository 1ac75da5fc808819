// Multiplies unrotated integer weights in groups of 16, 32 and 64, with and without offsets, as
// GGUF and AWQ files hold them, and compares the products with scalar arithmetic. It is compiled
// for one instruction set, and prints the number of layouts that pass.
#include <cstdio>
#include <random>

#include "formats/integers.h"

using namespace treadle;
using namespace treadle::TREADLE_ISA;

constexpr int kRows = 2;

// Returns whether a block of weights from `lowest` to `highest` is multiplied correctly. If
// `aligned`, weights and activations all have their largest value, which is where sums overflow.
template <IntegerLayout Layout>
bool multiplies_correctly(int lowest, int highest, bool aligned) {
  using Product = Int8Product<ByteCodec<Layout>, Float32Scales>;
  std::mt19937 random;
  auto uniform = [&](int low, int high) {
    return aligned ? high : low + int(random() % (high - low + 1));
  };

  float x[kRows][kGroupSize];
  VecF32 columns[kGroupSize] = {};
  for (int r = 0; r < kRows; ++r)
    for (int k = 0; k < kGroupSize; ++k) columns[k][r] = x[r][k] = float(uniform(-999, 999));
  typename Product::ActivationBlock activations[kRows], *targets[] = {activations, activations + 1};
  Product::ActivationBlock::quantise(targets, kRows, columns);

  typename Product::WeightBlock block{};
  for (Float32Scales& scales : block.scales)
    for (int n = 0; n < kTilePanels * kLanes; ++n)
      scales.values[n / kLanes][n % kLanes] = uniform(-9, 9) / 8.f;
  double expected[kRows][kTilePanels * kLanes] = {}, magnitude[kTilePanels * kLanes] = {};
  for (int n = 0; n < kTilePanels * kLanes; ++n) {
    for (int k = 0, p = n / kLanes, lane = n % kLanes; k < kGroupSize; ++k) {
      int code = uniform(lowest, highest), group = k / 4 / Layout.quads_per_group;
      block.quarters[k / 16].quads[k / 4 % 4][p][lane] |= uint32_t(code + Layout.zero_point)
                                                          << k % 4 * 8;
      double weight = code * block.scales[group].get(p)[lane];
      if constexpr (Layout.has_offsets)
        weight += block.scales[Product::kNumGroups + group].get(p)[lane];
      magnitude[n] += weight * weight;
      for (int r = 0; r < kRows; ++r) expected[r][n] += weight * x[r][k];
    }
  }

  StripAcc acc[kRows] = {};
  Product::template multiply<kRows>(acc, activations, {&block, 1}, 1, {});
  // Each activation is within half a step, which is about 4, so by Cauchy-Schwarz a product is
  // within 8 * 4 times its weights' norm.
  for (int r = 0; r < kRows; ++r)
    for (int n = 0; n < kTilePanels * kLanes; ++n)
      if (!(std::abs(acc[r][n / kLanes][n % kLanes] - expected[r][n]) <=
            33 * std::sqrt(magnitude[n])))
        return false;
  return true;
}

template <IntegerLayout Layout>
bool passes(int lowest, int highest) {
  return multiplies_correctly<Layout>(lowest, highest, false) &&
         multiplies_correctly<Layout>(lowest, highest, true);
}

int main() {
  // Each norm is that of a sum of the largest weights.
  std::printf("%d\n", passes<IntegerLayout{32, 63, 4, 91, 4, false, false}>(-32, 31) +   // Q6_K
                          passes<IntegerLayout{8, 15, 8, 32, 8, false, false}>(-8, 7) +  // Q4_0
                          passes<IntegerLayout{0, 15, 8, 60, 8, false, true}>(0, 15) +   // Q4_K
                          passes<IntegerLayout{0, 3, 4, 9, 4, false, true}>(0, 3) +      // Q2_K
                          passes<IntegerLayout{0, 15, 8, 60, 16, false, true}>(0, 15));  // AWQ
}
