#include "kernels/rans.h"

#include <algorithm>
#include <cstring>

#include "base/bytes.h"
#include "base/memory.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rans.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

#ifndef SHOESTRING_RANS_ONCE
#define SHOESTRING_RANS_ONCE
namespace shoestring {
namespace {

using States = std::array<int32_t, kRansStates>;

// A state that reaches frequency << kSpillShift gives up a word before it takes the symbol.
constexpr int kSpillShift = 31 - kRansBits;

// Both coders work in rounds of one symbol for each state. `round` is their scalar twin, and also
// codes the last round, which may be short.
struct Encoder {
  Encoder(std::span<const Frequencies> tables, const uint8_t* contexts, const uint8_t* symbols,
          size_t count)
      : contexts(contexts),
        symbols(symbols),
        entries(allocate<int32_t>(tables.size() * 256)),
        words(allocate<uint16_t>(count + 8)) {
    states.fill(kRansFloor);
    int32_t* entry = entries.get();
    for (const Frequencies& table : tables) {
      int32_t start = 0;
      for (const uint16_t frequency : table) {
        *entry++ = (start << 16) | frequency;
        start += frequency;
      }
    }
  }

  void round(size_t first, size_t count) {
    for (size_t lane = 0; lane < count; ++lane) {
      const int32_t entry = entries[(contexts[first + lane] << 8) | symbols[first + lane]];
      const int32_t frequency = entry & 0xFFFF;
      int32_t& state = states[lane];
      if (state >> kSpillShift >= frequency) {
        words[word_count++] = static_cast<uint16_t>(state);
        state >>= 16;
      }
      state = ((state / frequency) << kRansBits) + (state % frequency) + (entry >> 16);
    }
  }

  Bytes finish() const {
    Bytes stream((2 * word_count) + sizeof(States));
    std::memcpy(stream.data(), words.get(), 2 * word_count);
    store(states, stream.data() + (2 * word_count));
    return stream;
  }

  const uint8_t* contexts;
  const uint8_t* symbols;
  Buffer<int32_t> entries;  // by context and symbol: start << 16 | frequency
  Buffer<uint16_t> words;
  size_t word_count = 0;
  States states{};
};

[[noreturn]] void throw_bad_stream() { throw_malformed("an rANS stream does not add up"); }

struct Decoder {
  Decoder(std::span<const Frequencies> tables, const uint8_t* contexts, ByteSpan stream,
          uint8_t* symbols)
      : contexts(contexts),
        symbols(symbols),
        slots(allocate<int32_t>(tables.size() * kRansTotal)),
        words(stream.data()) {
    if (stream.size() < sizeof(States) || stream.size() % 2 != 0) throw_bad_stream();
    word_count = (stream.size() - sizeof(States)) / 2;
    states = load<States>(words + (2 * word_count));
    if (std::ranges::min(states) < kRansFloor) throw_bad_stream();

    int32_t* slot = slots.get();
    for (const Frequencies& table : tables) {
      const int32_t* end = slot + kRansTotal;
      for (int32_t symbol = 0; slot != end; ++symbol) {
        const int32_t frequency = table[static_cast<size_t>(symbol)];
        const int32_t first = ((frequency - 1) << 20) | symbol;
        for (int32_t rank = 0; rank < frequency; ++rank) *slot++ = first | (rank << 8);
      }
    }
  }

  void round(size_t first, size_t count) {
    for (size_t lane = count; lane-- > 0;) {
      int32_t& state = states[lane];
      const int32_t slot = slots[(contexts[first + lane] << kRansBits) | (state % kRansTotal)];
      const int32_t frequency = ((slot >> 20) & 0xFFF) + 1;
      symbols[first + lane] = static_cast<uint8_t>(slot);
      state = (frequency * (state >> kRansBits)) + ((slot >> 8) & 0xFFF);
      if (state < kRansFloor) {
        if (word_count == 0) throw_bad_stream();
        state = (state << 16) | load<uint16_t>(words, --word_count);
      }
    }
  }

