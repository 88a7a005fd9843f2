// An input is a recipe's text. One that parses packs a small model.
#include <array>

#include "fuzz.h"

namespace shoestring {

void fuzz(ByteSpan input) {
  static constexpr std::array kValues = {0.5F, -3.0F, 0.0F, 1e-30F, 7e4F, 0.25F, -0.0F, 1e30F};
  const Tensors model{{{"a", DType::kFloat32, {2, 4}, kValues.data()},
                       {"b", DType::kBFloat16, {8}, kValues.data()},
                       {"n", DType::kInt64, {}, kValues.data()}}};
  const Policy recipe(as_text(input));
  const PackOptions options{.policy = ByName({{"a", "topk(0.5)"}}, recipe)};
  require(is_accepted([&] { Sender::load(Sender(options).save()); }), "a recipe can be saved");
  recipe.choose(model.items[0]);

  for (const Policy& policy : {options.policy, recipe}) {
    policy.estimate(model);
    const Bytes packet = pack(model, nullptr, {.policy = policy});
    require(is_accepted([&] { unpack(packet); }), "a recipe's packet unpacks");
  }
}

}  // namespace shoestring
