#include "packet/base.h"

#include <algorithm>
#include <numeric>

#include "base/bytes.h"
#include "base/dtype.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "base/text.h"
#include "base/values.h"
#include "packet/fields.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// Values are hashed in pieces of this many bytes, so that threads can share one tensor.
constexpr size_t kPieceBytes = size_t{1} << 20;

uint64_t hash_piece(const Tensor& tensor, size_t first_byte) {
  const size_t nbytes = std::min<size_t>(kPieceBytes, tensor.nbytes() - first_byte);
  const Values values(tensor);
  if (values.contiguous() != nullptr) return hash({values.contiguous() + first_byte, nbytes});
  const size_t size = size_of(value_type(tensor.dtype));
  const auto copy = allocate<uint8_t>(nbytes);
  values.copy(first_byte / size, nbytes / size, copy.get());
  return hash({copy.get(), nbytes});
}

}  // namespace

void check_dense(const Tensor& tensor) {
  if (tensor.positions)
    throw WrongBase("tensor " + quote(tensor.name) + " is sparse, but a base must be dense");
}

Base::Base(const Tensors& tensors, int threads)
    : tensors_(checked(tensors)), by_slot_(tensors_.items.size()) {
  std::iota(by_slot_.begin(), by_slot_.end(), 0);
  if (!tensors_.is_list) {
    std::ranges::sort(by_slot_, {}, [&](size_t index) -> const std::string& {
      return tensors_.items[index].name;
    });
  }
  for (size_t slot = 0; slot < size(); ++slot) {
    const Tensor& tensor = (*this)[slot];
    check_dense(tensor);
    slots_.emplace(tensor.name, slot);
  }
  id_ = identify(threads);
}

void Base::check_form(bool is_list) const {
  if (is_list == tensors_.is_list) return;
  throw WrongBase(is_list ? "the tensors are a list, but the base has names; give both alike"
                          : "the tensors have names, but the base is a list; give both alike");
}

size_t Base::match(const Tensor& tensor) const {
  const auto found = slots_.find(tensor.name);
  if (found == slots_.end()) {
    throw WrongBase("unknown name: tensor " + quote(tensor.name) +
                    " is not in the base; leave it out, or use a base that has it");
  }
  const Tensor& twin = (*this)[found->second];
  if (twin.dtype != tensor.dtype || twin.shape != tensor.shape) {
    throw WrongBase(describe_mismatch(tensor, twin, "in the base"));
  }
  return found->second;
}

bool Base::has_twin(const Tensor& tensor) const {
  const auto found = slots_.find(tensor.name);
  return found != slots_.end() && (*this)[found->second].dtype == tensor.dtype &&
         (*this)[found->second].shape == tensor.shape;
}

BaseId Base::identify(int threads) const {
  struct Piece {
    const Tensor* tensor;
    size_t first_byte;
  };
  std::vector<Piece> pieces;
  uint64_t nbytes = 0;
  ByteWriter summary;
  summary.byte(tensors_.is_list ? 1 : 0);
  for (size_t slot = 0; slot < size(); ++slot) {
    const Tensor& tensor = (*this)[slot];
    summary.text(tensor.name);
    write_layout(summary, tensor);
    for (size_t first = 0; first < tensor.nbytes(); first += kPieceBytes) {
      pieces.push_back({&tensor, first});
    }
    nbytes += tensor.nbytes();
  }
  const auto layout = static_cast<uint16_t>(hash(summary.bytes()));

  std::vector<uint64_t> hashes(pieces.size());
  parallel_for(pieces.size(), threads_for(nbytes / 16, threads),
               [&](size_t i) { hashes[i] = hash_piece(*pieces[i].tensor, pieces[i].first_byte); });
  for (const uint64_t piece : hashes) summary.fixed(piece);
  return {hash(summary.bytes()), layout};
}

std::unique_ptr<const Base> open_base(const Tensors* tensors, int threads) {
  check_threads(threads);
  return tensors == nullptr ? nullptr : std::make_unique<const Base>(*tensors, threads);
}

}  // namespace shoestring
