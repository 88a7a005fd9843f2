"""The rules of the format, each as a file that keeps it and a file that breaks it.

The two differ in one argument, so the bad file cannot be refused for some other reason. Where a
rule is a bound, the good file lies on it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cases import Case
from forge import (
    AUTO,
    Stream,
    coded,
    f32,
    f64,
    lanes,
    layout,
    lone,
    name,
    packet,
    publisher,
    receipt,
    residual,
    sealed,
    sender,
    sized,
    u8,
    varint,
)
from reference.codes import clamp
from reference.lowrank import bell
from reference.tensors import hash64

BASE = {"w": np.array([1, -2], np.float32)}
UNCHANGED = coded("lossless")
PATCH = packet(u8(1) + UNCHANGED, base=BASE)
ONE_VALUE = u8(2, 1, 0) + sized(u8(0b10000000)) + f32(3)  # selection 2, of index 1
LENDER = coded("raw", ONE_VALUE)
RULES = {}


class Rule(NamedTuple):
    make: Callable
    good: Any
    bad: Any

    def case(self, argument):
        made = self.make(argument)
        return made if isinstance(made, Case) else Case(made)


def corrupt(what, make, good, bad, suffix="shoe"):
    RULES[f"corrupt-{what}.{suffix}"] = Rule(make, good, bad)


def unsupported(what, make, good, bad, suffix="shoe"):
    RULES[f"unsupported-{what}.{suffix}"] = Rule(make, good, bad)


def wrong_base(what, make, good, bad):
    RULES[f"wrongbase-{what}.shoe"] = Rule(make, good, bad)


def patched(data, at, new):
    return sealed(data[:at] + new + data[at + len(new) : -8])


def head(tensor, *shape, dtype=np.float32):
    return name(tensor) + layout(*shape, dtype=dtype)


# Envelopes

for suffix, whole in {"shoe": packet(), "sender": sender(), "publisher": publisher()}.items():
    body = whole[:-8]
    corrupt("checksum", bytes, whole, body + bytes(8), suffix)
    corrupt("magic", sealed, body, b"SHOX" + body[4:], suffix)
    corrupt("cut", sealed, body, body[:-1], suffix)
    corrupt("left-over", sealed, body, body + u8(0), suffix)
    unsupported("version", bytes, whole, patched(whole, 4, u8(2)), suffix)
corrupt("checksum-and-version", bytes, packet(), b"SHOE\2" + packet()[5:])
unsupported("flags", lambda flags: packet(flags=flags), 2, 8)


# Fields


def extra(value):
    return packet(extras=[sized(b"x") + value])


def named(*names):
    return packet(*(spelling + layout(1) + UNCHANGED for spelling in names))


corrupt("varint-65-bits", lambda top: extra(u8(2, *[255] * 9, top)), 1, 2)
corrupt("varint-11-bytes", lambda n: extra(u8(2, *[128] * n, 0)), 9, 10)
corrupt("text", lambda text: extra(u8(4) + sized(text)), b"\xc2\x80", b"\xc0\x80")
corrupt("extra-twice", lambda x: packet(extras=[b"\1a\0", sized(x) + u8(0)]), b"b", b"a")
unsupported("extra-tag", lambda tag: extra(u8(tag, 0)), 5, 6)
unsupported("extra-nested", lambda tag: extra(u8(5, 1, tag, 0)), 4, 5)
unsupported("dtype", lambda n: packet(name(b"w") + u8(n, 0) + UNCHANGED), 19, 20)
corrupt("axes", lambda n: lone("lossless", b"", *[1] * n), 64, 65)
corrupt("tensor-size", lambda n: lone("lossless", b"", 0, n), 2**60 - 1, 2**60)
corrupt("name-surrogate", lambda x: named(name(x)), b"\xed\x9f\xbf", b"\xed\xa0\x80")
corrupt("name-length", lambda n: named(name(b"a"), name(b"n" * (n - 1), a=1)), 4096, 4097)
corrupt("name-prefix", lambda a: named(name(b"ab"), name(b"c", a=a)), 2, 3)
corrupt("name-suffix", lambda b: named(name(b"ab"), name(b"xyz"), name(b"c", b=b)), 2, 3)
corrupt("name-twice", lambda x: named(name(b"a"), name(b"b"), name(x)), b"c", b"a")


# Entries and the base


def based(*entries, flags=0):
    return Case(packet(*entries, base=BASE, flags=flags), BASE)


def after_slot(spelling):
    return based(u8(1) + UNCHANGED, u8(0) + spelling + layout(1) + UNCHANGED)


def tie(index=0, length=2, source=UNCHANGED):
    return packet(head(b"a", 2) + source, head(b"b", length) + coded("tied", index))


unsupported("role", lambda role: packet(head(b"w") + u8(16 + role, 0)), 5, 6)
unsupported("codec", lambda codec: packet(head(b"w") + varint(16 * codec) + u8(0)), 1, 1000)
corrupt("slot", lambda slot: based(u8(1 + slot) + UNCHANGED), 0, 1)
corrupt("slot-twice", lambda n: based(*[u8(1) + UNCHANGED] * n), 1, 2)
corrupt("name-of-slot", lambda x: after_slot(name(x)), b"v", b"w")
corrupt("name-borrows-from-slot", lambda a: after_slot(name(b"v", a=a)), 0, 1)
corrupt("list-with-named-base", lambda flags: based(flags=flags), 0, 2)
corrupt("tie-to-itself", lambda index: tie(index=index), 0, 1)
corrupt("tie-layout", lambda length: tie(length=length), 2, 3)
corrupt("tie-to-sparse", lambda codec: tie(source=coded(codec, ONE_VALUE)), "raw", "sparse")
wrong_base("missing", lambda base: Case(PATCH, base), BASE, None)
wrong_base("values", lambda base: Case(PATCH, base), BASE, {"w": -BASE["w"]})
wrong_base("names", lambda base: Case(PATCH, base), BASE, {"v": BASE["w"]})
wrong_base("layout-hash", lambda x: Case(patched(PATCH, 14, x), BASE), b"", bytes(2))


# Tiles and streams


def small(payload, count=2):
    return lone("lossless", payload, count, dtype=np.uint8)


def unlisted(form):
    return Stream().raw(0, 1).raw(0, 1).raw(form, 2)


def stored(data=b"ab"):
    return unlisted(0).raw(8, 4).attach(data)


def coded_plane(roots=(1,), section=None, count=2):
    return small(unlisted(0).raw(9, 4).raw(7, 8).table(*roots).section(section or lanes()), count)


def long_number(value):
    return lone("relative", Stream().raw(0, 6).number(value).bit(0, "down"), 1)


corrupt("payload-of-nothing", lambda payload: small(payload, 0), b"", u8(0))
corrupt("tile-length", lambda n: lone("lossless", u8(n), 2, 2049), 0, 1)
corrupt("first-code", small, stored(), b"\xff" * 4)
corrupt("raw-digits", small, stored(), b"\xff\xff\xff\xfe")
corrupt("number-length", long_number, 2**64 - 2, 2**64 - 1)
corrupt("section-length", lambda n: small(stored(), n), 2, 9)
corrupt("head-too-long", lambda data: small(stored(data)), b"ab", b"abc")
corrupt("head-too-short", lambda data: small(stored(data)), b"ab", b"a")
corrupt("root-high", lambda root: coded_plane([root]), 1024, 1025)
corrupt("root-negative", lambda root: coded_plane([root, 1]), 0, -1)
corrupt("root-last", coded_plane, [1], [1, 0])
corrupt("alphabet", lambda last: coded_plane([0] * last + [1]), 255, 256)
corrupt("states-missing", lambda x: coded_plane(section=x), lanes(), lanes()[4:])
corrupt("words-odd", lambda x: coded_plane(section=x), lanes(), u8(0) + lanes())
corrupt("word-unused", lambda words: coded_plane(section=lanes(words)), [], [0])
corrupt("state-low", lambda x: coded_plane(section=x), lanes(), lanes([2**15], first=0))
corrupt("state-end", lambda first: coded_plane(section=lanes(first=first)), 2**15, 2**15 + 1)
corrupt("word-missing", lambda first: coded_plane([1, 1], lanes(first=first), 1), 2**16, 2**15)


# lossless


def bands(stream, k):
    return stream.number(k - 1).raw(0, 8 if k > 1 else 0)


def listed(n=1, gaps=lambda stream: stream.raw(1, 1).rice(0), k=1):
    """Sets the listed places of a float32 tile to zero. They are all in the last band."""
    stream = bands(Stream().raw(0, 1).raw(1, 1), k)
    for count in [0] * (k - 1) + [n]:
        stream.number(count, "count")
    if n:
        gaps(stream)
    stream.raw(0, 2)
    for _ in range(4):
        stream.raw(0, 4).raw(0, 8)
    return stream


def rice_list(*gaps, **options):
    return lone("lossless", listed(len(gaps), lambda s: s.raw(1, 1).rice(*gaps, **options)), 2)


def banded_list(base):
    entry = u8(1) if base else u8(0) + head(b"w", 2)
    return based(entry + coded("lossless", listed(k=2)))


def checked(check):
    return small(Stream().raw(1, 1).raw(check, 32).raw(0, 1).raw(0, 2).raw(8, 4).attach(b"ab"))


def running(shift=0, k=1, magnitude=1):
    return small(bands(unlisted(1).number(shift), k).number(magnitude - 1).bit(0, "sign"), 1)


def voted(far=1, magnitude=1, dtype=np.uint8):
    stream = bands(Stream().raw(0, 1).raw(1, 1), 1).number(1, "count").raw(1, 1).rice(0)
    bands(stream.raw(3, 2).number(0), 1).number(far).number(magnitude - 1)
    return lone("lossless", stream.raw(0, 1).attach(u8(0)), 2, dtype=dtype)


def tokens(low_bits):
    """Two distances of 8, with one low bit each."""
    stream = bands(unlisted(2).number(0), 1).bit(0, "idle").table(*[0] * 16, 1)
    return small(stream.section(lanes()).section(low_bits))


corrupt("check", checked, hash64(b"ab") % 2**32, 0)
unsupported("lossless-form", lambda form: small(unlisted(form).raw(8, 4).attach(b"ab")), 0, 3)
corrupt("plane-kind", lambda kind: small(unlisted(0).raw(kind, 4).raw(1, 8)), 0, 10)
corrupt("list-empty", lambda n: lone("lossless", listed(n), 2), 1, 0)
corrupt("list-long", lambda n: rice_list(*[0] * n), 2, 3)
corrupt("list-gap", rice_list, 1, 2)
corrupt("list-bands-without-base", banded_list, True, False)
corrupt("rice-shift", lambda shift: rice_list(0, shift=shift), 24, 25)
corrupt("rice-number", lambda gap: rice_list(gap, shift=24), 1, 2**31)
corrupt("rice-byte-left-over", lambda after: rice_list(0, after=after), "0" * 7, "0" * 8)
corrupt("rice-padding", lambda after: rice_list(0, after=after), "00", "01")
corrupt("bands", lambda k: running(k=k), 16, 17)
corrupt("distance-shift", lambda shift: running(shift=shift), 7, 8)
corrupt("distance", lambda magnitude: running(magnitude=magnitude), 2**63, 2**63 + 1)
corrupt("voted-far", voted, 1, 2)
corrupt("voted-magnitude", lambda magnitude: voted(magnitude=magnitude), 2**15, 2**15 + 1)
unsupported("voted-dtype", lambda dtype: voted(dtype=dtype), np.uint16, np.uint32)
corrupt("low-bits-missing", tokens, u8(255), b"")
corrupt("low-bits-left-over", tokens, u8(255), u8(255, 0))


# auto and relative


def quantizer(features=0, exponent=0, digits=0):
    stream = Stream().number(features).signed(exponent + 8).number(digits)
    return stream.raw(1, digits + 7).raw(0, 6).raw(63, 6) if digits else stream.raw(0, 6)


def one_class_each(stream):
    return stream.number(0).number(0)


def adaptive(stream, gap=0, magnitude=1, shape=(2,)):
    """One nonzero."""
    stream.number(0).raw(0, 1).number(gap).number(magnitude - 1).bit(1, "sign")
    return lone("auto", stream, *shape)


def simple(gap=0, magnitude=1, shape=(2,), **options):
    return adaptive(one_class_each(quantizer(**options)), gap, magnitude, shape)


def verbatim(values, magnitude=2**24):
    return adaptive(one_class_each(quantizer(4).section(values)), magnitude=magnitude)


def scored(k=2, rise=0):
    """The one row is in class 0."""
    stream = quantizer().number(k - 1)
    for _ in range(k - 1):
        stream.number(rise, "rise")
    while k > 1:
        k //= 2
        stream.bit(0, k)
    return adaptive(stream.number(0))


def rice_form(stream=None, n=1, high_gaps=(), high_level=0):
    stream = (stream or one_class_each(quantizer(1))).number(n - 1).number(len(high_gaps))
    stream.rice(*[0] * n).rice(*high_gaps).rice(*[high_level] * len(high_gaps), shift=22)
    return lone("auto", stream.attach(u8(255)), 2)


def rice_verbatim(magnitude):
    stream = one_class_each(quantizer(5).section(f32(5)))
    return rice_form(stream, high_gaps=[0], high_level=magnitude - 2)


def prefix_code(length=1, bits=b"\1"):
    stream = quantizer(1).number(1).number(0).raw(0, 3).raw(length - 1, 3).section(bits)
    return rice_form(stream.number(0))


def dense(lowest=0, tables=1, token=2):
    stream = one_class_each(quantizer(6).section(f32(1, 2) if token > 182 else b""))
    stream.number(lowest).number(tables - 1)
    for _ in range(tables):
        stream.table(*[0] * token, 1)
    return lone("auto", stream.section(lanes()).section(b""), 2)


def strides(n):
    return lone("relative", Stream().raw(63, 6).number(n).bit(1, "down"), 1)


corrupt("auto-of-integers", lambda x: lone("auto", b"", dtype=x), np.float32, np.int32)
corrupt("relative-of-integers", lambda x: lone("relative", b"", dtype=x), np.float32, np.int32)
unsupported("auto-form", lambda features: simple(features=features), 0, 3)
unsupported("auto-features", lambda features: simple(features=features), 0, 8)
corrupt("exponent-high", lambda exponent: simple(exponent=exponent), 1021, 1022)
corrupt("exponent-low", lambda exponent: simple(exponent=exponent), -1021, -1022)
corrupt("digits", lambda digits: simple(digits=digits), 22, 23)
corrupt("gap", lambda gap: simple(gap=gap), 1, 2)
corrupt("gap-past-short-row", lambda gap: simple(gap=gap, shape=[257]), 256, 257)
corrupt("magnitude", lambda magnitude: verbatim(f32(5), magnitude), 2**24, 2**24 + 1)
corrupt("verbatim-short", verbatim, f32(5), f32(5)[:3])
corrupt("verbatim-left-over", verbatim, f32(5), f32(5, 6))
corrupt("classes", lambda k: scored(k=k), 16, 17)
corrupt("score", lambda rise: scored(rise=rise), 100, 101)
corrupt("prefix-code", lambda length: prefix_code(length=length), 1, 2)
corrupt("prefix-bits-left-over", lambda bits: prefix_code(bits=bits), u8(1), u8(1, 0))
corrupt("nonzeros", lambda n: rice_form(n=n), 2, 3)
corrupt("high-count", lambda h: rice_form(high_gaps=[0] * h), 1, 2)
corrupt("high-gap", lambda gap: rice_form(n=2, high_gaps=[gap]), 1, 2)
corrupt("high-level", rice_verbatim, 2**24, 2**24 + 1)
corrupt("dense-lowest", lambda lowest: dense(lowest=lowest), 200, 201)
corrupt("dense-tables", lambda tables: dense(tables=tables), 32, 33)
corrupt("dense-token", lambda token: dense(token=token), 184, 185)
corrupt("strides", strides, 1, 2)


# lowrank


def factor(stream, lines, rank, code=0, taps=0, change=0, past_slots=False):
    """Every level is an escape, and large enough for sums to wrap."""
    stream.raw(code, 7).reset()
    for _ in range(rank - 1):
        stream.signed(0, "code")
    stream.number(taps)
    for _ in range(taps):
        stream.raw(0, 6).raw(127, 7)
    stream.raw(3, 2).number(0)
    for k in range(rank):
        stream.signed(0 if k else change, "offset")
    stream.section(u8(57, 130) * (lines * rank)).raw(0, 1)
    if past_slots:
        stream.narrow(stream.range - 1, 1)
    w = 20 + change
    table = bell(3, clamp(w - 4 * clamp((w - 27) // 4, 0, 12), 0, 30))
    for _ in range(lines * rank):
        part = stream.range >> 12
        stream.narrow(table.start[-2] * part, table.frequency[-1] * part)
    return stream


def low_rank(rank=1, exponent=0, shape=(3, 64), dtype=np.float32, **options):
    stream = Stream().number(rank - 1)
    for lines in 3, 64:
        factor(stream, lines, rank, **options)
    return lone("lowrank", sized(bytes(stream.signed(exponent + 32))), *shape, dtype=dtype)


corrupt("lowrank-of-integers", lambda dtype: low_rank(dtype=dtype), np.float32, np.int32)
corrupt("lowrank-of-nothing", lambda shape: low_rank(shape=shape), (3, 64), (0, 64))
corrupt("rank", low_rank, 3, 4)
corrupt("symbol-slot", lambda past: low_rank(past_slots=past), False, True)
corrupt("product-exponent-high", lambda exponent: low_rank(exponent=exponent), 960, 961)
corrupt("product-exponent-low", lambda exponent: low_rank(exponent=exponent), -960, -961)
corrupt("step-code", lambda code: low_rank(code=code), 119, 120)
corrupt("taps", lambda taps: low_rank(taps=taps), 8, 9)
corrupt("offset-high", lambda change: low_rank(change=change), 256, 257)
corrupt("offset-low", lambda change: low_rank(change=change), -256, -257)


# Named codecs


def selected(n=1, shift=0, bits=b"\0", dtype=np.float32):
    return lone("raw", u8(1, n, shift) + sized(bits) + f32(*[3] * n), 2, dtype=dtype)


def borrowing(lender=LENDER, index=1, length=2):
    borrower = head(b"b", 2) + coded("raw", u8(4, index) + f32(5))
    return packet(head(b"first", length) + LENDER, head(b"a", length) + lender, borrower)


def with_variant(codec, rest, variant):
    return lone(codec, u8(8 * variant) + rest, 1)


unsupported("selection", lambda n: lone("raw", u8(n) + ONE_VALUE[1:], 2), 3, 5)
unsupported("variant-of-raw", partial(with_variant, "raw", f32(1)), 0, 1)
unsupported("variant-of-fp16", partial(with_variant, "fp16", u8(1, 0, 60)), 2, 3)
unsupported("variant-of-bf16", partial(with_variant, "bf16", u8(0, 60)), 0, 1)
unsupported("variant-of-exp8", partial(with_variant, "exp8", f64(1, 2) + u8(5)), 1, 2)
unsupported("variant-of-sparse", lambda x: lone("sparse", u8(x) + ONE_VALUE[1:], 2), 2, 10)
unsupported(
    "signsplit8-rule", lambda x: lone("signsplit8", u8(0, x) + f32(-2, -1, 1, 2) + u8(9)), 1, 2
)
corrupt("sparse-selection", lambda x: lone("sparse", u8(x) + ONE_VALUE[1:], 2), 2, 3)
corrupt("codes-missing", lambda n: lone("raw", u8(0) + f32(1, 2), n), 2, 3)
corrupt("codes-left-over", lambda n: lone("raw", u8(0) + f32(1, 2), n), 2, 1)
corrupt("bf16-of-integers", lambda x: lone("bf16", u8(0, 0, 60), dtype=x), np.float32, np.int32)
corrupt("selection-of-integers", lambda dtype: selected(dtype=dtype), np.float32, np.int32)
corrupt("index-shift", lambda shift: selected(shift=shift, bits=bytes(8)), 62, 63)
corrupt("index-overlaps", lambda overlaps: selected(shift=64 * overlaps), 1, 2)
corrupt("index-cut", lambda shift: selected(shift=shift), 7, 8)
corrupt("index-twice", lambda bits: selected(2, 64, u8(bits)), 0b01000000, 0)
corrupt("index-past-end", lambda bits: selected(bits=u8(bits)), 0b10000000, 0b11000000)
corrupt("index-padding", lambda bits: selected(bits=u8(bits)), 0, 1)
corrupt("index-byte-left-over", lambda n: selected(bits=bytes(n)), 1, 2)
corrupt("lender-missing", lambda index: borrowing(index=index), 1, 3)
corrupt("lender-itself", lambda index: borrowing(index=index), 1, 2)
corrupt("lender-length", lambda length: borrowing(length=length), 2, 3)
corrupt("lender-tied", borrowing, LENDER, coded("tied", 0))
corrupt("lender-sparse", borrowing, LENDER, coded("sparse", ONE_VALUE))
corrupt("lender-borrows", borrowing, LENDER, coded("raw", u8(4, 0) + f32(3)))
corrupt("uniform8-table", lambda x: lone("uniform8", u8(0) + f32(0, x) + u8(0)), 3e38, np.inf)
corrupt(
    "quantile8-table", lambda x: lone("quantile8", u8(0) + f32(*[1] * 255, x) + u8(0)), 1, np.nan
)
corrupt("exp8-table", lambda x: lone("exp8", u8(0) + f64(1, x) + u8(0)), 0.5, 0.25)


# Saved states


def nested(depth):
    return sender(policy=u8(3, 0) * depth + AUTO)


def with_indices(distance):
    return sender(policy=u8(1) + sized(b"raw") + u8(2, 3, distance))


def with_names(second):
    return sender(policy=u8(4, 2) + sized(b"a") + AUTO + sized(second) + AUTO + u8(0))


def holding(*arguments, **options):
    return sender(residual(*arguments, **options))


def typed(dtype):
    return holding(shape=layout(2, dtype=dtype), values=f32(1, 2))


def with_receipt(*arguments):
    return sender(residual(), receipts=[receipt(*arguments)])


def tied_shapes(shape):
    inner = sender(residual(b"a"), residual(b"b", layout(*shape)))
    return publisher(b"a", b"b", inner=inner, ties=[0, 0])


def with_patch(patch):
    return publisher(b"w", patches=[patch])


unsupported("budget", lambda n: sender(budget=u8(n) + f64(10)), 4, 5, "sender")
unsupported("effort", lambda n: sender(effort=n), 1, 2, "sender")
unsupported("policy", lambda tag: sender(policy=u8(tag, 0, 0)), 5, 6, "sender")
unsupported("role", lambda role: sender(roles=u8(1 + role)), 5, 6, "sender")
unsupported("policy-role", lambda x: sender(policy=u8(3, 1, x) + AUTO * 2), 5, 6, "sender")
corrupt("budget", lambda x: sender(budget=u8(2) + f64(x)), 1e-9, 0, "sender")
corrupt("policy-indices", with_indices, 1, 0, "sender")
corrupt("policy-names", with_names, b"b", b"a", "sender")
corrupt("policy-depth", nested, 64, 65, "sender")
corrupt("name-length", lambda n: holding(b"n" * n), 4096, 4097, "sender")
corrupt("name-twice", lambda x: sender(residual(b"a"), residual(x)), b"b", b"a", "sender")
corrupt("residual-length", lambda n: holding(values=bytes(n)), 8, 4, "sender")
corrupt("residual-infinite", lambda x: holding(values=f32(0, x)), 3e38, np.inf, "sender")
corrupt("residual-of-integers", typed, np.float16, np.int16, "sender")
corrupt("receipt-index", with_receipt, 0, 1, "sender")
corrupt("receipt-tiles", lambda n: with_receipt(0, *[b""] * n), 1, 2, "sender")
unsupported("flags", lambda flags: publisher(flags=flags), 3, 4, "publisher")
corrupt(
    "inner-checksum", lambda x: publisher(inner=x), sender(), sender()[:-8] + bytes(8), "publisher"
)
corrupt("tie-to-later", lambda x: publisher(b"a", b"b", ties=[x, 1]), 0, 1, "publisher")
corrupt("tie-layout", tied_shapes, [2], [1, 2], "publisher")
corrupt("patch-without-base", with_patch, PATCH, packet(), "publisher")
corrupt("patch-cut", with_patch, PATCH, sealed(PATCH[:-9]), "publisher")
