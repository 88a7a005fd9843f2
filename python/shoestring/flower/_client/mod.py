"""The mod that puts a node's side into a `ClientApp`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from flwr.common import Context, Message, MetricRecord, RecordDict

from shoestring import Error
from shoestring._arrays import Arrays
from shoestring.flower._client.privacy import holds_privacy_mod, is_inside_privacy_mod
from shoestring.flower._client.replica import BaseLoader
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
    NEEDS_SECAGG,
    NEEDS_SUMMABLE,
    REPLICA_LOST,
    REPLICA_LOST_BY,
    RUN_IS_OVER,
    UPLINK_TYPE,
    Payload,
)
from shoestring.flower._wire.records import make_record, to_array
from shoestring.flower._wire.secure_sum import SecureSum

_App: TypeAlias = Callable[[Message, Context], Message]

_RESULT, _EXAMPLES = "fitres.parameters", "fitres.num_examples"  # a legacy result's records

_WRONG_ORDER = (
    "a mod for differential privacy is listed before this one, where it would clip packets and not "
    "arrays: put shoestring.flower.compression_mod() first in the ClientApp's mods"
)


def compression_mod(
    *,
    state_dir: str | os.PathLike[str] | None = None,
    base: Arrays | Callable[[Context], Arrays] | None = None,
) -> Callable[[Message, Context, _App], Message]:
    """Makes a mod that unpacks the server's model on a node, and packs the trained one.

    The app's train and evaluate functions see plain arrays. The mod takes no budget, since the
    server sets those through `Compressed`.

    Args:
        state_dir: A folder for the node's replica and residual. By default they are in the node's
            context, or in Flower's home folder if they are large. They are removed when the run
            ends.
        base: The `base` that `Compressed` has, or a function that gives it from the node's context.
            The function is called only when a message needs the base.

    Returns:
        A mod to list first in the `ClientApp`'s mods, or second after `secaggplus_mod`.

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
        load_base = None if base is None else lambda: base(context) if callable(base) else base
        with NodeStorage(context, folder) as storage:
            is_training = category == "train"
            return _run_app(
                call_next, message, context, storage, load_base, is_training=is_training
            )

    return mod


def _run_app(
    app: _App,
    message: Message,
    context: Context,
    storage: NodeStorage,
    load_base: BaseLoader | None,
    *,
    is_training: bool,
) -> Message:
    """Calls the app with the model unpacked, and packs the one that it has trained."""
    key, secure_sum = find_model_key(message.content), _find_secure_sum(message.content, context)

    def fail(error: Error) -> Message:
        cause = log_failure(error).replace(REPLICA_LOST, REPLICA_LOST_BY.format(context.node_id))
        if secure_sum is not None:  # Flower's mod takes no failure, and would hide the cause.
            raise Error(cause) from None
        return make_failure(cause, message)

    try:
        content, payload = _require_payload(message.content)
        is_private = holds_privacy_mod(app)
        client_round = ClientRound(
            payload, storage, load_base, is_training=is_training, is_private=is_private
        )
        if client_round.is_summed != (secure_sum is not None):
            raise Error(NEEDS_SECAGG if client_round.is_summed else NEEDS_SUMMABLE)
    except Error as error:
        return fail(error)
    content[key] = make_record(client_round.model)
    message.content = content
    if is_training:
        storage.count_training()

    reply = app(message, context)
    if is_training and reply.has_content():
        try:
            if secure_sum is None:
                reply.content = _pack_content(reply.content, key, client_round)
            else:
                reply.content = _make_summable(reply.content, client_round, secure_sum)
        except Error as error:
            return fail(error)
    elif reply.has_content() and storage.has_files:
        reply.content = insert_header(reply.content, HAS_FILES)
    return reply


def _require_payload(content: RecordDict) -> tuple[RecordDict, Payload]:
    if is_inside_privacy_mod():
        raise Error(_WRONG_ORDER)
    content, payload = extract_payload(content)
    if payload is None:
        raise Error(NO_WRAPPER)
    return content, payload


def _find_secure_sum(content: RecordDict, context: Context) -> SecureSum | None:
    """Gives the settings of Flower's `secaggplus_mod`, if that has passed this message on."""
    configs = content.config_records.get("secaggplus_configs")
    state = context.state.config_records.get("secaggplus_state")
    if configs is None or state is None or "stage" in configs:  # It takes the stage out.
        return None
    names = "max_weight", "clipping_range", "target_range", "mod_range"
    return SecureSum(*(state[name] for name in names))


def _make_summable(
    content: RecordDict, client_round: ClientRound, secure_sum: SecureSum
) -> RecordDict:
    """Puts the words in a legacy result, where `secaggplus_mod` looks for the model."""
    if _RESULT not in content or _EXAMPLES not in content:
        raise Error("under secure aggregation, the app must be a client_fn's Client")
    examples = int(content[_EXAMPLES]["num_examples"])
    header, words = client_round.pack_summand(content[_RESULT], examples, secure_sum.max_weight)
    content = insert_header(content, header)
    content[_RESULT] = make_record({KEY: to_array(secure_sum.to_floats(words))})
    content[_EXAMPLES] = MetricRecord({"num_examples": secure_sum.stated_weight})
    return content


def _pack_content(content: RecordDict, sent_key: str, client_round: ClientRound) -> RecordDict:
    records = content.array_records
    if not records:
        return content
    key = sent_key if sent_key in records else find_model_key(content)
    # The legacy API sends a placeholder where a client gives no arrays.
    arrays = {name: array for name, array in records[key].items() if name != "_empty"}
    return insert_payload(content, key, client_round.pack_reply(arrays), UPLINK_TYPE)
