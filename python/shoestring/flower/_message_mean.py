"""Replies that stay packets in the message API, and the FedAvg that averages them so."""

from collections.abc import ItemsView, Iterable, ValuesView

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from shoestring.flower._records import make_array, record_of, to_arrays
from shoestring.flower._updates import Update, mean_of

_PLACEHOLDER = make_array("", (), "", b"")


class LazyRecord(ArrayRecord):
    """A reply's arrays, decoded when the first of them is touched."""

    def __init__(self, update: Update) -> None:
        super().__init__()
        self.unread: Update | None = None
        self.update(dict.fromkeys(update.keys, _PLACEHOLDER))
        self.unread = update

    def values(self) -> ValuesView[Array]:
        """As `ArrayRecord.values`."""
        self._read()
        return super().values()

    def items(self) -> ItemsView[str, Array]:
        """As `ArrayRecord.items`."""
        self._read()
        return super().items()

    def copy(self) -> ArrayRecord:
        """Gives a plain record."""
        return record_of(self)

    def __getitem__(self, key: str) -> Array:
        self._read()
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Array) -> None:
        self._read()
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        self._read()
        super().__delitem__(key)

    def __eq__(self, other: object) -> bool:
        return self.copy() == (other.copy() if isinstance(other, LazyRecord) else other)

    def __repr__(self) -> str:
        self._read()
        return super().__repr__()

    def _read(self) -> None:
        if self.unread is not None:
            arrays, self.unread = self.unread.arrays(), None
            self.update(arrays)


class PacketFedAvg(FedAvg):
    """Takes the mean from the packets, unless the strategy has touched a reply's arrays."""

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """As `FedAvg.aggregate_train`, which is still asked for the checks and the metrics."""
        replies = list(replies)
        contents = [(reply, reply.content) for reply in replies if reply.has_content()]
        mean = mean_of((_unread(c), weight_of(c, self.weighted_by_key)) for _, c in contents)
        if mean is None:
            return super().aggregate_train(server_round, replies)
        try:
            for reply, content in contents:
                hollow = dict.fromkeys(content.array_records, ArrayRecord())
                reply.content = RecordDict({**content, **hollow})
            _, metrics = super().aggregate_train(server_round, replies)
        finally:
            for reply, content in contents:
                reply.content = content
        return record_of(to_arrays(mean)), metrics


def weight_of(content: RecordDict, key: str | None) -> float:
    """Gives 0 if there is no such metric, which the strategy is left to complain of."""
    weight = next((r[key] for r in content.metric_records.values() if key and key in r), 0)
    return 0 if isinstance(weight, list) else weight


def _unread(content: RecordDict) -> Update | None:
    records = list(content.array_records.values())
    return records[0].unread if len(records) == 1 and isinstance(records[0], LazyRecord) else None
