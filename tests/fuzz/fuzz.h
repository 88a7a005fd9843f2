// What the fuzzers share. Each of the other files defines `fuzz` for one parser.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "shoestring/shoestring.h"

namespace shoestring {

// May throw Error, as any refusal does. Any other end is a finding.
void fuzz(ByteSpan input);

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s\n", promise);
  std::abort();
}

template <class Call>
bool is_accepted(const Call& call) {
  try {
    call();
    return true;
  } catch (const Error&) {
    return false;
  }
}

inline std::string_view as_text(ByteSpan bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace shoestring
