#include "stream/feedback.h"

#include <utility>

#include "decode/finite.h"

namespace shoestring {
namespace {

// Also drops the residuals of the jobs that must have none.
std::vector<TensorJob> attach(std::vector<TensorJob> jobs, std::span<Residual*> residuals) {
  for (size_t i = 0; i < jobs.size(); ++i) {
    TensorJob& job = jobs[i];
    Residual*& residual = residuals[i];
    job.has_feedback = true;
    if (residual == nullptr || residual->is_in_place()) continue;
    job.was_signed = residual->is_signed;
    if (has_residual(job.entry)) {
      job.update.residual = residual->values();
    } else {
      residual = nullptr;
    }
  }
  return jobs;
}

void refuse_nonfinite(const TensorJob& job) {
  if (job.survey.is_finite) return;
  UpdateReader reader(job.update);
  for (size_t index = 0; index < job.tiling.size(); ++index) {
    job.tiling[index].for_each_run([&](const Run& run) {
      reader.read(run);
      check_finite(job.entry.tensor.name, job.update.reference.dtype, reader.values, reader.base,
                   run.count, /*strict=*/false);
    });
  }
}

}  // namespace

Feedback::Feedback(std::vector<TensorJob> jobs, std::vector<Residual*> residuals, Header header,
                   std::optional<uint64_t> cap, const PackOptions& options)
    : residuals_(std::move(residuals)),
      packer_(attach(std::move(jobs), residuals_), std::move(header), cap, options) {
  for (const TensorJob& job : packer_.jobs()) refuse_nonfinite(job);
}

void Feedback::reserve(const Decoder& decoder) {
  decoder_ = &decoder;
  // A residual is changed in its own memory, so it needs a copy unless all who hold that memory are
  // tied to it in this packet too.
  std::vector<size_t> holders(residuals_.size(), 1);
  for (size_t i = 0; i < residuals_.size(); ++i) {
    const Residual* source = source_of(i);
    if (source != nullptr && source->bytes().data() == residuals_[i]->bytes().data())
      ++holders[decoder.entries()[i].source];
  }
  for (size_t i = 0; i < residuals_.size(); ++i) {
    if (must_update(i) && residuals_[i]->holders() != holders[i])
      copies_.emplace(i, residuals_[i]->copy());
  }
}

void Feedback::update_residuals(Commit& commit, std::span<const CodedTile> tiles,
                                const TileObserver& observer) {
  const std::span<const TensorJob> jobs = packer_.jobs();
  for (size_t i = 0; i < residuals_.size(); ++i) {
    Residual* residual = residuals_[i];
    if (residual == nullptr) continue;
    if (jobs[i].survey.is_finite) residual->is_signed = !jobs[i].entry.nonnegative;
    if (const auto copy = copies_.extract(i)) residual->share(copy.mapped());
    if (const Residual* source = source_of(i)) residual->share(*source);
  }
  commit.for_each(tiles.size(), threads_for(values_in(tiles), decoder_->threads()), [&](size_t i) {
    const CodedTile& coded = tiles[i];
    const bool is_wanted = observer.wants && observer.wants(i);
    if (!is_wanted && !must_update(coded.entry)) return;
    const DecodedTile decoded = coded.decode();
    if (is_wanted) observer.take(i, decoded);
    // This cannot be done twice, so it comes last, and allocates nothing.
    if (must_update(coded.entry))
      residuals_[coded.entry]->add_unsent(jobs[coded.entry].update.values, decoded, coded.tile);
  });
}

const Residual* Feedback::source_of(size_t entry) const {
  const ReadEntry& read = decoder_->entries()[entry];
  const bool may_share = residuals_[entry] != nullptr && !residuals_[entry]->is_in_place();
  return may_share && read.tied_to ? residuals_[read.source] : nullptr;
}

bool Feedback::must_update(size_t entry) const {
  return residuals_[entry] != nullptr && source_of(entry) == nullptr &&
         (residuals_[entry]->is_open() || is_lossy(decoder_->entries()[entry]));
}

}  // namespace shoestring
