"""Letting Flower's own strategies use the mean of the packets, so that no reply is decoded.

FedAvg needs nothing of the replies' arrays but their weighted mean, and FedAdam and its like only
take a step towards that mean. Such a strategy is therefore given one reply, which holds the mean.
That is done only where `aggregate_train` is known to be Flower's. Any other code may read the
replies, so it gets them all, and each is decoded when it is read.
"""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeAlias

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from shoestring.flower._server.message_api.lazy_arrays import find_packed_reply, make_lazy_record
from shoestring.flower._server.packet_mean import PacketMean
from shoestring.flower._server.strategies import StrategyView, find_definers
from shoestring.flower._wire.records import make_record, to_arrays

Outcome: TypeAlias = tuple[ArrayRecord | None, MetricRecord | None]

# These get the mean from FedAvg through `super()`, and never look at the replies.
_OPTIMIZERS = (flower.FedAdagrad, flower.FedAdam, flower.FedAvgM, flower.FedYogi)
# These hand the replies to the strategy that they wrap, and read no arrays.
_WRAPPERS = (
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
    flower.DifferentialPrivacyClientSideFixedClipping,
)


def aggregate_train(
    strategy: Any, mean: PacketMean, server_round: int, replies: list[Message]
) -> Outcome:
    """Gives what `strategy.aggregate_train` gives, using `mean` where that is safe."""
    definers = find_definers(strategy, "aggregate_train")
    reader = next((kind for kind in definers if kind not in _OPTIMIZERS), None)
    if reader in _WRAPPERS:
        inner = strategy.strategy
        inner_view = StrategyView(inner, aggregate_train=partial(aggregate_train, inner, mean))
        view = StrategyView(strategy, strategy=inner_view)
        return type(strategy).aggregate_train(view, server_round, replies)
    if reader is flower.FedAvg:
        merger = _ReplyMerger(strategy, mean, is_mean_needed=definers[0] is not reader)
        view = StrategyView(
            strategy,
            _check_and_log_replies=merger.check_and_merge,
            train_metrics_aggr_fn=merger.aggregate_metrics,
        )
        arrays, metrics = type(strategy).aggregate_train(view, server_round, replies)
        return arrays if merger.result is None else merger.result, metrics
    mean.clear()
    return strategy.aggregate_train(server_round, replies)


def read_weight(content: RecordDict, key: str | None) -> float:
    """Gives a reply's weight, or 0 if it has none. The strategy is left to complain of that."""
    weight = next((r[key] for r in content.metric_records.values() if key and key in r), 0)
    return 0 if isinstance(weight, list) else weight


class _ReplyMerger:
    """The steps of `FedAvg.aggregate_train` that come before and after it averages the arrays.

    Both may be the user's code, so both see the real replies. Only the average sees the merged one.

    Attributes:
        result: The mean, unless it is needed by an optimizer. FedAvg itself would only copy it.
    """

    def __init__(self, strategy: Any, mean: PacketMean, *, is_mean_needed: bool) -> None:
        self._strategy, self._mean, self._is_mean_needed = strategy, mean, is_mean_needed
        self.result: ArrayRecord | None = None
        self._contents: list[RecordDict] = []

    def check_and_merge(
        self, replies: Iterable[Message], **options: Any
    ) -> tuple[list[Message], list[Message]]:
        """Has the strategy sort valid replies from failures, and merges the valid ones."""
        valid, failed = self._strategy._check_and_log_replies(replies, **options)
        self._contents = [reply.content for reply in valid]
        weight_key = self._strategy.weighted_by_key
        if (arrays := _average_packets(self._contents, self._mean, weight_key)) is None:
            self._mean.clear()
            return valid, failed
        if not self._is_mean_needed:
            self.result, arrays = arrays, ArrayRecord()
        merged = copy.copy(valid[0])
        merged.content = RecordDict({"arrays": arrays, "metrics": MetricRecord({weight_key: 1})})
        return [merged], failed

    def aggregate_metrics(self, contents: list[RecordDict], weight_key: str) -> MetricRecord:
        """Has the strategy aggregate the metrics of the real replies."""
        return self._strategy.train_metrics_aggr_fn(self._contents or contents, weight_key)


def _average_packets(
    contents: list[RecordDict], mean: PacketMean, weight_key: str
) -> ArrayRecord | None:
    """Gives the mean of the contents' arrays, or None if they must be decoded for that."""
    replies = []
    for content in contents:
        records = list(content.array_records.values())
        if len(records) != 1 or (reply := find_packed_reply(records[0])) is None:
            return None
        replies.append(reply)
    weights = [read_weight(content, weight_key) for content in contents]
    if not (arrays := to_arrays(mean.finish(replies, weights))):
        return None
    if not replies[0].list_keys(exact_only=True):
        return make_record({key: arrays[key] for key in replies[0].keys})
    # Flower's own code averages what travelled exactly, so integers come out as they do there.
    exact = [
        RecordDict(
            {
                "arrays": make_lazy_record(reply, exact_only=True),
                "metrics": MetricRecord({weight_key: weight}),
            }
        )
        for reply, weight in zip(replies, weights, strict=True)
    ]
    arrays.update(aggregate_arrayrecords(exact, weight_key))
    return make_record({key: arrays[key] for key in replies[0].keys})
