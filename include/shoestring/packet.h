// Tensors to packets and back, with no state in between.
//
// A `base` is a model that both ends hold: a pointer to tensors, a Base, or nullptr for none. With
// one, only the differences travel.
//
// Tensors meet their base by name (in a list, by position), and may cover just a part of it. A
// receiver may hold the base in another form: with or without the prefixes of DDP and
// torch.compile, with one name for tied tensors or several, or as a saved list.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoestring/base.h"
#include "shoestring/extras.h"
#include "shoestring/options.h"
#include "shoestring/tensor.h"

namespace shoestring {

// Codes `tensors` within the budget. Integers, bools, scalars, extras and any tensor that holds a
// NaN or an infinity travel exactly.
//
// Throws BudgetTooSmall, WrongBase if a tensor has no match in the base, and Error.
Bytes pack(const Tensors& tensors, const BaseRef& base = {}, const PackOptions& options = {},
           const Extras& extras = {});

// Called once with a packet's size; returns that many bytes for it to be written to.
using PacketAllocator = std::function<std::span<uint8_t>(size_t nbytes)>;

// `pack`, into the caller's memory.
void pack_into(const PacketAllocator& allocate, const Tensors& tensors, const BaseRef& base = {},
               const PackOptions& options = {}, const Extras& extras = {});

// The packed tensors in their original order, with the same bits on every CPU. Takes untrusted
// bytes. A packet that was made without a base ignores `base`.
//
// Throws CorruptPacket, WrongBase and Unsupported.
Tensors unpack(ByteSpan packet, const BaseRef& base = {}, const UnpackOptions& options = {});

struct Applied {
  std::vector<std::string> changed;  // by the tensors' names, or in a list their positions
  Tensors extra_state;  // the packet's, which is written in place only where it still fits
};

// Patches `tensors` in place, and so needs them writable. They are the packet's base, or if it has
// none, hold a twin of each of its tensors. If this throws, they are as they were. Tensors may
// share memory, so long as the packet gives it one value.
//
// Throws as `unpack` does. Call it as `shoestring::apply`, or the compiler may find std::apply.
Applied apply(ByteSpan packet, const Tensors& tensors, int threads = 1);

struct EntryInfo {
  // A packet leaves these to its base, so they are unknown if it has one and none was given.
  std::optional<std::string> name;  // in a list, the position
  std::optional<DType> dtype;
  std::optional<Shape> shape;

  Role role = Role::kParameter;
  std::string codec;    // such as "lowrank" or "topk+signsplit8", or "tied" to an earlier entry
  uint64_t nbytes = 0;  // in the packet, the entry's own header included
};

struct PacketInfo {
  uint64_t nbytes = 0;
  std::optional<uint64_t> base_fingerprint;
  Extras extras;
  std::vector<EntryInfo> entries;
  std::optional<uint64_t> result_fingerprint{};  // which only a Publisher's packets record
};

// What a packet holds, without decoding its values. Throws as `unpack` does, but needs no base.
PacketInfo inspect(ByteSpan packet, const BaseRef& base = {}, int threads = 1);

// A hash of names, dtypes, shapes and values. Strides and the order of names do not count. It
// catches accidents, not forgery.
uint64_t fingerprint(const Tensors& tensors, int threads = 1);

}  // namespace shoestring
