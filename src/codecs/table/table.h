// Every codec that a packet may use.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "codecs/codec.h"

namespace shoestring {

std::span<const CodecRow> codec_table();

// Throws Unsupported if the table has no such id.
const CodecRow& find_codec(uint64_t id);
inline const CodecRow& find_codec(CodecId id) { return find_codec(static_cast<uint64_t>(id)); }

// The name is one of the table's.
const CodecRow& find_codec(std::string_view name);

}  // namespace shoestring
