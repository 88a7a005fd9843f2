#include "kernels/members.h"

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "base/bytes.h"
#include "base/dtype.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/members.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/bits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

// A shift that is known at compile time keeps vector lanes as narrow as the words.
template <class Word, int kMantissaBits>
void take_fields(const void* values, size_t count, uint8_t lowest, uint8_t last,
                 uint8_t* HWY_RESTRICT bands) {
  constexpr Word kMagnitude = static_cast<Word>(~Word{0}) >> 1;
  for (size_t i = 0; i < count; ++i) {
    Word field = (load<Word>(values, i) & kMagnitude) >> kMantissaBits;
    if constexpr (sizeof(Word) == 8) field = std::clamp<Word>(field, 896, 1151) - 896;
    const uint8_t exponent = std::max(static_cast<uint8_t>(field), lowest);
    bands[i] = std::min(static_cast<uint8_t>(exponent - lowest), last);
  }
}

void take_any(int mantissa_bits, const void* values, size_t count, uint8_t lowest, uint8_t last,
              uint8_t* bands) {
  auto* take = take_fields<uint64_t, 52>;
  if (mantissa_bits == 23) take = take_fields<uint32_t, 23>;
  if (mantissa_bits == 10) take = take_fields<uint16_t, 10>;
  if (mantissa_bits == 7) take = take_fields<uint16_t, 7>;
  if (mantissa_bits == 3) take = take_fields<uint8_t, 3>;
  if (mantissa_bits == 2) take = take_fields<uint8_t, 2>;
  take(values, count, lowest, last, bands);
}

constexpr size_t kGroup = BandChunk::kGroup;
constexpr size_t kGroups = BandChunk::kMost / kGroup;

template <int kBit>
struct HasBit {
  template <class Vector>
  HWY_INLINE auto operator()(Vector bytes) const {
    // x86 cannot shift bytes, but the top bit of each comes out the same in wider lanes.
    using Lane = std::conditional_t<(hn::MaxLanes(kI8) > 1), uint16_t, uint8_t>;
    const auto lanes = hn::BitCast(hn::Repartition<Lane, decltype(kI8)>(), bytes);
    return hn::BitCast(kI8, hn::ShiftLeft<7 - kBit>(lanes)) < hn::Zero(kI8);
  }
};

// Which values of each group have each pair of low bits in their band, and each pair of high bits.
// A band's members then take one AND, where comparing would take several steps.
class BandFlags {
 public:
  explicit BandFlags(const BandChunk& chunk) : groups(chunk.bands.size() / kGroup) {
    for (size_t group = 0; group < groups; ++group) {
      const uint8_t* bands = &chunk.bands[group * kGroup];
      split(test_bytes(bands, HasBit<0>()), test_bytes(bands, HasBit<1>()), group, low_);
      split(test_bytes(bands, HasBit<2>()), test_bytes(bands, HasBit<3>()), group, high_);
    }
    const size_t padding = chunk.bands.size() - (chunk.end - chunk.first);
    for (size_t pair = 0; pair < 4; ++pair) {
      if (padding > 0) low_[pair][groups - 1] &= UINT64_MAX >> padding;
      for (size_t group = groups; group < kGroups; ++group)
        low_[pair][group] = high_[pair][group] = 0;
    }
  }

  uint64_t of(size_t band, size_t group) const {
    return low_[band % 4][group] & high_[band / 4][group];
  }

  const size_t groups;

 private:
  using ByPair = std::array<std::array<uint64_t, kGroups>, 4>;

  static HWY_INLINE void split(uint64_t lower, uint64_t upper, size_t group, ByPair& flags) {
    flags[0][group] = ~lower & ~upper;
    flags[1][group] = lower & ~upper;
    flags[2][group] = ~lower & upper;
    flags[3][group] = lower & upper;
  }

  ByPair low_;
  ByPair high_;
};

// For each group of a chunk, the number of a band's members before it. Counting first, with no
// branch, is far quicker than stopping at each member that is sought.
struct MemberCounts {
  MemberCounts(const BandFlags& flags, size_t band) {
    size_t seen = 0;
    for (size_t first = 0; first < kGroups; first += 16) {
      coarse[first / 16] = static_cast<int16_t>(seen);
      HWY_UNROLL(16)
      for (size_t i = 0; i < 16; ++i) {
        before[first + i] = static_cast<int16_t>(seen);
        seen += hwy::PopCount(flags.of(band, first + i));
      }
    }
    total = static_cast<uint32_t>(seen);
  }

