// Allocators for weights, activations and the KV cache, which use huge pages where they can.
#pragma once

#include <cstddef>
#include <memory>

namespace treadle {

inline constexpr size_t kHugePageBytes = 2 << 20;

// A shared pointer to raw bytes, which are released with the last reference.
using Memory = std::shared_ptr<std::byte>;

// Maps zeroed memory, aligned to a huge page. The system commits it only as it is touched, in huge
// pages where it can.
Memory reserve_memory(size_t bytes);

// A bump allocator for weights, which lets small matrices share huge pages too.
class Arena {
 public:
  // Returns zeroed memory that is aligned to a cache line.
  Memory allocate(size_t bytes);

 private:
  Memory chunk_;
  size_t used_ = 0, capacity_ = 0;
};

// Holds cache-line-aligned working memory that only grows.
class Scratch {
 public:
  // Returns room for `count` values. If the memory has to grow, its contents are lost.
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
