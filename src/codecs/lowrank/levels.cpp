#include "codecs/lowrank/levels.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/constant.h"
#include "base/memory.h"
#include "codecs/lowrank/bell.h"
#include "kernels/raw_bits.h"

namespace shoestring {
namespace {

constexpr int kEscapedBits = 16;
constexpr int kMaxShift = 12;

// How levels of one width are coded. Beyond the widest bell, their low bits travel raw.
struct Coding {
  Coding(int width, const Bells& bells)
      : shift(static_cast<uint8_t>(std::clamp((width - kBellWidths + 4) / 4, 0, kMaxShift))),
        bell(static_cast<uint8_t>(std::clamp(width - (4 * shift), 0, kBellWidths - 1))),
        escape(bells.escapes[bell]) {}

  int32_t half() const { return (1 << shift) >> 1; }
  uint8_t symbol(int32_t level) const {
    const uint32_t code = zigzag(static_cast<uint32_t>((level + half()) >> shift));
    return static_cast<uint8_t>(std::min<uint32_t>(code, escape));
  }
  int raw_bits(uint8_t symbol) const { return symbol == escape ? kEscapedBits : shift; }
  uint32_t raw(int32_t level, uint8_t symbol) const {
    return static_cast<uint32_t>(level + half()) & ((1U << raw_bits(symbol)) - 1);
  }
  int16_t level(uint8_t symbol, uint32_t raw) const {
    const uint32_t high = symbol == escape ? 0 : unzigzag<uint32_t>(symbol) << shift;
    return static_cast<int16_t>(high + raw - static_cast<uint32_t>(half()));
  }

  uint8_t shift;
  uint8_t bell;
  uint8_t escape;
};

// The coding of every level, and its bell as the context that the entropy coders take.
class Codings {
 public:
  explicit Codings(const Spread& spread)
      : spread_(spread),
        rank_(spread.components.size()),
        contexts_(allocate<uint8_t>(spread.lines.of_line.size() * rank_)) {
    const Bells& bells = bells_of(spread.shape);
    for (size_t line_class = 0; line_class < spread.lines.scores.size(); ++line_class) {
      for (size_t k = 0; k < rank_; ++k) by_class_.emplace_back(spread.width(line_class, k), bells);
    }
    const auto [narrowest, widest] = std::ranges::minmax(by_class_, {}, &Coding::bell);
    tables_ =
        std::span(bells.frequencies).subspan(narrowest.bell, widest.bell - narrowest.bell + 1U);

    std::vector<uint8_t> contexts(by_class_.size());
    for (size_t i = 0; i < contexts.size(); ++i) contexts[i] = by_class_[i].bell - narrowest.bell;
    uint8_t* next = contexts_.get();
    for (const uint8_t line_class : spread.lines.of_line) {
      next = std::copy_n(&contexts[line_class * rank_], rank_, next);
    }
  }

  const Coding* of_line(size_t line) const {
    return &by_class_[spread_.lines.of_line[line] * rank_];
  }
  std::span<const Frequencies> tables() const { return tables_; }
  const uint8_t* contexts() const { return contexts_.get(); }

