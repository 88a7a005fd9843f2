#include "base/memory.h"

#include <algorithm>
#include <cstdint>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace shoestring {
namespace {

// Faulting in small pages takes longer than decoding into them, so blocks this large get huge ones.
constexpr size_t kHuge = size_t{4} << 20;

enum class Advice : uint8_t { kUseHugePages, kDrop };

// Applies to the whole pages inside the block. Advice may go unheeded, so failure is no error.
void advise([[maybe_unused]] void* block, [[maybe_unused]] size_t size,
            [[maybe_unused]] Advice advice) {
#ifdef __linux__
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  if (std::align(page, page, block, size) == nullptr) return;
  madvise(block, size - (size % page), advice == Advice::kDrop ? MADV_DONTNEED : MADV_HUGEPAGE);
#endif
}

}  // namespace

void* allocate_bytes(size_t count, size_t size, bool zeroed) {
  if (count > SIZE_MAX / size) throw std::bad_alloc();
  const size_t nbytes = std::max<size_t>(count * size, 1);
  void* block = zeroed ? std::calloc(nbytes, 1) : std::malloc(nbytes);
  if (block == nullptr) throw std::bad_alloc();
  prefer_huge_pages(block, nbytes);
  return block;
}

std::shared_ptr<uint8_t> share_zeros(size_t nbytes) {
#ifdef __linux__
  if (nbytes >= kHuge) {
    // `calloc` would leave both ends on small pages, and may clear the block a second time.
    constexpr size_t kHugePage = size_t{2} << 20;
    const size_t whole = (nbytes + (kHugePage / 2)) / kHugePage * kHugePage;
    const size_t size = std::max(nbytes, whole) + kHugePage;
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    void* start = mapped;
    size_t room = size;
    std::align(kHugePage, nbytes, start, room);
    advise(start, whole, Advice::kUseHugePages);
    return {static_cast<uint8_t*>(start),
            [mapped, size](uint8_t* /*start*/) { munmap(mapped, size); }};
  }
#endif
  return {allocate_zeros<uint8_t>(nbytes).release(), Free()};
}

void prefer_huge_pages(void* block, size_t nbytes) {
  if (nbytes >= kHuge) advise(block, nbytes, Advice::kUseHugePages);
}

void keep_working_space() {
  // It keeps up to twice the largest block that it has seen freed, as mallopt(3) explains.
  constexpr size_t kBlock = size_t{16} << 20;
  void* volatile block = std::malloc(kBlock);
  std::free(block);
}

void release(Bytes& bytes) {
  if (bytes.size() >= size_t{256} << 10) advise(bytes.data(), bytes.size(), Advice::kDrop);
  bytes = Bytes();
}

}  // namespace shoestring
