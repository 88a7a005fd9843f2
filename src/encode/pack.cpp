#include "base/parallel.h"
#include "base/tensor.h"
#include "encode/packer.h"
#include "shoestring/packet.h"

#include "policy/rule.h"

namespace shoestring {

void pack_into(const PacketAllocator& allocate, const Tensors& tensors, const BaseRef& base,
               const PackOptions& options, const Extras& extras) {
  const DefaultFloatMode mode;
  check_options(options);
  const Tensors named = checked(tensors);
  const auto opened = open_base(base, options.threads);
  check_keys(options.policy, [&] { return nameable(named, opened.get()); });
  Packer(named, opened.get(), options).write(extras, allocate);
}

Bytes pack(const Tensors& tensors, const BaseRef& base, const PackOptions& options,
           const Extras& extras) {
  Bytes packet;
  pack_into(resizing(packet), tensors, base, options, extras);
  return packet;
}

uint64_t fingerprint(const Tensors& tensors, int threads) {
  check_threads(threads);
  return IndexedBase(tensors, threads).id().fingerprint;
}

}  // namespace shoestring