 private:
  const Spread& spread_;
  size_t rank_;
  std::vector<Coding> by_class_;
  std::span<const Frequencies> tables_;
  Buffer<uint8_t> contexts_;
};

void write_spread(RangeEncoder& out, const Spread& spread) {
  out.raw(spread.shape, std::bit_width(kBellShapes - 1));
  write_classes(out, spread.lines, /*adaptive=*/true);
  NumberModel changes;
  int last = kUnitWidth - spread.lines.scores.back();
  for (const int score : spread.components) {
    out.signed_number(changes, score - std::exchange(last, score));
  }
}

Spread read_spread(RangeDecoder& in, size_t lines, size_t rank) {
  Spread spread;
  spread.shape = in.raw(std::bit_width(kBellShapes - 1));
  spread.lines = read_classes(in, lines, /*adaptive=*/true);
  NumberModel changes;
  int last = kUnitWidth - spread.lines.scores.back();
  for (size_t k = 0; k < rank; ++k) {
    spread.components.push_back(last += in.signed_number(changes, 2 * kMaxComponentScore));
  }
  return spread;
}

std::array<float, kRansTotal + 1> bits_by_frequency() {
  std::array<float, kRansTotal + 1> bits{};
  for (size_t i = 1; i < bits.size(); ++i) bits[i] = kRansBits - std::log2(static_cast<float>(i));
  return bits;
}

}  // namespace

void fit_bells(Spread& spread, const Factor& levels, bool prefers_speed) {
  const size_t count = levels.lines * levels.rank;
  size_t stride = divide_up(count, prefers_speed ? 512 : 4096);
  while (std::gcd(stride, levels.rank) != 1) ++stride;
  std::vector<std::pair<int, int16_t>> sample;
  for (size_t i = 0; i < count; i += stride) {
    const size_t line = i / levels.rank;
    const size_t k = i % levels.rank;
    sample.emplace_back(spread.width(spread.lines.of_line[line], k), levels[line][k]);
  }
  const auto& bits_of = Constant<bits_by_frequency>::get();
  const auto cost = [&](size_t shape, int shift) {
    const Bells& bells = bells_of(shape);
    float bits = 0;
    for (const auto& [width, level] : sample) {
      const Coding coding(width + shift, bells);
      const uint8_t symbol = coding.symbol(level);
      bits += bits_of[bells.frequencies[coding.bell][symbol]] +
              static_cast<float>(coding.raw_bits(symbol));
    }
    return bits;
  };

  // The heavier a shape's tails, the narrower its middle has to be.
  constexpr int kFarthestShift = 12;
  float least = HUGE_VALF;
  int best_shift = 0;
  int shift = 1;
  for (size_t shape = kBellShapes; shape-- > 0;) {
    float bits = cost(shape, shift);
    for (; shift > -kFarthestShift; --shift) {
      const float narrower = cost(shape, shift - 1);
      if (narrower >= bits) break;
      bits = narrower;
    }
    if (bits >= least) break;
    least = bits;
    best_shift = shift;
    spread.shape = shape;
  }
  for (int& score : spread.components) {
    score = std::clamp(score + best_shift, -kMaxComponentScore, kMaxComponentScore);
  }
}

void write_levels(RangeEncoder& out, const Spread& spread, const Factor& levels,
                  bool prefers_speed) {
  write_spread(out, spread);
  const Codings codings(spread);
  const size_t count = levels.lines * levels.rank;
  const auto symbols = allocate<uint8_t>(count);
  BitWriter raw(count * kEscapedBits);
  uint8_t* next = symbols.get();
  for (size_t line = 0; line < levels.lines; ++line) {
    const Coding* coding = codings.of_line(line);
    for (const int16_t level : std::span(levels[line], levels.rank)) {
      const uint8_t symbol = coding->symbol(level);
      if (const int bits = coding->raw_bits(symbol)) raw.put(coding->raw(level, symbol), bits);
      *next++ = symbol;
      ++coding;
    }
  }
  out.section(raw.finish());

  // rANS is several times faster, but its states take a hundred bytes.
  const bool interleaved = count >= (prefers_speed ? 1 << 13 : 1 << 17);
  out.raw(interleaved ? 1 : 0, 1);
  if (interleaved) {
    out.section(rans_encode(codings.tables(), codings.contexts(), symbols.get(), count));
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    out.symbol(codings.tables()[codings.contexts()[i]], kRansBits, symbols[i]);
  }
}

Factor read_levels(RangeDecoder& in, size_t lines, size_t rank) {
  const Spread spread = read_spread(in, lines, rank);
  const Codings codings(spread);
  const size_t count = lines * rank;
  const auto symbols = allocate<uint8_t>(count);
  BitReader raw(in.section());
  if (in.raw(1) != 0) {
    rans_decode(codings.tables(), codings.contexts(), in.section(), count, symbols.get());
  } else {
    for (size_t i = 0; i < count; ++i) {
      symbols[i] = in.symbol(codings.tables()[codings.contexts()[i]], kRansBits);
    }
  }

  Factor levels(lines, rank);
  const uint8_t* next = symbols.get();
  for (size_t line = 0; line < lines; ++line) {
    const Coding* coding = codings.of_line(line);
    for (int16_t& level : std::span(levels[line], rank)) {
      const int bits = coding->raw_bits(*next);
      level = coding++->level(*next++, bits == 0 ? 0 : raw.get(bits));
    }
  }
  raw.finish();
  return levels;
}

}  // namespace shoestring
