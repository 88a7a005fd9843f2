#include "base/write_probe.h"

#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace shoestring {

WriteProbe::WriteProbe() {
  if (pipe(pipe_.data()) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot open a pipe");
}

WriteProbe::~WriteProbe() {
  for (const int end : pipe_) close(end);
}

bool WriteProbe::can_write(const void* one, const void* other) {
  const std::array<iovec, 2> bytes = {{{const_cast<void*>(one), 1}, {const_cast<void*>(other), 1}}};
  return writev(pipe_[1], bytes.data(), 2) == 2 && readv(pipe_[0], bytes.data(), 2) == 2;
}

}  // namespace shoestring