  alignas(32) std::array<int16_t, kGroups> before;
  std::array<int16_t, kGroups / 16> coarse;  // every 16th of those
  uint32_t total;
};

// The last of 16 ascending counts that is not above `rank`.
HWY_INLINE size_t find_last(const int16_t* counts, uint32_t rank) {
  const hn::CappedTag<int16_t, 16> i16;
  const auto sought = hn::Set(i16, static_cast<int16_t>(rank));
  size_t last = 15;
  for (size_t lane = 0; lane < 16; lane += hn::Lanes(i16))
    last -= hn::CountTrue(i16, hn::LoadU(i16, counts + lane) > sought);
  return last;
}

void rank_pending(const BandChunk& chunk, std::span<Members> all) {
  const BandFlags flags(chunk);
  const uint32_t first = chunk.first;
  const uint32_t end = chunk.end;
  for (Members& members : all) {
    auto [band, pending, seen] = members;
    if (pending.empty()) continue;
    const MemberCounts counts(flags, band);
    for (; !pending.empty() && pending[0] < end; pending = pending.subspan(1)) {
      const size_t group = (pending[0] - first) / kGroup;
      const uint64_t below = (uint64_t{1} << ((pending[0] - first) % kGroup)) - 1;
      pending[0] = seen + static_cast<uint32_t>(counts.before[group]) +
                   static_cast<uint32_t>(hwy::PopCount(flags.of(band, group) & below));
    }
    members = {band, pending, seen + counts.total};
  }
}

size_t place_pending(const BandChunk& chunk, std::span<Members> all, uint32_t* places) {
  static_assert(kGroups == size_t{16} * 16);
  const BandFlags flags(chunk);
  std::array<uint64_t, kGroups> found{};
  for (Members& members : all) {
    auto [band, pending, seen] = members;
    if (pending.empty()) continue;
    const MemberCounts counts(flags, band);
    for (; !pending.empty() && pending[0] - seen < counts.total; pending = pending.subspan(1)) {
      const uint32_t rank = pending[0] - seen;
      size_t group = 16 * find_last(counts.coarse.data(), rank);
      group += find_last(&counts.before[group], rank);
      const uint32_t within = rank - static_cast<uint32_t>(counts.before[group]);
      found[group] |= uint64_t{1} << find_bit(flags.of(band, group), within);
    }
    members = {band, pending, seen + counts.total};
  }
  size_t count = 0;
  for (uint32_t group = 0, first = chunk.first; group < flags.groups; ++group, first += kGroup)
    count += list_bits(found[group], first, places + count);
  return count;
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(take_any);
HWY_EXPORT(rank_pending);
HWY_EXPORT(place_pending);

void take_bands(DType dtype, const void* values, size_t count, uint8_t lowest, uint8_t last,
                uint8_t* bands) {
  const int mantissa_bits = traits(dtype).format.mantissa_bits;
  HWY_DYNAMIC_DISPATCH(take_any)(mantissa_bits, values, count, lowest, last, bands);
}

void rank_members(const BandChunk& chunk, std::span<Members> all) {
  HWY_DYNAMIC_DISPATCH(rank_pending)(chunk, all);
}

size_t place_members(const BandChunk& chunk, std::span<Members> all, uint32_t* places) {
  return HWY_DYNAMIC_DISPATCH(place_pending)(chunk, all, places);
}

void scalar::rank_members(const BandChunk& chunk, std::span<Members> all) {
  for (uint32_t place = chunk.first; place < chunk.end; ++place) {
    for (auto& [band, pending, seen] : all) {
      if (band != chunk.bands[place - chunk.first] || pending.empty()) continue;
      const uint32_t rank = seen++;
      if (pending[0] == place) std::exchange(pending, pending.subspan(1))[0] = rank;
    }
  }
}

size_t scalar::place_members(const BandChunk& chunk, std::span<Members> all, uint32_t* places) {
  size_t count = 0;
  for (uint32_t place = chunk.first; place < chunk.end; ++place) {
    for (auto& [band, pending, seen] : all) {
      if (band != chunk.bands[place - chunk.first] || pending.empty()) continue;
      if (pending[0] != seen++) continue;
      places[count++] = place;
      pending = pending.subspan(1);
    }
  }
  return count;
}

}  // namespace shoestring
#endif
