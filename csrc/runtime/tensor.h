#pragma once

#include <memory>

#include "runtime/common.h"
#include "runtime/memory.h"

namespace treadle {

// Storage for activations. Tensors that are never alive together share one.
struct Buffer {
  Scratch scratch;
  float* data = nullptr;
  int rows = 0, stride = 0;
};

// Rows of floats. The width is fixed when a program is recorded; the operation that writes the
// tensor sets the number of rows each time it runs.
class Tensor {
 public:
  explicit Tensor(int width, std::shared_ptr<Buffer> buffer = std::make_shared<Buffer>())
      : buffer_(std::move(buffer)), width_(width), stride_(width) {
    require(width > 0, "a tensor needs at least one column");
  }

  int width() const { return width_; }
  int stride() const { return stride_; }
  int rows() const { return buffer_->stride == stride_ ? buffer_->rows : 0; }
  float* operator[](int row) const { return buffer_->data + size_t(row) * stride_ + offset_; }
  const Memory& memory() const { return buffer_->scratch.memory(); }

  void resize(int rows) const {
    buffer_->data = buffer_->scratch.get<float>(size_t(rows) * stride_);
    buffer_->rows = rows;
    buffer_->stride = stride_;
  }

  Tensor columns(int first, int count) const {
    require(first >= 0 && count > 0 && count <= width_ - first, "columns outside the tensor");
    Tensor view = *this;
    view.offset_ += first;
    view.width_ = count;
    return view;
  }

 private:
  std::shared_ptr<Buffer> buffer_;
  int width_, stride_, offset_ = 0;
};

}  // namespace treadle
