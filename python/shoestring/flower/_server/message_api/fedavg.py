"""Replies that stay packets in the message API, and the FedAvg that averages them so."""

from abc import abstractmethod
from collections.abc import Callable, Collection, ItemsView, Iterable, ValuesView
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from shoestring.flower._server.packed_reply import PackedReply
from shoestring.flower._server.packet_mean import Reply, mean_of
from shoestring.flower._wire.records import make_array, record_of, to_arrays

_PLACEHOLDER = make_array("", (), "", b"")


class _Undecoded(ArrayRecord):
    """A record that knows its keys, and asks `_decoded` for its arrays."""

    def __init__(self, keys: Iterable[str]) -> None:
        super().__init__()
        for key in keys:
            ArrayRecord.__setitem__(self, key, _PLACEHOLDER)

    def values(self) -> ValuesView[Array]:
        """As `ArrayRecord.values`."""
        return self._decoded().values()

    def items(self) -> ItemsView[str, Array]:
        """As `ArrayRecord.items`."""
        return self._decoded().items()

    def __getitem__(self, key: str) -> Array:
        return self._decoded()[key]

    @abstractmethod
    def _decoded(self) -> ArrayRecord:
        """Gives a plain record."""


class LazyRecord(_Undecoded):
    """A reply's arrays. When one is touched or copied, all are decoded and this turns plain."""

    def __init__(self, unread: Reply) -> None:
        super().__init__(unread.update.keys)
        self.unread = unread

    def copy(self) -> ArrayRecord:
        """As `ArrayRecord.copy`."""
        return self._decoded().copy()

    def __setitem__(self, key: str, value: Array) -> None:
        self._decoded()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._decoded()[key]

    def __eq__(self, other: object) -> bool:
        return self._decoded() == (other.copy() if isinstance(other, LazyRecord) else other)

    def __repr__(self) -> str:
        return repr(self._decoded())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`copy` and `pickle` call this."""
        return ArrayRecord, (), None, None, iter(self._decoded().items())

    def deflate(self) -> bytes:
        """As `ArrayRecord.deflate`, which writes the name of the class."""
        return self._decoded().deflate()

    def _decoded(self) -> ArrayRecord:
        if (unread := vars(self).get("unread")) is not None:  # A bound method may outlive it.
            arrays = unread.update.arrays()
            del self.unread
            self.__class__ = ArrayRecord
            self.update(arrays)
        return self


class _StreamedRecord(_Undecoded):
    """The arrays that the packets' mean leaves out. It keeps none, so FedAvg holds one reply."""

    def __init__(self, update: PackedReply, averaged: Collection[str]) -> None:
        super().__init__(key for key in update.keys if key not in averaged)
        self._update, self._averaged = update, averaged

    def _decoded(self) -> ArrayRecord:
        return record_of(self._update.arrays_without(self._averaged) if self.keys() else {})


class PacketFedAvg(FedAvg):
    """Takes the lossy tensors' mean from their packets, and leaves all else to FedAvg."""

    train_metrics_aggr_fn: Callable[[list[RecordDict], str], MetricRecord]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """As `FedAvg.aggregate_train`."""
        replies = list(replies)
        checks = (getattr(kind, "_check_and_log_replies", None) for kind in (type(self), FedAvg))
        if len(set(checks)) > 1:  # The strategy may read or drop replies there.
            return super().aggregate_train(server_round, replies)
        sound = [reply for reply in replies if reply.has_content()]
        contents = [reply.content for reply in sound]
        unread = [_unread(content) for content in contents]
        weights = [weight_of(content, self.weighted_by_key) for content in contents]
        mean = to_arrays(mean_of(zip(unread, weights, strict=True)))

        own_metrics = self.train_metrics_aggr_fn
        try:
            self.train_metrics_aggr_fn = lambda _, key: own_metrics(contents, key)
            for reply, content, each in zip(sound, contents, unread, strict=True):
                if each is not None:
                    streamed = dict.fromkeys(
                        content.array_records, _StreamedRecord(each.update, mean)
                    )
                    reply.content = RecordDict({**content, **streamed})
            arrays, metrics = super().aggregate_train(server_round, replies)
        finally:
            self.train_metrics_aggr_fn = own_metrics
            for reply, content in zip(sound, contents, strict=True):
                reply.content = content
        if mean and arrays is not None and unread[0] is not None:
            keys = unread[0].update.keys
            arrays = record_of({key: mean[key] if key in mean else arrays[key] for key in keys})
        return arrays, metrics


def weight_of(content: RecordDict, key: str | None) -> float:
    """Gives 0 if there is no such metric, which the strategy is left to complain of."""
    weight = next((r[key] for r in content.metric_records.values() if key and key in r), 0)
    return 0 if isinstance(weight, list) else weight


def _unread(content: RecordDict) -> Reply | None:
    records = list(content.array_records.values())
    return records[0].unread if len(records) == 1 and isinstance(records[0], LazyRecord) else None
