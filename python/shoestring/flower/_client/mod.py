"""The mod that puts a node's side into a `ClientApp`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from flwr.common import Context, Message, RecordDict

from shoestring import Error
from shoestring.flower._client.privacy import holds_privacy_mod, is_inside_privacy_mod
from shoestring.flower._client.round import NO_WRAPPER, ClientRound, log_failure
from shoestring.flower._client.storage import NodeStorage
from shoestring.flower._wire.messages import (
    extract_payload,
    find_model_key,
    insert_header,
    insert_payload,
    make_failure,
)
from shoestring.flower._wire.protocol import (
    HAS_FILES,
    KEY,
    REPLICA_LOST,
    REPLICA_LOST_BY,
    RUN_IS_OVER,
    UPLINK_TYPE,
    Payload,
)
from shoestring.flower._wire.records import make_record

_App: TypeAlias = Callable[[Message, Context], Message]

_WRONG_ORDER = (
    "a mod for differential privacy is listed before this one, where it would clip packets and not "
    "arrays: put shoestring.flower.compression_mod() first in the ClientApp's mods"
)


def compression_mod(
    *, state_dir: str | os.PathLike[str] | None = None
) -> Callable[[Message, Context, _App], Message]:
    """Makes a mod that unpacks the server's model on a node, and packs the trained one.

    The app's train and evaluate functions see plain arrays. The mod takes no budget, since the
    server sets those through `Compressed`.

    Args:
        state_dir: A folder for the node's replica and residual. By default they are in the node's
            context, or in Flower's home folder if they are large. They are removed when the run
            ends.

    Returns:
        A mod to list first in the `ClientApp`'s mods.

    Examples:
        >>> from flwr.clientapp import ClientApp
        >>> from shoestring.flower import compression_mod
        >>> app = ClientApp(mods=[compression_mod()])
    """
    folder = None if state_dir is None else Path(state_dir).expanduser()

    def mod(message: Message, context: Context, call_next: _App) -> Message:
        category = message.metadata.message_type.partition(".")[0]
        if category not in ("train", "evaluate"):
            return call_next(message, context)
        configs = message.content.config_records.values()
        if any(config.get(KEY) == RUN_IS_OVER for config in configs):
            NodeStorage(context, folder).end_run()
            return Message(RecordDict(), reply_to=message)
        if not message.content.array_records:
            return call_next(message, context)
        with NodeStorage(context, folder) as storage:
            return _run_app(call_next, message, context, storage, is_training=category == "train")

    return mod


def _run_app(
    app: _App, message: Message, context: Context, storage: NodeStorage, *, is_training: bool
) -> Message:
    """Calls the app with the model unpacked, and packs the one that it has trained."""
    key = find_model_key(message.content)
    try:
        content, payload = _require_payload(message.content)
        client_round = ClientRound(payload, storage, is_private=holds_privacy_mod(app))
    except Error as error:
        cause = log_failure(error).replace(REPLICA_LOST, REPLICA_LOST_BY.format(context.node_id))
        return make_failure(cause, message)
    content[key] = make_record(client_round.model)
    message.content = content
    if is_training:
        storage.count_training()

    reply = app(message, context)
    if is_training and reply.has_content():
        try:
            reply.content = _pack_content(reply.content, key, client_round)
        except Error as error:
            return make_failure(log_failure(error), message)
    elif reply.has_content() and storage.has_files:
        reply.content = insert_header(reply.content, HAS_FILES)
    return reply


def _require_payload(content: RecordDict) -> tuple[RecordDict, Payload]:
    if is_inside_privacy_mod():
        raise Error(_WRONG_ORDER)
    if "secaggplus_configs" in content:
        raise Error("packets cannot be summed under secure aggregation; use one or the other")
    content, payload = extract_payload(content)
    if payload is None:
        raise Error(NO_WRAPPER)
    return content, payload


def _pack_content(content: RecordDict, sent_key: str, client_round: ClientRound) -> RecordDict:
    records = content.array_records
    if not records:
        return content
    key = sent_key if sent_key in records else find_model_key(content)
    # The legacy API sends a placeholder where a client gives no arrays.
    arrays = {name: array for name, array in records[key].items() if name != "_empty"}
    return insert_payload(content, key, client_round.pack_reply(arrays), UPLINK_TYPE)
