// An input is taken for a DEFLATE stream, and also for choices followed by what they stand for.
#include "fuzz.h"

namespace shoestring {

void fuzz(ByteSpan input) {
  is_accepted([&] { strip_literals(input); });
  if (input.empty()) return;
  const ByteSpan rest = input.subspan(1);
  const size_t cut = rest.size() - std::min<size_t>(rest.size(), size_t{4} * input[0]);
  const ByteSpan inflated = rest.subspan(cut);
  const Bytes stream = restore_literals(rest.first(cut), inflated);
  Bytes choices;
  require(is_accepted([&] { choices = strip_literals(stream); }), "what is restored is a stream");
  require(restore_literals(choices, inflated) == stream, "a stream comes back");
}

}  // namespace shoestring
