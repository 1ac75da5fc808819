// The activation functions, alone and as the gates of MLPs.
#pragma once

#include "runtime/matrix.h"
#include "simd/math.h"

namespace treadle::TREADLE_ISA {

TREADLE_INLINE VecF32 activation_of(Activation activation, VecF32 x) {
  switch (activation) {
    case Activation::kSilu: return silu(x);
    case Activation::kSigmoid: return sigmoid(x);
    case Activation::kGeluTanh: return x * sigmoid(x * (1.59576912f + 0.07135482f * x * x));
    case Activation::kClampedSwiglu: x = min(broadcast(7), x); return x * sigmoid(1.702f * x);
    case Activation::kTanh: {
      VecF32 decay = exp_nonpositive(-2.f * abs(x)), magnitude = (1.f - decay) / (1.f + decay);
      return x < 0.f ? -magnitude : x > 0.f ? magnitude : x;  // keeps a NaN
    }
    case Activation::kGelu: break;
  }
  // This is erfc(|x| / sqrt(2)) / 2, by Abramowitz and Stegun's 7.1.26, which is within 1e-7.
  VecF32 t = 1.f / (1.f + 0.23164189f * abs(x));
  VecF32 series =
      t * (0.127414796f +
           t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
  VecF32 tail = series * exp_nonpositive(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

// Returns a gated MLP's hidden values: the activation of `gate`, times `up`.
TREADLE_INLINE VecF32 gated(Activation activation, VecF32 gate, VecF32 up) {
  if (activation == Activation::kClampedSwiglu)
    up = max(broadcast(-7), min(broadcast(7), up)) + 1.f;
  return activation_of(activation, gate) * up;
}

}  // namespace treadle::TREADLE_ISA
