"""The codes that codecs share: `symbols`, `rice` and `running`."""

from collections import defaultdict
from itertools import accumulate

import numpy as np

from .errors import require
from .streams import Bits, NumberModel

LANES = 32
RICE_GROUP = 64


def clamp(value, low, high):
    return max(low, min(value, high))


class Table:
    """Frequencies that add up to 4096."""

    def __init__(self, frequency):
        self.frequency = frequency
        self.start = [0, *accumulate(frequency)]
        self.symbol_at = [symbol for symbol, f in enumerate(frequency) for _ in range(f)]


def read_tables(stream, alphabet, count):
    last_model, root_models = NumberModel(), defaultdict(NumberModel)
    tables = []
    for _ in range(count):
        last = stream.number(last_model)
        require(last < alphabet, "a table's last symbol is in the alphabet")
        root, roots = 0, [0] * (last + 1)
        for s in reversed(range(last + 1)):
            root += stream.signed(root_models[s % 2, min((root.bit_length() + 1) // 2, 3)])
            require(0 <= root <= 1024, "a root is from 0 to 1024")
            roots[s] = root
        require(roots[last] > 0, "the last root is above 0")
        tables.append(Table(frequencies(roots)))
    return tables


def frequencies(roots):
    total = sum(root**2 for root in roots)
    frequency = [root and max((root**2 * 4096 + total // 2) // total, 1) for root in roots]
    while missing := 4096 - sum(frequency):
        largest = frequency.index(max(frequency))
        frequency[largest] += max(missing, -(frequency[largest] // 4))
    return frequency


def interleaved(section, tables):
    """One symbol for each of `tables`."""
    size = len(section) - 4 * LANES
    require(size >= 0 and size % 2 == 0, "symbols are words and 32 states")
    words = np.frombuffer(section[:size], "<u2").tolist()
    states = np.frombuffer(section[size:], "<u4").tolist()
    require(all(2**15 <= state < 2**31 for state in states), "a state is from 2^15 to 2^31 - 1")
    found = [0] * len(tables)
    for first in range(0, len(tables), LANES):
        for i in reversed(range(first, min(first + LANES, len(tables)))):
            table = tables[i]
            high, slot = divmod(states[i - first], 4096)
            found[i] = s = table.symbol_at[slot]
            state = table.frequency[s] * high + slot - table.start[s]
            if state < 2**15:
                require(words, "a word is there when a state needs it")
                state = state << 16 | words.pop()
            states[i - first] = state
    require(not words, "every word is used")
    require(states == [2**15] * LANES, "every state ends at 2^15")
    return found


def symbols(stream, alphabet, table_count, choices):
    """One symbol for each of `choices`, which are the numbers of tables."""
    tables = read_tables(stream, alphabet, table_count)
    return interleaved(stream.section(), [tables[choice] for choice in choices])


def rice(stream, n):
    if n == 0:
        return []
    shift, shifts, shift_model = 0, [], NumberModel()
    for first in range(0, n, RICE_GROUP):
        shift += stream.signed(shift_model)
        require(0 <= shift <= 24, "a Rice shift is from 0 to 24")
        shifts += [shift] * min(RICE_GROUP, n - first)
    high_bits = Bits(stream.section())
    low_bits = stream.attached_bits(sum(shifts))
    numbers = []
    for shift in shifts:
        high = 0
        while not high_bits.take(1):
            high += 1
        numbers.append(high << shift | low_bits.take(shift))
    high_bits.finish()
    require(not high_bits.take(-high_bits.position % 8), "high parts end with the last one")
    require(max(numbers) < 2**31, "a Rice number is below 2^31")
    return numbers


class Running:
    """A running code, whose numbers are below `limit`."""

    def __init__(self, stream, limit):
        self.stream = stream
        self.limit = limit
        self.models = defaultdict(NumberModel)
        self.tracks = {}
        self.last_mean = 0

    def read(self, track=0):
        mean, seen = self.tracks.get(track, (self.last_mean, 0))
        w = mean.bit_length()
        shift = max(w - 9, 0)
        model = max(w - 5, 0) if w <= 8 else 4 + (mean >> w - 2) % 2
        value = (self.stream.number(self.models[model]) << shift) + self.stream.raw(shift)
        require(value < self.limit, "a running number is below its code's limit")
        goal = 256 * min(value, 2**50)
        if seen > 0:
            goal = min(goal, 8 * (mean + 256))
        seen = min(seen + 1, 16)
        self.last_mean = mean + (goal - mean >> seen.bit_length() - 1)
        self.tracks[track] = self.last_mean, seen
        return value


def after_gaps(gaps):
    """The positions that are reached by skipping each of `gaps` in turn."""
    return [end - 1 for end in accumulate(gap + 1 for gap in gaps)]
