// Operations that make each output row from one input row.
#pragma once

#include <cmath>

#include "runtime/kernels.h"
#include "simd/hadamard.h"

namespace treadle::TREADLE_ISA {

// Less than this is done before another thread could be asked to help.
inline constexpr int kValuesPerTask = 8192;

// Sizes `out` and calls body(row) for each of its rows.
inline void fill_rows(const Step& step, const Tensor& out, int rows, auto body) {
  out.resize(rows);
  int per_task = ceil_div(kValuesPerTask, out.width());
  step.pool.for_each(ceil_div(rows, per_task), [&](int task, Scratch&) {
    for (int row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) body(row);
  });
}

// Calls body(first, count) for up to kLanes at a time of the rows' groups of 64 values.
inline void for_groups(const Step& step, int rows, int per_row, auto body) {
  constexpr size_t kPerTask = kValuesPerTask / 2 / kGroup;
  size_t groups = size_t(rows) * per_row;
  step.pool.for_each(int(ceil_div(groups, kPerTask)), [&](int task, Scratch&) {
    for (size_t i = task * kPerTask; i < std::min(groups, (task + 1) * kPerTask); i += kLanes)
      body(i, int(std::min<size_t>(kLanes, groups - i)));
  });
}

// target[i] = formula(sources[i]...), a vector at a time.
TREADLE_INLINE void map(float* target, int count, auto formula, const auto*... sources) {
  for (int i = 0; i < count; i += kLanes)
    store_some(target + i, count - i, formula(load_some(sources + i, count - i)...));
}

inline void norm(const Step& step, const Tensor& out, const Tensor& in, const Floats& weight,
                 float epsilon) {
  int size = int(weight.size());
  require(size > 0 && in.width() % size == 0 && out.width() == in.width(), "norm: wrong width");
  fill_rows(step, out, in.rows(), [&](int row) {
    for (int group = 0; group < in.width(); group += size) {
      const float* values = in[row] + group;
      Vec squares{};
      for (int i = 0; i < size; i += kLanes) {
        Vec x = load_some(values + i, size - i);
        squares = fma(x, x, squares);
      }
      float inverse = 1 / std::sqrt(sum_lanes(squares) / float(size) + epsilon);
      auto normalise = [=](Vec x, Vec gain) { return x * inverse * gain; };
      map(out[row] + group, size, normalise, values, weight.data());
    }
  });
}

// A row holds the cosines of a token's angles, then their sines.
inline void rotation(const Step& step, const Tensor& out, const Floats& frequencies,
                     const std::vector<int>& axes, float scale) {
  int half = int(frequencies.size());
  require(out.width() == 2 * half && axes.size() == frequencies.size(), "rotation: wrong width");
  require(std::ranges::min(axes) >= 0, "rotation: no such axis");
  size_t per_token = std::ranges::max(axes) + 1u;
  const auto& positions = step.batch.rope_positions;
  fill_rows(step, out, int(positions.size() / per_token), [&](int row) {
    for (int i = 0; i < half; ++i) {
      // Rounded to float32, as it was when the model was trained.
      float angle = float(positions[row * per_token + axes[i]]) * frequencies[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  });
}

inline void rope(const Step& step, const Tensor& out, const Tensor& in, const Tensor& rotation,
                 bool adjacent) {
  int half = rotation.width() / 2;
  require(half > 0 && in.width() % (2 * half) == 0 && out.width() == in.width(),
          "rope: wrong width");
  require(rotation.rows() == in.rows(), "rope: the rows differ");
  fill_rows(step, out, in.rows(), [&](int row) {
    const float *cosines = rotation[row], *sines = cosines + half;
    auto first = [](auto a, auto b, auto cos, auto sin) { return a * cos - b * sin; };
    auto second = [](auto a, auto b, auto cos, auto sin) { return b * cos + a * sin; };
    for (int head = 0; head < in.width(); head += 2 * half) {
      const float* x = in[row] + head;
      float* turned = out[row] + head;
      if (adjacent) {
        for (int i = 0; i < half; ++i) {
          float a = x[2 * i], b = x[2 * i + 1];
          turned[2 * i] = first(a, b, cosines[i], sines[i]);
          turned[2 * i + 1] = second(a, b, cosines[i], sines[i]);
        }
      } else {
        map(turned, half, first, x, x + half, cosines, sines);
        map(turned + half, half, second, x, x + half, cosines, sines);
      }
    }
  });
}

inline void concat(const Step& step, const Tensor& out, const Tensor& left, const Tensor& right,
                   int heads) {
  require(heads > 0 && out.width() == left.width() + right.width(), "concat: wrong width");
  require(left.rows() == right.rows(), "concat: the rows differ");
  int first = left.width() / heads, second = right.width() / heads;
  fill_rows(step, out, left.rows(), [&](int row) {
    float* target = out[row];
    for (int head = 0; head < heads; ++head) {
      target = std::copy_n(left[row] + head * first, first, target);
      target = std::copy_n(right[row] + head * second, second, target);
    }
  });
}

inline void join_rows(const Step& step, const Tensor& out, const Tensor& in) {
  int count = out.width() / in.width();
  require(count > 0 && in.rows() % count == 0, "join_rows: rows are left over");
  fill_rows(step, out, in.rows() / count, [&](int row) {
    for (int i = 0; i < count; ++i)
      std::copy_n(in[row * count + i], in.width(), out[row] + i * in.width());
  });
}

inline void gelu(const Step& step, const Tensor& out, const Tensor& in) {
  require(out.width() == in.width(), "gelu: wrong width");
  fill_rows(step, out, in.rows(), [&](int row) {
    for (int i = 0; i < in.width(); ++i)
      out[row][i] = in[row][i] / 2 * (1 + std::erf(in[row][i] * 0.70710678f));
  });
}

inline void select(const Step& step, const Tensor& out, const Tensor& in) {
  const auto& selected = step.batch.selected;
  require(out.width() == in.width(), "select: wrong width");
  for (int row : selected) require(row >= 0 && row < in.rows(), "select: no such row");
  fill_rows(step, out, int(selected.size()),
            [&](int row) { std::copy_n(in[selected[row]], in.width(), out[row]); });
}

inline void scale(const Step& step, const Tensor& out, const Tensor& in, float factor) {
  require(out.width() == in.width(), "scale: wrong width");
  fill_rows(step, out, in.rows(), [&](int row) {
    map(out[row], in.width(), [=](Vec x) { return x * factor; }, in[row]);
  });
}

inline void add(const Step& step, const Tensor& out, const Tensor& base, const Tensor& update,
                float factor) {
  require(out.width() == base.width() && update.width() == base.width(), "add: wrong width");
  require(update.rows() == base.rows(), "add: the rows differ");
  fill_rows(step, out, base.rows(), [&](int row) {
    map(
        out[row], out.width(), [=](Vec a, Vec b) { return a + b * factor; }, base[row],
        update[row]);
  });
}

}  // namespace treadle::TREADLE_ISA
