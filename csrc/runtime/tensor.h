// The two-dimensional float tensors that hold activations.
#pragma once

#include <memory>

#include "runtime/common.h"
#include "runtime/memory.h"

namespace treadle {

// Holds the memory of a tensor. Tensors that are never alive together share one buffer.
struct Buffer {
  Scratch scratch;
  float* data = nullptr;
  int rows = 0, stride = 0;
};

// A [rows][width] view of floats in a Buffer. The width is fixed when a program is recorded. The
// operation that writes the tensor sets the number of rows each time it runs.
class Tensor {
 public:
  explicit Tensor(int width, std::shared_ptr<Buffer> buffer = std::make_shared<Buffer>())
      : buffer_(std::move(buffer)), width_(width), stride_(width) {
    require(width > 0, "a tensor needs at least one column");
  }

  int width() const { return width_; }
  int stride() const { return stride_; }
  // Returns the number of rows, or 0 if the buffer was last sized for another stride.
  int rows() const { return buffer_->stride == stride_ ? buffer_->rows : 0; }
  float* operator[](int row) const { return buffer_->data + size_t(row) * stride_ + offset_; }
  const Memory& memory() const { return buffer_->scratch.memory(); }

  // Sets the number of rows. The contents are lost if the buffer has to grow.
  void resize(int rows) const {
    buffer_->data = buffer_->scratch.get<float>(size_t(rows) * stride_);
    buffer_->rows = rows;
    buffer_->stride = stride_;
  }

  // Returns a view of `count` columns from `first` on, which shares this tensor's memory.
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
