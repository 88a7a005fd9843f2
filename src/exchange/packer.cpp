#include "exchange/packer.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "base/dtype.h"
#include "base/parallel.h"
#include "base/text.h"
#include "exchange/cap.h"
#include "exchange/finite.h"
#include "exchange/named.h"
#include "exchange/snr.h"
#include "exchange/survey.h"
#include "exchange/ties.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

void refuse_nonfinite(const Draft& draft) {
  if (draft.update.finite) return;
  UpdateReader reader(draft.update);
  for (size_t index = 0; index < draft.tiling.size(); ++index) {
    draft.tiling[index].for_each_run([&](const Run& run) {
      reader.read(run);
      check_finite(draft.entry.tensor.name, draft.update.reference.dtype, reader.values,
                   reader.base, run.count, /*strict=*/false);
    });
  }
}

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

[[noreturn]] void throw_too_small(uint64_t cap, uint64_t minimum, const Header& header,
                                  Drafts drafts) {
  std::string message = "a cap of " + std::to_string(cap) + " bytes is too small: ";
  const auto cost = [](const Draft* draft) { return cost_of(*draft); };
  const auto largest = std::ranges::max_element(drafts, {}, cost);
  if (header.manifest.size() * 2 > minimum) {
    message += "the checkpoint's metadata and other files take " +
               std::to_string(header.manifest.size()) + " bytes";
  } else if (largest != drafts.end() && cost(*largest) * 4 > minimum) {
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

std::optional<uint64_t> cap_of(const PackOptions& options, const Tensors& tensors) {
  if (!options.ratio && !options.bits) return options.max_bytes;
  double nbytes = 0;
  double elements = 0;
  for (const Tensor& tensor : tensors.items) {
    nbytes += static_cast<double>(tensor.nbytes());
    elements += static_cast<double>(stored_part(tensor).size());
  }
  const double cap = options.ratio ? nbytes / *options.ratio : elements * *options.bits / 8;
  return static_cast<uint64_t>(std::min(cap, 0x1p62));
}

Packer::Packer(const Tensors& tensors, const Base* base, const PackOptions& options,
               std::span<const Residual* const> residuals, Strangers strangers)
    : options_(options),
      cap_(cap_of(options, tensors)),
      header_{.is_list = tensors.is_list},
      drafts_(draft_all(tensors, base, options.roles, options.policy, strangers)),
      owners_(owners_of(drafts_)) {
  const bool has_budget = count_budgets(options) != 0;
  const bool has_feedback = !residuals.empty();
  if (base) header_.base = base->id();
  for (Draft& draft : drafts_) {
    const Residual* residual = has_feedback ? residuals[all_.size()] : nullptr;
    if (residual != nullptr && has_residual(draft.entry))
      draft.update.residual = residual->values();
    draft.was_signed = residual != nullptr && residual->is_signed;
    draft.update.is_checked = !has_budget;
    all_.push_back(&draft);
  }
  // A small model packs in a millisecond or two either way, and its bytes count the most.
  const bool hurried = values_in(all_) >= kLargeValues;
  for (Draft& draft : drafts_) draft.update.hurried = hurried;
  const Purpose otherwise = has_feedback ? Purpose::kFeedback : Purpose::kPlain;
  survey(all_, has_budget ? Purpose::kBudget : otherwise, options.threads);
  for (size_t i = 0; i < drafts_.size(); ++i) {
    Draft& draft = drafts_[i];
    if (has_feedback) refuse_nonfinite(draft);
    if (draft.update.finite || draft.recipe.is_raw_whole() || draft.entry.tensor.positions)
      continue;
    draft.recipe = parse_recipe("lossless");
    owners_[i] = i;
  }
  tie_equal_drafts(all_);
}

void Packer::code(Drafts drafts) {
  std::vector<Draft*> exact;
  std::vector<Draft*> negotiable;
  for (Draft* draft : drafts) {
    if (!draft->changed || draft->entry.tied_to || draft->recipe.is_named()) continue;
    (count_budgets(options_) != 0 && draft->is_negotiable() ? negotiable : exact).push_back(draft);
  }
  code_exactly(exact, options_.threads);

  if (cap_) {
    const uint64_t minimum = packet_size(header_, entries());
    if (minimum > *cap_) throw_too_small(*cap_, minimum, header_, all_);
    fit_cap(negotiable, std::min(*cap_ - minimum, uint64_t{1} << 62), options_.effort,
            options_.threads);
    if (packet_size(header_, entries()) > *cap_) throw std::logic_error("a packet outgrew its cap");
  } else if (options_.snr) {
    fit_snr(negotiable, *options_.snr, options_.effort, options_.threads);
  }
}

ByteSpan Packer::write(const Extras& extras, const PacketAllocator& allocate) {
  header_.extras = extras;
  const NamedDrafts named(all_, owners_, options_.threads);
  code(all_);
  return write_packet(header_, entries(), allocate, [&](auto rooms) { named.write(rooms); });
}

void Packer::stream(const Extras& extras, ByteSpan manifest, const PacketWriter& write) {
  // Small tensors are coded together, so that threads can share them.
  constexpr uint64_t kBatchBytes = 32 << 20;
  header_.extras = extras;
  header_.manifest = manifest;
  const NamedDrafts named(all_, owners_, options_.threads);
  size_t coded = 0;
  if (count_budgets(options_) != 0) {
    code(all_);
    coded = all_.size();
  }
  const auto prepare = [&](size_t index) {
    if (index < coded) return;
    for (uint64_t nbytes = 0; coded < all_.size() && nbytes < kBatchBytes; ++coded) {
      nbytes += all_[coded]->entry.tensor.nbytes();
    }
    code(Drafts(all_).subspan(index, coded - index));
  };
  stream_packet(header_, entries(), write, prepare,
                [&](size_t index, uint8_t* room) { named.write(index, room, options_.threads); });
}

PacketAllocator resizing(Bytes& bytes) {
  return [&bytes](size_t nbytes) {
    bytes.resize(nbytes);
    return std::span(bytes);
  };
}

}  // namespace shoestring
