// What a packet holds. docs/format.md has the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "codecs/table/table.h"
#include "packet/base.h"
#include "packet/envelope.h"
#include "shoestring/extras.h"
#include "shoestring/options.h"
#include "shoestring/tensor.h"

namespace shoestring {

inline constexpr Envelope kPacketEnvelope{"SHOE", 1, "packet"};

// In place of a packet's flags: its payloads lie in a heap, and all else in a table after that.
inline constexpr uint8_t kCheckpointMark = 64;

// One tensor of the base, as far as it takes to tell whether another base has it.
struct Outlined {
  Tensor tensor;  // its name, dtype and shape
  uint16_t digest;
};

struct Header {
  static constexpr uint8_t kHasBase = 1;
  static constexpr uint8_t kIsList = 2;
  static constexpr uint8_t kHasManifest = 4;
  static constexpr uint8_t kHasTies = 16;
  static constexpr uint8_t kHasFeatures = 32;
  static constexpr uint8_t kHasOutline = 128;
  static constexpr uint8_t kHasResult = 8 | 64;  // Each of these alone has another meaning.

  bool is_list = false;
  std::optional<BaseId> base{};
  Extras extras{};
  ByteSpan manifest{};
  std::vector<std::vector<std::string>> ties{};  // groups of names that are one tensor in the base
  std::vector<Outlined> outline{};               // of the whole base, or empty
  bool is_in_checkpoint = false;
  std::optional<uint64_t> result{};  // the fingerprint of the model that it leads to
};

// One tensor, but for its coded values.
struct Entry {
  // An entry's descriptor is codec << kCodecShift | kNonnegative | role, with codec 0 if tied.
  static constexpr int kCodecShift = 4;
  static constexpr uint64_t kNonnegative = 8;

  // Its features are these and wave << kWaveShift. Only a checkpoint has all.
  static constexpr uint8_t kHasOwnName = 1;
  static constexpr uint8_t kIsResized = 2;
  static constexpr uint8_t kIsRim = 4;
  static constexpr uint8_t kIgnoresBase = 8;
  static constexpr uint8_t kIsLogarithmic = 16;
  static constexpr int kWaveShift = 5;
  static constexpr uint8_t kFeaturesOfAnyPacket = kHasOwnName | kIgnoresBase | kIsLogarithmic;

  Tensor tensor{};               // its name, dtype and shape
  std::optional<size_t> slot{};  // of its twin in the base
  Role role = Role::kParameter;
  bool nonnegative = false;
  CodecId codec = CodecId::kLossless;
  std::optional<size_t> tied_to{};  // an earlier entry, whose codec and payload serve this one too

  bool has_own_name = false;  // rather than its twin's
  // If the tensor is resized, `tensor` is the part in common with its twin. Any rim is the next
  // entry. See base/resizing.h.
  std::optional<Shape> whole_shape{};
  bool is_rim = false;
  Domain domain{};
  uint8_t wave = 0;  // payloads lie in the heap in order of this

  const CodecRow& codec_row() const { return find_codec(codec); }
  bool is_statistic() const { return role == Role::kBuffer && tensor.shape.size() <= 1; }

  // The name, dtype and shape of the tensor that it stands for.
  Tensor whole() const { return {tensor.name, tensor.dtype, whole_shape.value_or(tensor.shape)}; }
};

// The header of a packet of these tensors, with no extras yet.
Header header_for(const Tensors& tensors, const IndexedBase* base);

}  // namespace shoestring
