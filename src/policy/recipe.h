// A selection of a tensor's values, and a codec for them.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "codecs/named/value_codec.h"
#include "codecs/table/table.h"
#include "packet/selection.h"

namespace shoestring {

struct TopK {
  double share = 1;
  bool share_is_dropped = false;  // as CE-FedAvg counts, rather than kept
  bool is_global = false;         // of all tensors of a role that have this recipe
  bool is_for_matrices = false;   // vectors go whole
  bool is_upstream = false;       // indices are coded as CE-FedAvg does

  size_t kept_of(size_t count) const;
  double dropped() const { return share_is_dropped ? share : 1 - share; }
};

struct Recipe {
  std::string text = "auto";
  CodecId codec = CodecId::kAuto;
  Variant variant = Variant::kUsual;

  Selection selection = Selection::kAll;
  TopK top_k{};
  std::string owner{};                         // for kLike
  std::shared_ptr<const Positions> indices{};  // for kIndices, of elements

  const CodecRow& codec_row() const { return find_codec(codec); }
  // Whether it leaves the tensor to the budget.
  bool is_auto() const { return codec_row().has_step; }
  bool is_named() const { return codec_row().has_selection(); }
  bool is_raw_whole() const {
    return is_named() && !codec_row().is_lossy && selection == Selection::kAll;
  }
};

// Throws Error, with the place of the mistake and what could stand there.
Recipe parse_recipe(std::string_view text);

// Throws Error unless they ascend strictly.
void check_ascending(std::span<const uint64_t> indices);

}  // namespace shoestring
