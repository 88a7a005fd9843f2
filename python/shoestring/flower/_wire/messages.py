"""Where a parcel goes in a Flower message. Contents may be shared, so none is changed."""

from typing import Any

from flwr import common
from flwr.common import ConfigRecord, Message, RecordDict

from shoestring.flower._wire.headers import ADD_THE_MOD, ADD_THE_WRAPPER, KEY, Payload
from shoestring.flower._wire.records import make_array, record_of

_MOD_FAILED_PRECONDITION = 6  # one of Flower's error codes
# The legacy API passes on no records but its own.
_LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")


def model_key(content: RecordDict) -> str:
    """Gives the key of the array record that holds packets, or else of the largest."""
    records = content.array_records

    def rank(key: str) -> tuple[bool, int]:
        stypes = {array.stype for array in records[key].values()}
        return bool(stypes & {ADD_THE_MOD, ADD_THE_WRAPPER}), records[key].count_bytes()

    return max(records, key=rank)


def carrying(content: RecordDict, key: str, parcel: Payload, stype: str) -> RecordDict:
    """Gives the content with the parcel in place of the record `key`."""
    content = with_note(content, parcel.note)
    content[key] = record_of({KEY: make_array("uint8", [len(parcel.data)], stype, parcel.data)})
    return content


def opened(content: RecordDict) -> tuple[RecordDict, Any, bytes]:
    """Gives the content without the note, the note or None, and the packets."""
    arrays = list(content.array_records[model_key(content)].values())
    content, note = without_note(content)
    return content, note, arrays[-1].data if arrays and note is not None else b""


def with_note(content: RecordDict, note: str) -> RecordDict:
    """Puts the note in a config record that is there, since Flower's mods insist on just one."""
    content = RecordDict(dict(content))
    configs = content.config_records
    place = next((key for key in (*_LEGACY_METRICS, *configs) if key in configs), KEY)
    content[place] = ConfigRecord({**configs.get(place, {}), KEY: note})
    return content


def without_note(content: RecordDict) -> tuple[RecordDict, Any]:
    """Undoes `with_note`. The note is None if there is none."""
    content = RecordDict(dict(content))
    for place, record in content.config_records.items():
        if KEY in record:
            if place == KEY and len(record) == 1:
                del content[place]
            else:
                content[place] = ConfigRecord({k: v for k, v in record.items() if k != KEY})
            return content, record[KEY]
    return content, None


def failure(cause: str, message: Message) -> Message:
    """Gives a reply that counts as the node's failure."""
    return Message(common.Error(_MOD_FAILED_PRECONDITION, cause), reply_to=message)
