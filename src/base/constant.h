// Tables that are worked out at run time.
#pragma once

#include <type_traits>

namespace shoestring {

// What `Make()` gives. It is made as the library loads, unless it is needed sooner, so no fork
// finds another thread in the middle of that. It is never destroyed, as threads may outlive `main`.
template <auto Make>
class Constant {
 public:
  using Value = std::invoke_result_t<decltype(Make)>;

  static const Value& get() {
    static const Value* const value = new Value(Make());
    static_cast<void>(kEarly);
    return *value;
  }

 private:
  // NOLINTNEXTLINE(bugprone-throwing-static-initialization): only if memory runs out at start-up
  static inline const Value* const kEarly = &get();
};

}  // namespace shoestring