  void finish() const {
    if (word_count != 0 || std::ranges::max(states) != kRansFloor) throw_bad_stream();
  }

  const uint8_t* contexts;
  uint8_t* symbols;
  // By context and the state's low bits: frequency - 1 << 20 | rank within the symbol << 8 | symbol
  Buffer<int32_t> slots;
  const uint8_t* words;
  size_t word_count = 0;
  States states{};
};

}  // namespace
}  // namespace shoestring
#endif

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

// Takes one symbol into each of a vector's states.
HWY_INLINE VecI32 encode_lanes(VecI32 state, VecI32 entry, uint16_t* HWY_RESTRICT& words) {
  const auto low_half = hn::Set(kI32, 0xFFFF);
  const auto frequency = entry & low_half;
  const auto keeps = hn::ShiftRight<kSpillShift>(state) < frequency;
  const size_t spills = bits_of(keeps) ^ ((1U << kLanes) - 1);
  store_words(collect(state & low_half, spills), words);
  words += hwy::PopCount(spills);
  state = hn::IfThenElse(keeps, state, hn::ShiftRight<16>(state));

  // The quotient is below 2^19, so in float it is off by less than 1/8. Adding 2^23 rounds it to
  // the right integer or the next one, and a negative remainder tells which.
  const auto inverse = hn::Set(kF32, 1) / hn::ConvertTo(kF32, frequency);
  const auto magic = hn::Set(kF32, 0x1p23F);
  const auto rounded = (hn::ConvertTo(kF32, state) * inverse) + magic;
  const auto quotient = hn::BitCast(kI32, rounded) - hn::BitCast(kI32, magic);
  const auto too_high = hn::ShiftRight<31>(state - (quotient * frequency));

  // The new state is the quotient * kRansTotal + the remainder + the symbol's start.
  const auto spare = hn::Set(kI32, kRansTotal) - frequency;
  return (state + hn::ShiftRight<16>(entry) + (quotient * spare)) - (too_high & spare);
}

void encode_rounds(Encoder& coder, size_t rounds) {
  const uint8_t* HWY_RESTRICT contexts = coder.contexts;
  const uint8_t* HWY_RESTRICT symbols = coder.symbols;
  const int32_t* HWY_RESTRICT table = coder.entries.get();
  uint16_t* HWY_RESTRICT words = coder.words.get() + coder.word_count;
  constexpr size_t kVectors = kRansStates / kLanes;
  VecI32 states[kVectors];
  for (size_t i = 0; i < kVectors; ++i) states[i] = hn::LoadU(kI32, &coder.states[i * kLanes]);

  // Entries do not depend on the states, so plain loads fetch them ahead, faster than gathers.
  constexpr size_t kAhead = 16 * kRansStates;
  std::array<uint16_t, kAhead> keys;
  alignas(32) std::array<int32_t, kAhead> entries;
  for (size_t first = rounds * kRansStates; first > 0;) {
    const size_t count = std::min(first, kAhead);
    first -= count;
    for (size_t i = 0; i < count; ++i) {
      keys[i] = static_cast<uint16_t>((contexts[first + i] << 8) | symbols[first + i]);
    }
    volatile int32_t* entry = entries.data();  // or the compiler makes gathers of them
    HWY_UNROLL(8)
    for (size_t i = 0; i < count; ++i) entry[i] = table[keys[i]];
    for (size_t round = count / kRansStates; round-- > 0;) {
      HWY_UNROLL(4)
      for (size_t i = 0; i < kVectors; ++i) {
        const auto entry = hn::Load(kI32, &entries[(round * kRansStates) + (i * kLanes)]);
        states[i] = encode_lanes(states[i], entry, words);
      }
    }
  }
  for (size_t i = 0; i < kVectors; ++i) hn::StoreU(states[i], kI32, &coder.states[i * kLanes]);
  coder.word_count = static_cast<size_t>(words - coder.words.get());
}

