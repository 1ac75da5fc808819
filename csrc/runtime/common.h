// Integer rounding and argument checking, which all of the C++ uses.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace treadle {

inline constexpr int kCacheLineBytes = 64;

template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> unit) {
  return (value + unit - 1) / unit;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> unit) {
  return ceil_div(value, unit) * unit;
}

// Throws std::invalid_argument, which Python sees as a ValueError, unless `condition` holds.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace treadle
