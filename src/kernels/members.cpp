#include "kernels/members.h"

#include <algorithm>
#include <array>

#include "base/bytes.h"
#include "base/dtype.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/members.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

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

// A chunk's members, group by group. Counting first, with no branch, is far quicker than stopping
// at each member that is sought.
struct MemberCounts {
  static constexpr size_t kGroups = BandChunk::kMost / BandChunk::kGroup;

  MemberCounts(const BandChunk& chunk, Members& members) {
    const hn::CappedTag<uint8_t, 32> u8;
    const auto band = hn::Set(u8, members.band);
    const uint8_t* HWY_RESTRICT bands = chunk.bands.data();
    const size_t groups = chunk.bands.size() / BandChunk::kGroup;
    uint32_t seen = members.seen;
    HWY_UNROLL(4)
    for (size_t group = 0; group < groups; ++group, bands += BandChunk::kGroup) {
      uint64_t found = 0;
      for (size_t lane = 0; lane < BandChunk::kGroup; lane += hn::Lanes(u8)) {
        std::array<uint8_t, 8> bits{};
        hn::StoreMaskBits(u8, hn::LoadU(u8, bands + lane) == band, bits.data());
        found |= uint64_t{load<uint32_t>(bits.data())} << lane;
      }
      flags[group] = found;
      before[group] = seen;
      seen += static_cast<uint32_t>(hwy::PopCount(found));
    }
    std::fill(before.begin() + static_cast<ptrdiff_t>(groups), before.end(), seen);
    members.seen = seen;
  }

  std::array<uint64_t, kGroups> flags;
  std::array<uint32_t, kGroups> before;
};

// Where the set bit of this rank is.
HWY_INLINE size_t find_bit(uint64_t flags, size_t rank) {
  size_t place = 0;
  HWY_UNROLL(6)
  for (size_t half = 32; half > 0; half /= 2) {
    const size_t below = hwy::PopCount((flags >> place) & ((uint64_t{1} << half) - 1));
    const size_t passes = 0 - static_cast<size_t>(rank >= below);
    rank -= below & passes;
    place += half & passes;
  }
  return place;
}

void rank_pending(const BandChunk& chunk, Members& members) {
  const MemberCounts counts(chunk, members);
  auto pending = members.pending;
  for (; !pending.empty() && pending[0] < chunk.end; pending = pending.subspan(1)) {
    const size_t place = pending[0] - chunk.first;
    const size_t group = place / BandChunk::kGroup;
    const uint64_t earlier =
        counts.flags[group] & ((uint64_t{1} << (place % BandChunk::kGroup)) - 1);
    pending[0] = counts.before[group] + static_cast<uint32_t>(hwy::PopCount(earlier));
  }
  members.pending = pending;
}

// The search and the finding of bits are loops apart, so that several of each run at once.
void place_pending(const BandChunk& chunk, Members& members) {
  const MemberCounts counts(chunk, members);
  size_t count = 0;
  for (uint32_t& rank : members.pending) {
    if (rank >= members.seen) break;
    size_t group = 0;
    HWY_UNROLL(8)
    for (size_t half = MemberCounts::kGroups / 2; half > 0; half /= 2) {
      group += half & (0 - static_cast<size_t>(counts.before[group + half] <= rank));
    }
    rank = static_cast<uint32_t>(group * BandChunk::kGroup) + (rank - counts.before[group]);
    ++count;
  }
  for (uint32_t& rank : members.pending.first(count)) {
    const size_t group = rank / BandChunk::kGroup;
    const size_t bit = find_bit(counts.flags[group], rank % BandChunk::kGroup);
    rank = chunk.first + static_cast<uint32_t>((group * BandChunk::kGroup) + bit);
  }
  members.pending = members.pending.subspan(count);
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

void rank_members(const BandChunk& chunk, Members& members) {
  HWY_DYNAMIC_DISPATCH(rank_pending)(chunk, members);
}

void place_members(const BandChunk& chunk, Members& members) {
  HWY_DYNAMIC_DISPATCH(place_pending)(chunk, members);
}

namespace {

void convert_members(const BandChunk& chunk, Members& members, bool to_ranks) {
  for (uint32_t place = chunk.first; place < chunk.end; ++place) {
    if (chunk.bands[place - chunk.first] != members.band) continue;
    const uint32_t rank = members.seen++;
    if (members.pending.empty() || members.pending[0] != (to_ranks ? place : rank)) continue;
    members.pending[0] = to_ranks ? rank : place;
    members.pending = members.pending.subspan(1);
  }
}

}  // namespace

void scalar::rank_members(const BandChunk& chunk, Members& members) {
  convert_members(chunk, members, true);
}

void scalar::place_members(const BandChunk& chunk, Members& members) {
  convert_members(chunk, members, false);
}

}  // namespace shoestring
#endif
