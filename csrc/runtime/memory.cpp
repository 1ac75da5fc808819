#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "runtime/common.h"

namespace treadle {

constexpr size_t kArenaChunkBytes = 256 << 20;

Memory reserve_memory(size_t bytes) {
  size_t mapped_bytes = round_up(bytes, kHugePageBytes) + kHugePageBytes;
  void* base = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(base, mapped_bytes, MADV_HUGEPAGE);
#endif
  auto* aligned = reinterpret_cast<std::byte*>(round_up(uintptr_t(base), kHugePageBytes));
  return Memory(aligned, [=](std::byte*) { munmap(base, mapped_bytes); });
}

Memory Arena::allocate(size_t bytes) {
  bytes = round_up(bytes, kCacheLineBytes);
  if (used_ + bytes > capacity_) {
    chunk_ = reserve_memory(std::max(bytes, kArenaChunkBytes));
    capacity_ = std::max(bytes, kArenaChunkBytes);
    used_ = 0;
  }
  used_ += bytes;
  // The deleter returns the allocation's whole huge pages to the system, though the chunk lives on.
  return Memory(chunk_.get() + used_ - bytes, [chunk = chunk_, bytes](std::byte* data) {
    uintptr_t begin = round_up(uintptr_t(data), kHugePageBytes);
    uintptr_t end = (uintptr_t(data) + bytes) / kHugePageBytes * kHugePageBytes;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
  });
}

void Scratch::grow(size_t bytes) {
  bytes = std::max(bytes, 2 * capacity_);
  if (bytes >= kHugePageBytes / 4) {
    memory_ = reserve_memory(bytes);
  } else {
    constexpr std::align_val_t alignment{kCacheLineBytes};
    memory_ = Memory(static_cast<std::byte*>(operator new(bytes, alignment)),
                     [=](std::byte* data) { operator delete(data, alignment); });
  }
  capacity_ = bytes;
}

}  // namespace treadle
