#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "runtime/common.h"

namespace treadle {

constexpr size_t kArenaChunk = 256 << 20;

Memory reserve_memory(size_t bytes) {
  size_t mapped = round_up(bytes, kHugePage) + kHugePage;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(base, mapped, MADV_HUGEPAGE);
#endif
  auto* aligned = reinterpret_cast<std::byte*>(round_up(uintptr_t(base), kHugePage));
  return Memory(aligned, [=](std::byte*) { munmap(base, mapped); });
}

Memory Arena::take(size_t bytes) {
  bytes = round_up(bytes, kCacheLine);
  if (used_ + bytes > capacity_) {
    chunk_ = reserve_memory(std::max(bytes, kArenaChunk));
    capacity_ = std::max(bytes, kArenaChunk);
    used_ = 0;
  }
  used_ += bytes;
  // Its whole pages go back to the system when it is dropped, though the chunk lives on.
  return Memory(chunk_.get() + used_ - bytes, [chunk = chunk_, bytes](std::byte* data) {
    uintptr_t first = round_up(uintptr_t(data), kHugePage);
    uintptr_t end = (uintptr_t(data) + bytes) / kHugePage * kHugePage;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  });
}

void Scratch::grow(size_t bytes) {
  bytes = std::max(bytes, 2 * capacity_);
  if (bytes >= kHugePage / 4) {
    memory_ = reserve_memory(bytes);
  } else {
    constexpr std::align_val_t alignment{kCacheLine};
    memory_ = Memory(static_cast<std::byte*>(operator new(bytes, alignment)),
                     [=](std::byte* data) { operator delete(data, alignment); });
  }
  capacity_ = bytes;
}

}  // namespace treadle
