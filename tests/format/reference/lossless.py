"""Codec 1: every bit, as byte planes or as distances from the base."""

from collections import defaultdict

import ml_dtypes
import numpy as np

from .codes import Running, after_gaps, clamp, rice, symbols
from .errors import Unsupported, require
from .fields import unzigzag
from .streams import BitModel, Bits, NumberModel
from .tensors import hash64, is_float, words_of
from .tiles import streams

PLANES, RUNNING, TOKENS, VOTED = range(4)


def decode(payload, target):
    values = target.base.copy()
    for tile, stream in streams(payload, target.layout):
        if stream:
            values[tile.places] = decode_tile(stream, tile, values[tile.places], target.has_base)
    return values


def decode_tile(stream, tile, base, has_base):
    check = stream.raw(32) if stream.raw(1) else None
    is_listed = stream.raw(1)
    places = read_list(stream, base, has_base) if is_listed else np.arange(tile.count)
    form = stream.raw(2)
    may_be_voted = is_listed and base.itemsize <= 2
    require(form != VOTED or may_be_voted, "the lossless form is known", Unsupported)
    values = base.copy()
    whole = None if is_listed else tile
    if form == PLANES:
        words_of(values)[places] = read_planes(stream, len(places), base.dtype, whole)
    else:
        words_of(values)[places] = read_moves(
            stream, form, base[places], whole, places % tile.width
        )
    checked = values.tobytes()
    if form == VOTED:
        checked = places.astype("<u4").tobytes() + values[places].tobytes()
    require(check in (None, hash64(checked) % 2**32), "a tile's check holds")
    return values


def exponents(base):
    if not is_float(base.dtype):
        return np.zeros(len(base), int)
    info = ml_dtypes.finfo(base.dtype)
    field = (words_of(base) >> info.nmant).astype(int) % 2**info.nexp
    return np.clip(field - 896, 0, 255) if base.dtype == np.float64 else field


def read_bands(stream, base):
    """The number of bands, and each place's."""
    k = stream.number() + 1
    require(k <= 16, "there are at most 16 bands")
    lowest = stream.raw(8) if k > 1 else 0
    return k, np.clip(exponents(base) - lowest, 0, k - 1)


def read_list(stream, base, has_base):
    k, bands = read_bands(stream, base)
    require(k == 1 or (has_base and is_float(base.dtype)), "only floats with a base list by band")
    count_model = NumberModel()
    counts = [stream.number(count_model) for _ in range(k)]
    require(1 <= sum(counts) <= len(base), "a list has from 1 to count places")
    gap_code = Running(stream, limit=2**20)
    places = []
    for band, n in enumerate(counts):
        if n > 0:
            gaps = rice(stream, n) if stream.raw(1) else [gap_code.read(band) for _ in range(n)]
            members, listed = np.flatnonzero(bands == band), after_gaps(gaps)
            require(listed[-1] < len(members), "a listed place is in its band")
            places.append(members[listed])
    return np.sort(np.concatenate(places))


def read_planes(stream, n, dtype, whole):
    planes = [read_plane(stream, n, whole) for _ in range(dtype.itemsize)]
    words = np.stack(planes, axis=1).view(f"u{dtype.itemsize}").ravel()
    if is_float(dtype):
        return words >> 1 | words << 8 * dtype.itemsize - 1
    return unzigzag(words) if dtype.kind == "i" else words


def read_offsets(stream, count):
    model = NumberModel()
    changes = [stream.signed(model) for _ in range(count)]
    require(all(abs(change) <= 128 for change in changes), "an offset changes by at most 128")
    return np.cumsum(changes)


def read_plane(stream, n, whole):
    kind = stream.raw(4)
    if kind == 11 and whole:
        sums = np.add.outer(read_offsets(stream, whole.rows), read_offsets(stream, whole.width))
        return (read_plane(stream, n, None) + sums.ravel()[:n]).astype(np.uint8)
    require(kind <= 9, "the kind of plane is known")
    if kind == 8:
        return np.frombuffer(stream.attached(n), np.uint8)
    most = np.uint8(stream.raw(8))
    if kind == 9:
        return most - np.array(symbols(stream, 256, 1, [0] * n), np.uint8)
    return most - stream.attached_fields(n, kind)


def read_moves(stream, form, base, whole, columns):
    """The words of the forms of distances. `whole` is the tile, if there is no list."""
    size = 8 * base.itemsize
    shift = stream.number()
    require(shift < size, "a shift is below the size of a word")
    k, bands = read_bands(stream, base)
    if form == RUNNING:
        distances = read_running(stream, bands)
    elif form == VOTED:
        distances = read_voted(stream, k, bands, base, columns)
    else:
        if whole and (idle := read_idle(stream, whole)).any():
            k, bands = k + 1, np.where(idle, k, bands)
        distances = read_tokens(stream, k, bands, size)
    move = move_float if is_float(base.dtype) else move_integer
    pairs = zip(words_of(base).tolist(), distances, strict=True)
    return np.array([move(word, distance, shift, size) for word, distance in pairs], np.uint64)


def read_running(stream, bands):
    distance_code, sign_model = Running(stream, limit=2**63), BitModel()
    distances = []
    for band in bands.tolist():
        magnitude = distance_code.read(band) + 1
        distances.append(-magnitude if stream.bit(sign_model) else magnitude)
    return distances


def read_voted(stream, k, bands, base, columns):
    far = stream.number()
    require(far <= k, "only bands that are there are far")
    models = defaultdict(NumberModel)
    magnitudes = [stream.number(models[band]) + 1 if band < far else 1 for band in bands.tolist()]
    require(max(magnitudes) <= 2**15, "a magnitude is at most 2^15")
    falls = read_votes(stream, columns) if stream.raw(1) else stream.attached_fields(len(bands), 1)
    signs = (words_of(base) >> 8 * base.itemsize - 1) * is_float(base.dtype)
    triples = zip(magnitudes, falls, signs.tolist(), strict=True)
    return [-magnitude if fall != sign else magnitude for magnitude, fall, sign in triples]


def read_votes(stream, columns):
    models, votes, falls = defaultdict(BitModel), defaultdict(int), []
    for column in columns.tolist():
        vote = votes[column]
        falls.append(stream.bit(models[abs(vote)]) != (vote < 0))
        votes[column] = clamp(vote + (-1 if falls[-1] else 1), -7, 7)
    return falls


def read_idle(stream, tile):
    """Whether each place is in an idle row."""
    models, idle = defaultdict(BitModel), [False]
    for _ in range(tile.rows):
        idle.append(stream.bit(models[idle[-1]]))
    return np.repeat(idle[1:], tile.width)[: tile.count]


def read_tokens(stream, table_count, choices, size):
    tokens = symbols(stream, 256, table_count, choices)
    low_bits = Bits(stream.section())
    p = 1 if size == 64 else 2
    distances = []
    for token in tokens:
        bucket = (token + 1) // 2
        m = clamp((bucket >> p) - 1, 0, 62)
        magnitude = (bucket - (m << p) << m) + low_bits.take(m)
        distances.append(-magnitude if token % 2 else magnitude)
    low_bits.finish()
    return distances


def move_integer(word, distance, shift, size):
    return (word + (distance << shift)) % 2**size


def move_float(word, distance, shift, size):
    top = 2 ** (size - 1)
    sign = word & top
    u = ((word % top >> shift) + distance) % 2**size
    if u & top:
        u, sign = ~u, sign ^ top
    return sign | (u << shift) % top | word % 2**shift
