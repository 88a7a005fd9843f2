#include "base/hash.h"

#include <random>

#include "base/hash_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shoestring {

namespace {

bool has_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2");
#else
  return false;
#endif
}

}  // namespace

uint64_t hash(ByteSpan data) {
  return has_avx2() ? avx2::hash(data.data(), data.size()) : XXH3_64bits(data.data(), data.size());
}

size_t NameHash::operator()(std::string_view name) const {
  static const uint64_t seed = [] {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>()(device);
  }();
  return XXH3_64bits_withSeed(name.data(), name.size(), seed);
}

struct Hasher::State : XXH3_state_t {};

Hasher::Hasher() : state_(std::make_unique<State>()) { XXH3_64bits_reset(state_.get()); }
Hasher::~Hasher() = default;

void Hasher::add(const void* data, size_t nbytes) {
  if (has_avx2()) {
    avx2::add_to_hash(state_.get(), data, nbytes);
  } else {
    XXH3_64bits_update(state_.get(), data, nbytes);
  }
}

uint64_t Hasher::digest() const { return XXH3_64bits_digest(state_.get()); }

}  // namespace shoestring