void decode_rounds(Decoder& coder, size_t rounds) {
  const uint8_t* HWY_RESTRICT contexts = coder.contexts;
  const int32_t* HWY_RESTRICT slots = coder.slots.get();
  const uint8_t* HWY_RESTRICT stream = coder.words;
  uint8_t* HWY_RESTRICT symbols = coder.symbols;
  size_t word_count = coder.word_count;
  const auto twelve_bits = hn::Set(kI32, 0xFFF);
  alignas(32) States states = coder.states;

  for (size_t round = 0; round < rounds; ++round) {
    HWY_UNROLL(4)
    for (size_t done = 0; done < kRansStates; done += kLanes) {
      const size_t lane = kRansStates - kLanes - done;
      const size_t i = (round * kRansStates) + lane;
      auto state = hn::Load(kI32, &states[lane]);
      const auto slot = hn::GatherIndex(
          kI32, slots, hn::ShiftLeft<kRansBits>(load_words(contexts + i)) | (state & twelve_bits));
      store_words(slot & hn::Set(kI32, 0xFF), symbols + i);
      const auto quotient = hn::ShiftRight<kRansBits>(state);
      state =
          (shift_down<20>(slot) * quotient) + (quotient + (hn::ShiftRight<8>(slot) & twelve_bits));

      const auto hungry = state < hn::Set(kI32, kRansFloor);
      const size_t mask = bits_of(hungry);
      const size_t wanted = hwy::PopCount(mask);
      if (HWY_UNLIKELY(wanted > word_count)) throw_bad_stream();
      word_count -= wanted;
      // The states follow the words, so a whole vector can always be loaded.
      std::array<uint16_t, kLanes> words;
      std::memcpy(words.data(), stream + (2 * word_count), sizeof(words));
      const auto dealt = deal(load_words(words.data()), mask);
      hn::Store(hn::IfThenElse(hungry, hn::ShiftLeft<16>(state) | dealt, state), kI32,
                &states[lane]);
    }
  }
  coder.states = states;
  coder.word_count = word_count;
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(encode_rounds);
HWY_EXPORT(decode_rounds);

Bytes rans_encode(std::span<const Frequencies> tables, const uint8_t* contexts,
                  const uint8_t* symbols, size_t count) {
  Encoder coder(tables, contexts, symbols, count);
  coder.round(count - (count % kRansStates), count % kRansStates);
  HWY_DYNAMIC_DISPATCH(encode_rounds)(coder, count / kRansStates);
  return coder.finish();
}

void rans_decode(std::span<const Frequencies> tables, const uint8_t* contexts, ByteSpan stream,
                 size_t count, uint8_t* symbols) {
  Decoder coder(tables, contexts, stream, symbols);
  HWY_DYNAMIC_DISPATCH(decode_rounds)(coder, count / kRansStates);
  coder.round(count - (count % kRansStates), count % kRansStates);
  coder.finish();
}

Bytes scalar::rans_encode(std::span<const Frequencies> tables, const uint8_t* contexts,
                          const uint8_t* symbols, size_t count) {
  Encoder coder(tables, contexts, symbols, count);
  for (size_t round = divide_up(count, kRansStates); round-- > 0;) {
    coder.round(round * kRansStates, std::min(kRansStates, count - (round * kRansStates)));
  }
  return coder.finish();
}

void scalar::rans_decode(std::span<const Frequencies> tables, const uint8_t* contexts,
                         ByteSpan stream, size_t count, uint8_t* symbols) {
  Decoder coder(tables, contexts, stream, symbols);
  for (size_t first = 0; first < count; first += kRansStates) {
    coder.round(first, std::min(kRansStates, count - first));
  }
  coder.finish();
}

}  // namespace shoestring
#endif
