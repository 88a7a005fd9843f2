// What a packet holds. docs/format.md has the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "codecs/codec.h"
#include "packet/base.h"
#include "packet/envelope.h"
#include "shoestring/extras.h"
#include "shoestring/options.h"
#include "shoestring/tensor.h"

namespace shoestring {

inline constexpr Envelope kPacketEnvelope{"SHOE", 1, "packet"};

struct Header {
  static constexpr uint8_t kHasBase = 1;
  static constexpr uint8_t kIsList = 2;
  static constexpr uint8_t kHasManifest = 4;

  bool is_list = false;
  std::optional<BaseId> base{};
  Extras extras{};
  ByteSpan manifest{};
};

// One tensor, but for its coded values.
struct Entry {
  // An entry's descriptor is codec << kCodecShift | kNonnegative | role, with codec 0 if tied.
  static constexpr int kCodecShift = 4;
  static constexpr uint64_t kNonnegative = 8;

  Tensor tensor{};               // its name, dtype and shape
  std::optional<size_t> slot{};  // of its twin in the base
  Role role = Role::kParameter;
  bool nonnegative = false;
  CodecId codec = CodecId::kLossless;
  std::optional<size_t> tied_to{};  // an earlier entry, whose codec and payload serve this one too

  bool is_statistic() const { return role == Role::kBuffer && tensor.shape.size() <= 1; }
};

}  // namespace shoestring
