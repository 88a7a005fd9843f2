#include "files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <map>
#include <mutex>
#include <system_error>

#include "bindings.h"

namespace shoestring::python {
namespace {

[[noreturn]] void throw_errno() { throw std::system_error(errno, std::generic_category()); }

// A signal handler may take this: no thread touches a mapped file while it holds it.
class SpinLock {
 public:
  void lock() {
    while (is_held_.test_and_set(std::memory_order_acquire)) {
    }
  }
  void unlock() { is_held_.clear(std::memory_order_release); }

 private:
  std::atomic_flag is_held_;
};

// A read-only map. Unlike Python's it keeps no descriptor open, and if its file is cut short or the
// disk fails, it reads as zeros from then on rather than kill the process with SIGBUS.
class MappedFile {
 public:
  MappedFile(int descriptor, size_t size)
      : start_(mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0)), size_(size) {
    if (start_ == MAP_FAILED) throw_errno();
    const std::scoped_lock held(lock);
    if (all().empty()) catch_bus_errors();
    all()[start_] = this;
  }

  ~MappedFile() {
    const std::scoped_lock held(lock);
    all().erase(start_);
    munmap(start_, size_);
    if (all().empty()) release_bus_errors();
  }

  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  nb::ndarray<nb::numpy, const uint8_t> bytes() const { return {start_, {size_}}; }
  bool has_failed() const { return has_failed_; }

 private:
  // Never destroyed, as a map may outlive the statics.
  static std::map<const void*, MappedFile*>& all() {
    static auto* maps = new std::map<const void*, MappedFile*>();
    return *maps;
  }

  static void catch_bus_errors() {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous);
  }

  // Unless someone has put in a handler of their own since.
  static void release_bus_errors() {
    struct sigaction found{};
    sigaction(SIGBUS, &previous, &found);
    if (found.sa_sigaction != on_bus_error) sigaction(SIGBUS, &found, nullptr);
  }

  static bool replace_with_zeros(const void* address) {
    const std::scoped_lock held(lock);
    const auto after = all().upper_bound(address);
    if (after == all().begin()) return false;
    MappedFile& file = *std::prev(after)->second;
    if (address >= static_cast<const char*>(file.start_) + file.size_) return false;
    file.has_failed_ = true;
    return mmap(file.start_, file.size_, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                0) != MAP_FAILED;
  }

  // Any other fault comes again as soon as this returns, and then goes where it would have.
  static void on_bus_error(int /*signal*/, siginfo_t* info, void* /*context*/) {
    const bool is_fault = info->si_code > 0;
    if (is_fault && replace_with_zeros(info->si_addr)) return;
    sigaction(SIGBUS, &previous, nullptr);
    if (!is_fault) raise(SIGBUS);
  }

  static inline SpinLock lock;
  static inline struct sigaction previous{};

  void* start_;
  size_t size_;
  std::atomic<bool> has_failed_ = false;
};

void sync_file_system([[maybe_unused]] int descriptor) {
#ifdef __linux__
  if (syncfs(descriptor) != 0) throw_errno();
#else
  sync();
#endif
}

}  // namespace

void write_at(int descriptor, ByteSpan bytes, uint64_t offset) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t written =
        pwrite(descriptor, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (written < 0 && errno != EINTR) throw_errno();
    done += static_cast<size_t>(std::max<ssize_t>(written, 0));
  }
#ifdef __linux__
  // The disk then works beside the coder, and the final fsync has little left to wait for.
  constexpr uint64_t kStretch = 1 << 20;
  const uint64_t first = (offset + kStretch - 1) / kStretch * kStretch;
  const uint64_t end = (offset + bytes.size()) / kStretch * kStretch;
  if (first < end) {
    sync_file_range(descriptor, static_cast<off_t>(first), static_cast<off_t>(end - first),
                    SYNC_FILE_RANGE_WRITE);
  }
#endif
}

void FileWriter::write(ByteSpan bytes) {
  constexpr size_t kSmall = 64 << 10;
  if (bytes.size() < kSmall) {
    waiting_.insert(waiting_.end(), bytes.begin(), bytes.end());
    if (waiting_.size() >= kSmall) flush();
    return;
  }
  flush();
  write_at(descriptor_, bytes, offset_);
  offset_ += bytes.size();
}

void FileWriter::flush() {
  write_at(descriptor_, waiting_, offset_);
  offset_ += waiting_.size();
  waiting_.clear();
}

void bind_files(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<MappedFile>(module, "MappedFile")
      .def(nb::init<int, size_t>(), "descriptor"_a, "size"_a)
      .def("bytes", &MappedFile::bytes, nb::rv_policy::reference_internal)
      .def("has_failed", &MappedFile::has_failed);
  module.def(
      "write_at",
      [](int descriptor, const ByteArray& bytes, uint64_t offset) {
        without_gil([&] { write_at(descriptor, view(bytes), offset); });
      },
      "descriptor"_a, "bytes"_a.noconvert(), "offset"_a);
  module.def("sync_file_system", sync_file_system, "descriptor"_a, nb::call_guard<ReleasedGil>());
}

}  // namespace shoestring::python
