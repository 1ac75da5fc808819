#pragma once

#include "formats/floats.h"
#include "runtime/matrix.h"

namespace treadle::TREADLE_ISA {

// Calls body(F{}) with the type that implements `format`.
inline auto with_format(Format format, auto body) {
  switch (format) {
    case Format::kFloat32: return body(Float32{});
    case Format::kFloat16: return body(Float16{});
    case Format::kBfloat16: return body(Bfloat16{});
  }
  throw std::invalid_argument("unknown weight format");
}

}  // namespace treadle::TREADLE_ISA
