#pragma once

#include <cstddef>
#include <memory>

namespace treadle {

inline constexpr size_t kHugePage = 2 << 20;

using Memory = std::shared_ptr<std::byte>;

// Zeroed memory that the system provides only as it is touched, in huge pages where it can.
Memory reserve_memory(size_t bytes);

// Lays weights one after another, so that small matrices share huge pages too.
class Arena {
 public:
  Memory take(size_t bytes);

 private:
  Memory chunk_;
  size_t used_ = 0, capacity_ = 0;
};

// Cache-line-aligned working memory that only grows. Growing discards the contents.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    if (count * sizeof(T) > capacity_) grow(count * sizeof(T));
    return reinterpret_cast<T*>(memory_.get());
  }
  const Memory& memory() const { return memory_; }

 private:
  void grow(size_t bytes);

  Memory memory_;
  size_t capacity_ = 0;
};

}  // namespace treadle
