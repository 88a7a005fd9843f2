"""Where a payload goes in a Flower message. Messages may share a content, so none is changed."""

from typing import Any

from flwr import common
from flwr.common import ConfigRecord, Message, RecordDict

from shoestring.flower._wire.protocol import DOWNLINK_TYPE, KEY, UPLINK_TYPE, Payload
from shoestring.flower._wire.records import make_array, make_record

_MOD_FAILED_PRECONDITION = 6  # one of Flower's error codes
# The legacy API passes on no records but its own.
_LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")


def find_model_key(content: RecordDict) -> str:
    """Gives the key of the array record that holds packets, or else of the largest."""
    records = content.array_records
    if len(records) == 1:
        return next(iter(records))

    def rank(key: str) -> tuple[bool, int]:
        stypes = {array.stype for array in records[key].values()}
        return bool(stypes & {DOWNLINK_TYPE, UPLINK_TYPE}), records[key].count_bytes()

    return max(records, key=rank)


def insert_payload(content: RecordDict, key: str, payload: Payload, stype: str) -> RecordDict:
    """Gives the content with the payload in place of the record `key`."""
    content = insert_header(content, payload.header)
    packets = make_array("uint8", [len(payload.packets)], stype, payload.packets)
    content[key] = make_record({KEY: packets})
    return content


def extract_payload(content: RecordDict) -> tuple[RecordDict, Payload | None]:
    """Gives the content without the header, and the payload if there is one."""
    arrays = list(content.array_records[find_model_key(content)].values())
    content, header = extract_header(content)
    return content, None if header is None else Payload(header, arrays[-1].data if arrays else b"")


def insert_header(content: RecordDict, header: str) -> RecordDict:
    """Gives the content with the header, in an existing config record: Flower's mods allow one."""
    content = RecordDict(dict(content))
    configs = content.config_records
    place = next((key for key in (*_LEGACY_METRICS, *configs) if key in configs), KEY)
    content[place] = ConfigRecord({**configs.get(place, {}), KEY: header})
    return content


def extract_header(content: RecordDict) -> tuple[RecordDict, Any]:
    """Gives the content without the header, and the unchecked header or None."""
    content = RecordDict(dict(content))
    for place, record in content.config_records.items():
        if KEY in record:
            if place == KEY and len(record) == 1:
                del content[place]
            else:
                content[place] = ConfigRecord({k: v for k, v in record.items() if k != KEY})
            return content, record[KEY]
    return content, None


def make_failure(cause: str, message: Message) -> Message:
    """Gives a reply to the message that counts as the node's failure."""
    return Message(common.Error(_MOD_FAILED_PRECONDITION, cause), reply_to=message)
