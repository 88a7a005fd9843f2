#include "codecs/classes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/prefix_code.h"

namespace shoestring {
namespace {

// Lines with no level at all score this far below the rest, to keep out of their contexts.
constexpr int kEmptyDistance = 16;

// Lines that are candidates for one class.
struct Group {
  double lines = 0;
  double sum = 0;
};

// Lines are first binned by their sum in half octaves. Bin 0 holds the empty ones.
constexpr size_t kBins = 65;
size_t bin_of(uint64_t sum) { return static_cast<size_t>(std::bit_width(sum * sum)); }

// The bits that a class costs: naming it for each of its lines, and their values.
double class_bits(Group group, double all_lines, const LineBits& line_bits) {
  constexpr double kBitsPerClass = 24;
  return kBitsPerClass +
         (group.lines * (std::log2(all_lines / group.lines) + line_bits(group.sum / group.lines)));
}

// Joins neighbouring bins into the cheapest classes, and returns each class's first bin.
std::vector<size_t> join_bins(std::span<const Group> bins, double all_lines,
                              const LineBits& line_bits) {
  std::vector<double> cheapest(bins.size() + 1, std::numeric_limits<double>::infinity());
  std::vector<size_t> start(bins.size() + 1);
  cheapest[0] = 0;
  for (size_t end = 1; end <= bins.size(); ++end) {
    Group joined;
    for (size_t first = end; first-- > 0;) {
      joined = {joined.lines + bins[first].lines, joined.sum + bins[first].sum};
      const double bits = cheapest[first] + class_bits(joined, all_lines, line_bits);
      if (bits < cheapest[end]) {
        cheapest[end] = bits;
        start[end] = first;
      }
    }
  }
  std::vector<size_t> firsts;
  for (size_t end = bins.size(); end > 0; end = start[end]) firsts.push_back(start[end]);
  std::ranges::reverse(firsts);
  // Of too many classes, every other one joins the one below.
  for (size_t i = 2; firsts.size() > kMaxClasses; i = i + 1 < firsts.size() ? i + 1 : 2) {
    firsts.erase(firsts.begin() + static_cast<ptrdiff_t>(i));
  }
  return firsts;
}

// Codes each line's class by halving the range of classes. Neighbouring lines tend to be alike, so
// a decision's model depends on which sides of the split the two lines before lie.
class LineModel {
 public:
  explicit LineModel(size_t classes) : classes_(classes) {}

  // `decide(model, split)` codes whether the class is `split` or above, and returns that.
  template <class Decide>
  uint8_t code(const Decide& decide) {
    size_t low = 0;
    for (size_t high = classes_; high - low > 1;) {
      const size_t split = (low + high) / 2;
      const size_t above = (last_ >= split ? 1U : 0U) + (before_last_ >= split ? 1U : 0U);
      (decide(models_[split][above], split) ? low : high) = split;
    }
    before_last_ = std::exchange(last_, low);
    return static_cast<uint8_t>(low);
  }

 private:
  size_t classes_;
  size_t last_ = 0;
  size_t before_last_ = 0;
  std::array<std::array<BitModel, 3>, kMaxClasses> models_{};
};

}  // namespace

Classes choose_classes(std::span<const uint32_t> sums, const LineBits& line_bits) {
  Classes classes{{}, std::vector<uint8_t>(sums.size())};
  std::array<Group, kBins> all_bins{};
  for (size_t line = 0; line < sums.size(); ++line) {
    const size_t bin = bin_of(sums[line]);
    classes.of_line[line] = static_cast<uint8_t>(bin);
    all_bins[bin].lines += 1;
    all_bins[bin].sum += sums[line];
  }
  std::vector<Group> bins;
  for (const Group& bin : all_bins) {
    if (bin.lines > 0) bins.push_back(bin);
  }
  const std::vector<size_t> firsts = join_bins(bins, static_cast<double>(sums.size()), line_bits);

  std::array<uint8_t, kBins> class_of_bin{};
  std::vector<Group> groups;
  for (size_t bin = 0, used = 0; bin < kBins; ++bin) {
    if (all_bins[bin].lines == 0) continue;
    if (std::ranges::binary_search(firsts, used++)) groups.emplace_back();
    groups.back().lines += all_bins[bin].lines;
    groups.back().sum += all_bins[bin].sum;
    class_of_bin[bin] = static_cast<uint8_t>(groups.size() - 1);
  }
  for (uint8_t& line : classes.of_line) line = class_of_bin[line];

  const auto half_octaves = [&](size_t i) {
    return 2 * std::log2(groups[i].sum / groups[i].lines);
  };
  const double origin = groups[0].sum == 0 ? half_octaves(1) - kEmptyDistance : half_octaves(0);
  for (size_t i = 0; i < groups.size(); ++i) {
    const double score = i == 0 ? 0 : half_octaves(i) - origin;
    classes.scores.push_back(std::min(static_cast<int>(std::lround(score)), kMaxScore));
  }
  return classes;
}

void write_classes(RangeEncoder& out, const Classes& classes, bool adaptive) {
  out.number(classes.scores.size() - 1);
  NumberModel rises;
  for (size_t i = 1; i < classes.scores.size(); ++i) {
    out.number(rises, static_cast<uint64_t>(classes.scores[i] - classes.scores[i - 1]));
  }
  if (classes.scores.size() == 1) return;
  if (!adaptive) {
    write_prefix_code(out, classes.sizes(), classes.of_line);
    return;
  }
  LineModel lines(classes.scores.size());
  for (const uint8_t line : classes.of_line) {
    lines.code([&](BitModel& model, size_t split) {
      out.bit(model, line >= split);
      return line >= split;
    });
  }
}

Classes read_classes(RangeDecoder& in, size_t line_count, bool adaptive) {
  Classes classes{std::vector<int>(in.number(kMaxClasses - 1) + 1),
                  std::vector<uint8_t>(line_count)};
  NumberModel rises;
  for (size_t i = 1; i < classes.scores.size(); ++i) {
    const int below = classes.scores[i - 1];
    classes.scores[i] =
        below + static_cast<int>(in.number(rises, static_cast<size_t>(kMaxScore - below)));
  }
  if (classes.scores.size() == 1) return classes;
  if (!adaptive) {
    read_prefix_code(in, classes.scores.size(), classes.of_line);
    return classes;
  }
  LineModel lines(classes.scores.size());
  for (uint8_t& line : classes.of_line) {
    line = lines.code([&](BitModel& model, size_t /*split*/) { return in.bit(model); });
  }
  return classes;
}

std::vector<uint32_t> Classes::sizes() const {
  std::vector<uint32_t> sizes(scores.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    uint16_t size = 0;
    for (const uint8_t line : of_line)
      size = static_cast<uint16_t>(size + (line == static_cast<uint8_t>(i) ? 1 : 0));
    sizes[i] = size;
  }
  return sizes;
}

}  // namespace shoestring
