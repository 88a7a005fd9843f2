#include "exchange/packer.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "base/dtype.h"
#include "base/parallel.h"
#include "base/text.h"
#include "exchange/cap.h"
#include "exchange/named.h"
#include "exchange/snr.h"
#include "exchange/survey.h"
#include "exchange/ties.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

int count_budgets(const PackOptions& options) {
  return static_cast<int>(
      std::ranges::count(std::array{options.max_bytes.has_value(), options.ratio.has_value(),
                                    options.bits.has_value(), options.snr.has_value()},
                         true));
}

std::string why_fixed(const Draft& draft) {
  if (draft.recipe.is_named() && !draft.entry.tensor.positions)
    return "has the recipe " + quote(draft.recipe.text);
  return draft.update.finite ? "must travel exactly"
                             : "must travel exactly, as it or its base holds a NaN or an infinity";
}

[[noreturn]] void throw_too_small(uint64_t cap, uint64_t minimum, Drafts drafts) {
  std::string message = "a cap of " + std::to_string(cap) + " bytes is too small: ";
  const auto cost = [](const Draft* draft) { return cost_of(*draft); };
  const auto largest = std::ranges::max_element(drafts, {}, cost);
  if (largest != drafts.end() && cost(*largest) * 4 > minimum) {
    message += "tensor " + quote((*largest)->entry.tensor.name) + " " + why_fixed(**largest) +
               ", and takes " + std::to_string(cost(*largest)) + " bytes";
  } else if (std::ranges::any_of(drafts, [](const Draft* draft) { return draft->reserved != 0; })) {
    message += "the tensors that the policy does not leave to auto take more";
  } else {
    message += "headers, extras and exact tensors alone take more";
  }
  throw BudgetTooSmall(message + "; allow at least " + std::to_string(minimum) + " bytes", minimum);
}

}  // namespace

void check_options(const PackOptions& options) {
  check_threads(options.threads);
  if (count_budgets(options) > 1) throw Error("give at most one of max_bytes, ratio, bits and snr");
  for (const auto& [name, value] : {std::pair("ratio", options.ratio), {"bits", options.bits}}) {
    if (value && (!std::isfinite(*value) || *value <= 0)) {
      throw Error(std::string(name) + " must be finite and above 0, not " + describe(*value));
    }
  }
  if (options.snr && !std::isfinite(*options.snr)) {
    throw Error("snr must be finite, not " + describe(*options.snr));
  }
}

Packer::Packer(const Tensors& tensors, const std::optional<Base>& base, const PackOptions& options,
               std::span<const Residual* const> residuals)
    : options_(options),
      header_{.is_list = tensors.is_list},
      drafts_(draft_all(tensors, base, options.roles, options.policy)),
      owners_(owners_of(drafts_)) {
  if (base) header_.base = base->id();
  for (Draft& draft : drafts_) {
    const Residual* residual = residuals.empty() ? nullptr : residuals[all_.size()];
    if (residual != nullptr && has_residual(draft.entry))
      draft.update.residual = residual->values();
    draft.was_signed = residual != nullptr && residual->is_signed;
    all_.push_back(&draft);
  }
  // A small model packs in a millisecond or two either way, and its bytes count the most.
  const bool hurried = values_in(all_) >= kLargeValues;
  for (Draft& draft : drafts_) draft.update.hurried = hurried;
  survey(all_, count_budgets(options) != 0, options.threads);
  for (size_t i = 0; i < drafts_.size(); ++i) {
    Draft& draft = drafts_[i];
    if (draft.update.finite || draft.recipe.is_raw_whole() || draft.entry.tensor.positions)
      continue;
    draft.recipe = parse_recipe("lossless");
    owners_[i] = i;
  }
  tie_equal_drafts(all_);
}

std::optional<uint64_t> Packer::cap() const {
  if (!options_.ratio && !options_.bits) return options_.max_bytes;
  double nbytes = 0;
  double elements = 0;
  for (const Draft& draft : drafts_) {
    nbytes += static_cast<double>(draft.entry.tensor.nbytes());
    elements += static_cast<double>(stored_part(draft.entry.tensor).size());
  }
  const double cap = options_.ratio ? nbytes / *options_.ratio : elements * *options_.bits / 8;
  return static_cast<uint64_t>(std::min(cap, 0x1p62));
}

ByteSpan Packer::write(const Extras& extras, const PacketAllocator& allocate) {
  header_.extras = extras;
  const std::vector<CodedEntry*> entries(all_.begin(), all_.end());
  std::vector<Draft*> exact;
  std::vector<Draft*> negotiable;
  for (Draft* draft : all_) {
    if (!draft->changed || draft->entry.tied_to || draft->recipe.is_named()) continue;
    (count_budgets(options_) != 0 && draft->is_negotiable() ? negotiable : exact).push_back(draft);
  }
  const NamedDrafts named(all_, owners_, options_.threads);
  try_codec(exact, CodecId::kLossless, 1, UINT64_MAX, options_.threads);

  if (const std::optional<uint64_t> limit = cap()) {
    const uint64_t minimum = packet_size(header_, entries);
    if (minimum > *limit) throw_too_small(*limit, minimum, all_);
    fit_cap(negotiable, std::min(*limit - minimum, uint64_t{1} << 62), options_.effort,
            options_.threads);
    if (packet_size(header_, entries) > *limit) throw std::logic_error("a packet outgrew its cap");
  } else if (options_.snr) {
    fit_snr(negotiable, *options_.snr, options_.effort, options_.threads);
  }
  return write_packet(header_, entries, allocate, [&](auto rooms) { named.write(rooms); });
}

PacketAllocator resizing(Bytes& bytes) {
  return [&bytes](size_t nbytes) {
    bytes.resize(nbytes);
    return std::span(bytes);
  };
}

}  // namespace shoestring
