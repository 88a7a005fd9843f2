"""The client's side in Flower: a mod for a `ClientApp`, and a wrapper for `start_client`."""

import os
from collections.abc import Callable
from dataclasses import replace
from logging import ERROR, INFO
from pathlib import Path
from typing import TypeAlias, TypeVar

from flwr import common
from flwr.client import Client, NumPyClient
from flwr.common import (
    Code,
    Context,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Message,
    Parameters,
    RecordDict,
    Status,
    log,
)

from shoestring import Error
from shoestring.flower._client.privacy import holds_privacy_mod, is_inside_privacy_mod
from shoestring.flower._client.round import ClientRound
from shoestring.flower._client.storage import NodeStorage
from shoestring.flower._wire.headers import (
    ADD_THE_WRAPPER,
    HAS_FILES,
    KEY,
    LOST_THE_MODEL,
    RUN_IS_OVER,
    WHO_HAS_LOST,
    Payload,
)
from shoestring.flower._wire.messages import carrying, failure, model_key, opened, with_note
from shoestring.flower._wire.records import arrays_in, parameters_of, record_of

_App: TypeAlias = Callable[[Message, Context], Message]
_Ins = TypeVar("_Ins", FitIns, EvaluateIns)

_NO_WRAPPER = (
    "this client packs its updates, but the server sent a plain model: "
    "wrap its strategy in shoestring.flower.Compressed"
)
_WRONG_ORDER = (
    "a mod for differential privacy is listed before this one, where it would clip packets and not "
    "arrays: put shoestring.flower.compression_mod() first in the ClientApp's mods"
)


def compression_mod(
    *, state_dir: str | os.PathLike[str] | None = None
) -> Callable[[Message, Context, _App], Message]:
    """Gives a mod that unpacks the server's model and packs the trained one. List it first.

    The server sets the budgets, through `Compressed`.

    Args:
        state_dir: A folder for the node's replica and residual. By default they are in the node's
            context, or in Flower's home folder if they are large. They are removed when the run
            ends.
    """
    folder = None if state_dir is None else Path(state_dir).expanduser()

    def mod(message: Message, context: Context, call_next: _App) -> Message:
        category = message.metadata.message_type.partition(".")[0]
        if category not in ("train", "evaluate"):
            return call_next(message, context)
        if any(
            record.get(KEY) == RUN_IS_OVER for record in message.content.config_records.values()
        ):
            NodeStorage(context, folder).end_run()
            return Message(RecordDict(), reply_to=message)
        if not message.content.array_records:
            return call_next(message, context)
        with NodeStorage(context, folder) as storage:
            return _serve(message, context, call_next, storage, is_training=category == "train")

    return mod


class CompressedClient(Client):
    """Does what `compression_mod` does for `start_client`, which takes no mods. State is in memory.

    Args:
        client: A `Client` or a `NumPyClient`, such as any of FL4Health's.
    """

    def __init__(self, client: Client | NumPyClient) -> None:
        if not isinstance(client, Client | NumPyClient):
            raise Error(f"expected a Client or a NumPyClient, not {type(client).__name__}")
        self._client = client.to_client()
        self._storage: dict[str, bytes] = {}

    def get_properties(self, ins: common.GetPropertiesIns) -> common.GetPropertiesRes:
        """As the client's own."""
        return self._client.get_properties(ins)

    def get_parameters(self, ins: common.GetParametersIns) -> common.GetParametersRes:
        """As the client's own."""
        return self._client.get_parameters(ins)

    def fit(self, ins: FitIns) -> FitRes:
        """Unpacks, trains and packs."""
        entry = self._open(ins)
        if isinstance(entry, str):
            return _failed_fit(entry)
        visit, plain = entry
        result = self._client.fit(plain)
        if result.status.code != Code.OK:
            return result
        try:
            parcel = visit.answer(arrays_in(result.parameters))
        except Error as error:
            return _failed_fit(_logged(error))
        parameters = Parameters([parcel.data], ADD_THE_WRAPPER)
        return replace(result, parameters=parameters, metrics={**result.metrics, KEY: parcel.note})

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        """Unpacks and evaluates."""
        entry = self._open(ins)
        if isinstance(entry, str):
            return EvaluateRes(Status(Code.EVALUATE_NOT_IMPLEMENTED, entry), 0.0, 0, {})
        return self._client.evaluate(entry[1])

    def _open(self, ins: _Ins) -> tuple[ClientRound, _Ins] | str:
        """Gives the cause in place of a passing failure, since an exception ends the client."""
        if KEY not in ins.config:
            raise Error(_NO_WRAPPER)
        config = dict(ins.config)
        try:
            visit = ClientRound(
                Payload(str(config.pop(KEY)), ins.parameters.tensors[-1]), self._storage
            )
        except Error as error:
            return _logged(error)
        return visit, type(ins)(parameters_of(visit.model), config)


def _serve(
    message: Message, context: Context, app: _App, storage: NodeStorage, *, is_training: bool
) -> Message:
    key = model_key(message.content)
    try:
        content, parcel = _open(message.content)
        visit = ClientRound(parcel, storage, is_private=holds_privacy_mod(app))
    except Error as error:
        cause = _logged(error).replace(LOST_THE_MODEL, WHO_HAS_LOST.format(context.node_id))
        return failure(cause, message)
    content[key] = record_of(visit.model)
    message.content = content
    if is_training:
        storage.count_training()

    reply = app(message, context)
    if is_training and reply.has_content():
        try:
            reply.content = _seal(reply.content, key, visit)
        except Error as error:
            return failure(_logged(error), message)
    elif reply.has_content() and storage.has_files:
        reply.content = with_note(reply.content, HAS_FILES)
    return reply


def _open(content: RecordDict) -> tuple[RecordDict, Payload]:
    if is_inside_privacy_mod():
        raise Error(_WRONG_ORDER)
    if "secaggplus_configs" in content:
        raise Error("packets cannot be summed under secure aggregation; use one or the other")
    content, note, data = opened(content)
    if note is None:
        raise Error(_NO_WRAPPER)
    return content, Payload(note, data)


def _seal(content: RecordDict, sent_key: str, visit: ClientRound) -> RecordDict:
    records = content.array_records
    if not records:
        return content
    key = sent_key if sent_key in records else model_key(content)
    # The legacy API stands a placeholder in for no arrays.
    arrays = {name: array for name, array in records[key].items() if name != "_empty"}
    return carrying(content, key, visit.answer(arrays), ADD_THE_WRAPPER)


def _failed_fit(cause: str) -> FitRes:
    """The legacy API has no other code for a failure."""
    return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, cause), Parameters([], ""), 0, {})


def _logged(error: Error) -> str:
    if str(error) == LOST_THE_MODEL:
        log(INFO, "%s; asking for a full copy", error)
        return str(error)
    cause = f"shoestring: {type(error).__name__}: {error}"
    log(ERROR, "%s", cause)
    return cause
