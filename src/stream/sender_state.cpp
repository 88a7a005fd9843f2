#include "stream/sender_state.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>

#include "base/dtype.h"
#include "codecs/arithmetic.h"
#include "packet/envelope.h"
#include "packet/fields.h"
#include "policy/saved.h"

namespace shoestring {
namespace {

constexpr Envelope kEnvelope{"SHOS", 1, "Sender state"};

enum BudgetKind : uint8_t { kNone, kMaxBytes, kRatio, kBits, kSnr };

void write_options(ByteWriter& out, const PackOptions& options) {
  const auto write_real = [&](BudgetKind budget, double value) {
    out.byte(budget);
    out.fixed(value);
  };
  if (options.max_bytes) {
    out.byte(kMaxBytes);
    out.fixed(*options.max_bytes);
  } else if (options.ratio) {
    write_real(kRatio, *options.ratio);
  } else if (options.bits) {
    write_real(kBits, *options.bits);
  } else if (options.snr) {
    write_real(kSnr, *options.snr);
  } else {
    out.byte(kNone);
  }
  out.byte(static_cast<uint8_t>(options.effort));
  write_policy(out, options.policy);

  if (const auto* role = std::get_if<Role>(&options.roles)) {
    out.varint(1 + static_cast<uint64_t>(*role));
    return;
  }
  out.varint(0);
  out.varint(std::get<0>(options.roles).size());
  for (const auto& [name, role] : std::get<0>(options.roles)) {
    out.text(name);
    out.varint(static_cast<uint64_t>(role));
  }
}

PackOptions read_options(ByteReader& in) {
  PackOptions options;
  const uint8_t budget = in.byte();
  if (budget > kSnr) throw_newer("budget number " + std::to_string(budget));
  if (budget == kMaxBytes) options.max_bytes = in.fixed<uint64_t>();
  if (budget > kMaxBytes) {
    const auto amount = in.fixed<double>();
    if (!std::isfinite(amount) || (amount <= 0 && budget != kSnr)) {
      throw_malformed("a budget is out of range");
    }
    if (budget == kRatio) options.ratio = amount;
    if (budget == kBits) options.bits = amount;
    if (budget == kSnr) options.snr = amount;
  }
  options.effort = static_cast<Effort>(in.byte());
  if (options.effort > Effort::kFast) throw_newer("an unknown effort");
  options.policy = read_policy(in);

  if (const uint64_t role = in.varint(); role != 0) {
    options.roles = read_role(role - 1);
    return options;
  }
  for (size_t left = in.count(); left > 0; --left) {
    const std::string name = in.text();
    std::get<0>(options.roles)[name] = read_role(in.varint());
  }
  return options;
}

Residual read_residual(ByteReader& in) {
  Tensor tensor{read_name(in)};
  read_layout(in, tensor);
  Residual residual(tensor);
  residual.is_signed = in.byte() != 0;
  const ByteSpan reals = in.sized();
  if (reals.empty()) return residual;

  const DType type = residual.real_type();
  const size_t count = count_values(tensor.dtype, tensor.shape);
  if (!is_float(value_type(tensor.dtype)) || reals.size() != count * size_of(type)) {
    throw_malformed("a residual does not fit its tensor");
  }
  const bool finite = with_real(type, [&]<class Real>(Real) {
    bool all = true;
    for (size_t i = 0; i < count; ++i) all &= std::isfinite(load<Real>(reals.data(), i));
    return all;
  });
  if (!finite) throw_malformed("a residual is not finite");
  residual.open();
  std::ranges::copy(reals, residual.bytes().begin());
  return residual;
}

void read_sharing(ByteReader& in, std::span<Residual> residuals) {
  size_t left = in.count();
  if (left == 0) throw_malformed("a list of shared residuals is empty");
  for (; left > 0; --left) {
    const uint64_t index = in.varint();
    const uint64_t holder = in.varint();
    if (index >= residuals.size() || holder >= index || residuals[index].is_open() ||
        !have_same_layout(residuals[index].tensor(), residuals[holder].tensor())) {
      throw_malformed("a residual shares one that is not like it");
    }
    residuals[index].share(residuals[holder]);
  }
}

void write_receipt(ByteWriter& out, const Receipt& receipt) {
  out.fixed(receipt.checksum);
  out.varint(receipt.items.size());
  for (const Receipt::Item& item : receipt.items) {
    out.varint(item.residual);
    out.varint(item.changes.size());
    for (const Bytes& change : item.changes) out.sized(change);
  }
}

Receipt read_receipt(ByteReader& in, std::span<const Residual> residuals) {
  Receipt receipt{in.fixed<uint64_t>()};
  receipt.items.resize(read_tensor_count(in));
  for (Receipt::Item& item : receipt.items) {
    item.residual = in.varint();
    if (item.residual >= residuals.size()) throw_malformed("a receipt refers to no tensor");
    const Tensor& tensor = residuals[item.residual].tensor();
    item.changes.resize(in.count());
    if (!item.changes.empty() && item.changes.size() != Tiling(tensor.dtype, tensor.shape).size()) {
      throw_malformed("a receipt does not fit its tensor");
    }
    for (Bytes& change : item.changes) {
      const ByteSpan bytes = in.sized();
      change.assign(bytes.begin(), bytes.end());
    }
  }
  return receipt;
}

}  // namespace

Bytes save_state(const SenderState& state) {
  // The residuals come last and are counted beforehand, so that they are copied only once.
  ByteWriter receipts;
  receipts.varint(state.receipts.size());
  for (const Receipt& receipt : state.receipts) write_receipt(receipts, receipt);

  ByteWriter out;
  kEnvelope.begin(out);
  write_options(out, state.options);
  out.sized(receipts.bytes());
  size_t size = out.bytes().size() + varint_size(UINT64_MAX) + kChecksumSize;
  std::map<const uint8_t*, size_t> holders;
  std::map<size_t, size_t> shared;
  for (size_t i = 0; i < state.residuals.size(); ++i) {
    const Tensor& tensor = state.residuals[i].tensor();
    const ByteSpan values = state.residuals[i].bytes();
    const size_t holder = values.empty() ? i : holders.emplace(values.data(), i).first->second;
    if (holder != i) shared.emplace(i, holder);
    size += tensor.name.size() + (holder == i ? values.size() : 0) +
            ((tensor.shape.size() + 5) * varint_size(UINT64_MAX));
  }
  out.reserve(size);
  out.varint(state.residuals.size());
  for (size_t i = 0; const Residual& residual : state.residuals) {
    out.text(residual.tensor().name);
    write_layout(out, residual.tensor());
    out.byte(residual.is_signed ? 1 : 0);
    out.sized(shared.contains(i++) ? ByteSpan() : residual.bytes());
  }
  if (!shared.empty()) out.varint(shared.size());
  for (const auto& [index, holder] : shared) {
    out.varint(index);
    out.varint(holder);
  }
  return sealed(std::move(out));
}

SenderState load_state(ByteSpan saved) {
  ByteReader in = kEnvelope.open(saved);
  SenderState state{read_options(in)};
  ByteReader receipts(in.sized());
  for (size_t left = read_tensor_count(in); left > 0; --left) {
    const Residual& residual = state.residuals.emplace_back(read_residual(in));
    if (!state.names.try_emplace(residual.tensor().name, state.names.size()).second) {
      throw_malformed("two residuals have one name");
    }
  }
  if (in.remaining() != 0) read_sharing(in, state.residuals);
  in.expect_end();
  for (size_t left = receipts.count(); left > 0; --left) {
    state.receipts.push_back(read_receipt(receipts, state.residuals));
  }
  receipts.expect_end();
  return state;
}

}  // namespace shoestring
