// What the library throws. A call that throws changes no state, short of running out of memory.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace shoestring {

// Any bad input. The message names the cause and, where there is one, the tensor.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// The bytes are cut, damaged, or not a packet or saved state at all.
class CorruptPacket : public Error {
 public:
  using Error::Error;
};

// The base is missing, is not the one the packet was made against, or does not fit the tensors.
class WrongBase : public Error {
 public:
  using Error::Error;
};

// The headers and what must travel exactly do not fit the cap.
class BudgetTooSmall : public Error {
 public:
  BudgetTooSmall(const std::string& message, uint64_t minimum)
      : Error(message), minimum_(minimum) {}

  // The smallest `max_bytes` with which the same call succeeds.
  uint64_t minimum() const { return minimum_; }

 private:
  uint64_t minimum_;
};

// A NaN or an infinity would enter a residual or a mean.
class NonFinite : public Error {
 public:
  using Error::Error;
};

// The input is well formed, but too large to take, or written by a newer shoestring.
class Unsupported : public Error {
 public:
  using Error::Error;
};

}  // namespace shoestring
