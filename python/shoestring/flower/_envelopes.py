"""Where a parcel goes in a Flower message. Contents may be shared, so none is changed."""

from collections.abc import Iterable, Mapping
from typing import Any

from flwr import common
from flwr.common import ConfigRecord, Message, RecordDict

from shoestring.flower._parcel import ADD_THE_MOD, ADD_THE_WRAPPER, KEY, Parcel
from shoestring.flower._records import make_array, record_of
from shoestring.flower._updates import Clipping

_MOD_FAILED_PRECONDITION = 6  # one of Flower's error codes
# The legacy API passes on no records but its own.
_LEGACY_METRICS = "fitres.metrics"


def model_key(content: RecordDict) -> str:
    """Gives the key of the array record that holds packets, or else of the largest."""
    records = content.array_records

    def rank(key: str) -> tuple[bool, int]:
        stypes = {array.stype for array in records[key].values()}
        return bool(stypes & {ADD_THE_MOD, ADD_THE_WRAPPER}), records[key].count_bytes()

    return max(records, key=rank)


def carrying(content: RecordDict, key: str, parcel: Parcel, stype: str) -> RecordDict:
    """Gives the content with the parcel in place of the record `key`."""
    content = RecordDict(dict(content))
    content[key] = record_of({KEY: make_array("uint8", [len(parcel.data)], stype, parcel.data)})
    place = _LEGACY_METRICS if _LEGACY_METRICS in content else KEY
    content[place] = ConfigRecord({**content.config_records.get(place, {}), KEY: parcel.note})
    return content


def opened(content: RecordDict) -> tuple[RecordDict, Any, bytes]:
    """Gives the content without the note, the note or None, and the packets."""
    arrays = list(content.array_records[model_key(content)].values())
    content = RecordDict(dict(content))
    for place, record in content.config_records.items():
        if KEY in record:
            if place == KEY:
                del content[place]
            else:
                content[place] = ConfigRecord({k: v for k, v in record.items() if k != KEY})
            return content, record[KEY], arrays[-1].data if arrays else b""
    return content, None, b""


def clipping_in(configs: Iterable[Mapping[str, Any]], strategy: Any) -> Clipping | None:
    """Gives the bound that Flower's wrappers for differential privacy have nodes clip to.

    The key alone does not tell, as an app may have its own for gradients.
    """
    layers = [strategy]
    for layer in layers:  # It grows by the strategies that a layer holds, under any name.
        held = vars(layer).values()
        layers += [s for s in held if hasattr(s, "aggregate_evaluate") and s not in layers]
    own = [getattr(layer, "clipping_norm", None) for layer in layers]
    norms = (config.get("clipping_norm") for config in configs)
    return next((Clipping(n) for n in norms if isinstance(n, int | float) and n in own), None)


def failure(cause: str, message: Message) -> Message:
    """Gives a reply that counts as the node's failure."""
    return Message(common.Error(_MOD_FAILED_PRECONDITION, cause), reply_to=message)
