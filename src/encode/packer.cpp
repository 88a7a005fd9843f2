#include "encode/packer.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "base/dtype.h"
#include "base/overlap.h"
#include "base/parallel.h"
#include "base/text.h"
#include "budget/magnitudes.h"
#include "budget/survey.h"
#include "decode/finite.h"
#include "encode/ties.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

void refuse_nonfinite(const TensorJob& job) {
  if (job.update.finite) return;
  UpdateReader reader(job.update);
  for (size_t index = 0; index < job.tiling.size(); ++index) {
    job.tiling[index].for_each_run([&](const Run& run) {
      reader.read(run);
      check_finite(job.entry.tensor.name, job.update.reference.dtype, reader.values, reader.base,
                   run.count, /*strict=*/false);
    });
  }
}

int count_budgets(const PackOptions& options) {
  return static_cast<int>(
      std::ranges::count(std::array{options.max_bytes.has_value(), options.ratio.has_value(),
                                    options.bits.has_value(), options.snr.has_value()},
                         true));
}

std::string why_fixed(const TensorJob& job) {
  if (job.why_exact) return std::string(job.why_exact) + ", so it must travel exactly";
  if (job.recipe.is_named() && !job.entry.tensor.positions)
    return "has the recipe " + quote(job.recipe.text);
  return job.update.finite ? "must travel exactly"
                           : "must travel exactly, as it or its base holds a NaN or an infinity";
}

}  // namespace

void throw_too_small(uint64_t cap, uint64_t minimum, uint64_t other_bytes, Jobs jobs) {
  std::string message = "a cap of " + std::to_string(cap) + " bytes is too small: ";
  const auto cost = [](const TensorJob* job) { return cost_of(*job); };
  const auto largest = std::ranges::max_element(jobs, {}, cost);
  uint64_t alike = 0;  // the cost of all that are exact for the same reason
  size_t others = 0;
  for (const TensorJob* job : jobs) {
    if (job != *largest && (!job->why_exact || job->why_exact != (*largest)->why_exact)) continue;
    alike += cost(job);
    others += job != *largest ? 1 : 0;
  }
  if (other_bytes * 2 > minimum) {
    message +=
        "the checkpoint's metadata and other files take " + std::to_string(other_bytes) + " bytes";
  } else if (alike * 4 > minimum) {
    message += "tensor " + quote((*largest)->entry.tensor.name) + " " + why_fixed(**largest) +
               (others == 0 ? ", and takes "
                            : ", and with " + std::to_string(others) + " more like it takes ") +
               std::to_string(alike) + " bytes";
  } else if (std::ranges::any_of(jobs, [](const TensorJob* job) {
               return job->recipe.is_named() && job->reserved != 0;
             })) {
    message += "the tensors that the policy does not leave to auto take more";
  } else {
    message += "headers, extras and exact tensors alone take more";
  }
  throw BudgetTooSmall(message + "; allow at least " + std::to_string(minimum) + " bytes", minimum);
}

bool has_budget(const PackOptions& options) { return count_budgets(options) != 0; }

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

std::optional<uint64_t> cap_of(const PackOptions& options, std::span<const Tensor> tensors) {
  if (!options.ratio && !options.bits) return options.max_bytes;
  double nbytes = 0;
  double elements = 0;
  const std::vector<size_t> firsts = find_ties(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (firsts[i] != i) continue;
    nbytes += static_cast<double>(tensors[i].nbytes());
    elements += static_cast<double>(stored_part(tensors[i]).size());
  }
  const double cap = options.ratio ? nbytes / *options.ratio : elements * *options.bits / 8;
  return static_cast<uint64_t>(std::min(cap, 0x1p62));
}

Packer::Packer(const Tensors& tensors, const Base* base, const PackOptions& options,
               std::span<const Residual* const> residuals, MissingFromBase missing)
    : options_(options),
      cap_(cap_of(options, tensors.items)),
      header_(header_for(tensors, base)),
      jobs_(make_jobs(tensors, base, options.roles, options.policy, missing)),
      owners_(owners_of(jobs_)) {
  const bool has_feedback = !residuals.empty();
  for (TensorJob& job : jobs_) {
    const Residual* residual = has_feedback ? residuals[all_.size()] : nullptr;
    if (residual != nullptr && has_residual(job.entry)) job.update.residual = residual->values();
    job.has_feedback = has_feedback;
    job.was_signed = residual != nullptr && residual->is_signed;
    job.update.is_checked = !has_budget(options);
    all_.push_back(&job);
  }
  // A small model packs in a millisecond or two either way, and its bytes count the most.
  const bool prefers_speed = values_in(all_) >= kLargeValues;
  for (TensorJob& job : jobs_) job.update.prefers_speed = prefers_speed;
  const Purpose otherwise = has_feedback ? Purpose::kFeedback : Purpose::kPlain;
  survey(all_, has_budget(options) ? Purpose::kBudget : otherwise, options.threads);
  for (size_t i = 0; i < jobs_.size(); ++i) {
    TensorJob& job = jobs_[i];
    if (has_feedback) refuse_nonfinite(job);
    if (job.update.finite || job.recipe.is_raw_whole() || job.entry.tensor.positions) continue;
    job.recipe = parse_recipe("lossless");
    owners_[i] = i;
  }
  tie_equal_jobs(all_);
}

Packer::Unnamed Packer::unnamed() const {
  Unnamed found;
  for (TensorJob* job : all_) {
    if (!job->changed || job->entry.tied_to || job->recipe.is_named()) continue;
    (has_budget(options_) && job->may_be_lossy() ? found.budgeted : found.exact).push_back(job);
  }
  return found;
}

ByteSpan Packer::write(const Extras& extras, const PacketAllocator& allocate) {
  header_.extras = extras;
  const NamedEncoder named = select_named();
  const auto [exact, budgeted] = unnamed();
  code_exactly(exact, options_.threads);

  if (cap_) {
    const uint64_t bare = packet_size(header_, entries());
    // Logarithms give every entry a byte of features.
    const std::optional<uint64_t> least = fit_cap_with_magnitudes(
        budgeted, std::min(*cap_ - std::min(*cap_, bare), uint64_t{1} << 62), all_.size(),
        options_.effort, options_.threads);
    if (least && *least > bare) throw_too_small_for_magnitudes(*cap_, bare, *least, budgeted);
    if (least || bare > *cap_) throw_too_small(*cap_, bare + least.value_or(0), 0, all_);
    if (packet_size(header_, entries()) > *cap_) throw std::logic_error("a packet outgrew its cap");
  } else if (options_.snr) {
    fit_snr_with_magnitudes(budgeted, *options_.snr, options_.effort, options_.threads);
  }
  return write_packet(header_, entries(), allocate, [&](auto rooms) { named.write(rooms); });
}

std::vector<Tensor> nameable(const Tensors& tensors, const Base* base) {
  std::vector<Tensor> found = tensors.items;
  if (base == nullptr) return found;
  std::vector<bool> is_twin(base->tensors().items.size());
  for (const Tensor& tensor : tensors.items) {
    if (const std::optional<size_t> slot = base->find(tensor.name)) is_twin[*slot] = true;
  }
  for (size_t slot = 0; slot < is_twin.size(); ++slot) {
    if (!is_twin[slot]) found.push_back((*base)[slot]);
  }
  return found;
}

PacketAllocator resizing(Bytes& bytes) {
  return [&bytes](size_t nbytes) {
    bytes.resize(nbytes);
    return std::span(bytes);
  };
}

}  // namespace shoestring
