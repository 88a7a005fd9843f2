"""The named codecs beside the originals, on one matrix."""

from collections.abc import Callable, Iterator
from functools import partial

import baselines
import shoestring
from baselines import Job
from corpus.update import Update, size_of
from rivals import ours
from shoestring._demo.network import Weights
from speed import as_one_matrix
from tables import print_table
from timing import speeds

_HIVEMIND = {
    "raw": "NONE",
    "fp16": "FLOAT16",
    "meanstd16": "MEANSTD_16BIT",
    "uniform8": "UNIFORM_8BIT",
    "uniform8(upstream)": "UNIFORM_8BIT",
    "quantile8": "QUANTILE_8BIT",
    "quantile8(upstream)": "QUANTILE_8BIT",
    "blockwise8": "BLOCKWISE_8BIT",
}
_ALONE = ("bf16", "signsplit8", "exp8")


def report(update: Update, repeats: int) -> None:
    """Prints each codec's speed, and how many times faster than its peer it is."""
    headings = ["Recipe", "Encode MB/s", "Decode MB/s", "Peer", "Encode ratio", "Decode ratio"]
    print_table(headings, _rows(as_one_matrix(update.difference), repeats))


def _rows(values: Weights, repeats: int) -> Iterator[list[str]]:
    def race(run: Callable[[], object], peer: Job | None) -> tuple[str, str]:
        theirs = [peer.run] if peer and callable(peer.run) else []
        our, *their = speeds([run, *theirs], size_of(values), repeats)
        return f"{our:,.0f}", f"{our / their[0]:.1f}×" if their else ""

    def row(recipe: str, encoder: Job | None = None, decoder: Job | None = None) -> list[str]:
        encode = partial(shoestring.pack, values, policy=recipe, threads=1)
        rates, ratios = zip(
            race(encode, encoder), race(partial(ours.unpack, encode()), decoder), strict=True
        )
        return [f"`{recipe}`", *rates, encoder.name if encoder else "", *ratios]

    for recipe, codec in _HIVEMIND.items():
        yield row(recipe, *_hivemind(values, codec))
    for recipe in _ALONE:
        yield row(recipe)
    yield row("topk(0.01)+signsplit8", baselines.top_k(values))


def _hivemind(values: Weights, codec: str) -> list[Job]:
    try:
        from rivals import hivemind_codecs

        encode = partial(hivemind_codecs.encode, values, codec)
        return [Job(f"hivemind {codec}", encode), Job("", encode().decode)]
    except ImportError:
        return [Job(f"hivemind {codec} is missing", 0)]
