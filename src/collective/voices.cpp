#include "shoestring/voices.h"

#include <algorithm>
#include <cmath>

namespace shoestring {

std::vector<Voice> voices_for(std::span<const Report> reports) {
  constexpr float kFarLarger = 16;
  std::vector<float> sizes;
  for (const Report& report : reports) {
    if (report.size > 0) sizes.push_back(report.size);
  }
  std::ranges::sort(sizes);
  // The lower median, so that one of two ranks can be told from the other.
  const float most = sizes.empty() ? 0 : kFarLarger * sizes[(sizes.size() - 1) / 2];
  std::vector<Voice> voices;
  for (const Report& report : reports) {
    const bool is_wild = !std::isfinite(report.size) || (report.is_sudden && report.size > most);
    voices.push_back({report.weight, !is_wild});
  }
  return voices;
}

float total_weight(std::span<const Voice> voices) {
  float total = 0;
  for (const Voice& voice : voices) total += voice.is_heard ? voice.weight : 0;
  return total;
}

bool SizeHistory::is_sudden(float size) const { return size > 4 * usual; }

void SizeHistory::note(float size) {
  if (size > 0) usual = usual == 0 ? size : usual + ((size - usual) / 8);
}

}  // namespace shoestring
