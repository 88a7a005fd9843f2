#include "encode/packer.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "base/text.h"
#include "budget/fixed_codec.h"
#include "budget/magnitudes.h"
#include "budget/survey.h"
#include "encode/ties.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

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

Packer::Packer(const Tensors& tensors, const IndexedBase* base, const PackOptions& options)
    : Packer(make_jobs(tensors, base, options.roles, options.policy), header_for(tensors, base),
             Budget(options).cap(tensors.items), options) {}

Packer::Packer(std::vector<TensorJob> jobs, Header header, std::optional<uint64_t> cap,
               const PackOptions& options)
    : options_(options),
      budget_(options),
      cap_(cap),
      header_(std::move(header)),
      jobs_(std::move(jobs)),
      owners_(owners_of(jobs_)) {
  for (TensorJob& job : jobs_) all_.push_back(&job);
  // A small model packs in a millisecond or two either way, and its bytes count the most.
  const bool prefers_speed = values_in(all_) >= kLargeValues;
  for (TensorJob& job : jobs_) {
    job.update.prefers_speed = prefers_speed;
    job.update.is_checked = !budget_.is_set();
  }
  survey_jobs(all_, budget_.is_set() ? Forecasts::kTaken : Forecasts::kSkipped, options.threads);
  for (size_t i = 0; i < jobs_.size(); ++i) {
    TensorJob& job = jobs_[i];
    if (job.update.finite || job.recipe.is_raw_whole() || job.entry.tensor.positions) continue;
    job.recipe = parse_recipe("lossless");
    owners_[i] = i;
  }
  tie_equal_jobs(all_);
}

Packer::Unnamed Packer::unnamed() const {
  Unnamed found;
  for (TensorJob* job : all_) {
    if (!job->survey.is_changed || job->entry.tied_to || job->recipe.is_named()) continue;
    (budget_.is_set() && job->may_be_lossy() ? found.budgeted : found.exact).push_back(job);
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
  } else if (const std::optional<double> snr = budget_.snr()) {
    fit_snr_with_magnitudes(budgeted, *snr, options_.effort, options_.threads);
  }
  return write_packet(header_, entries(), allocate, [&](auto rooms) { named.write(rooms); });
}

PacketAllocator resizing(Bytes& bytes) {
  return [&bytes](size_t nbytes) {
    bytes.resize(nbytes);
    return std::span(bytes);
  };
}

}  // namespace shoestring
