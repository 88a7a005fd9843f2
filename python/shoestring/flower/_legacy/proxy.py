"""The legacy API's route to one client for one round."""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from flwr import common
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters
from flwr.server.client_proxy import ClientProxy

from shoestring.flower._legacy.fedavg import LazyParameters, weight_of
from shoestring.flower._server.round import ServerRound
from shoestring.flower._server.state import Peer
from shoestring.flower._wire.headers import (
    ADD_THE_MOD,
    KEY,
    LOST_THE_MODEL,
    RUN_IS_OVER,
    SECONDS_TO_END,
)
from shoestring.flower._wire.records import parameters_of

Ins = TypeVar("Ins", FitIns, EvaluateIns)
_Res = TypeVar("_Res", FitRes, EvaluateRes)

# A NumPyClient reads .npy whatever the type is said to be, and NumPy quotes a dtype that it lacks.
_HEADER = repr({"descr": ADD_THE_MOD, "shape": (), "fortran_order": False}).encode()
_NOTICE: bytes = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(_HEADER)) + _HEADER


class CompressingProxy(ClientProxy):
    """Stands for `proxy`, and gives its results decoded, since some servers read them directly.

    Attributes:
        is_called: False if the server has sent the instructions by another route.
    """

    def __init__(self, proxy: ClientProxy, exchange: ServerRound, strategy: Any) -> None:
        self.proxy, self.is_called = proxy, False
        self._exchange, self._strategy = exchange, strategy
        self._loaded: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("proxy"), name)

    def load(self, ins: Ins) -> Ins:
        """Gives the instructions with a parcel in place of the model."""
        parcel = self._exchange.parcel(self.cid)
        notice: list[bytes] = [_NOTICE] if self._exchange.needs_everything(self.cid) else []
        parameters = Parameters([*notice, parcel.data], ADD_THE_MOD)
        self._loaded = replace(ins, parameters=parameters, config={**ins.config, KEY: parcel.note})
        return self._loaded

    def send_full_copy(self, group_id: int) -> Any:
        """Gives the result of a second try, for a client that has lost the model."""
        self._exchange.forget(self.cid)
        ins = self.load(self._loaded)
        return (self.fit if isinstance(ins, FitIns) else self.evaluate)(ins, None, group_id)

    def open(self, result: FitRes) -> FitRes:
        """Gives the result with plain tensors. Raises `Error` if it cannot be used."""
        metrics, data = dict(result.metrics), b"".join(result.parameters.tensors)
        weight = weight_of(result, self._strategy)
        unread = self._exchange.accept(self.cid, metrics.pop(KEY, None), data, weight)
        update = unread.update
        parameters = (
            LazyParameters.of(unread) if update.is_plain else parameters_of(update.arrays())
        )
        return replace(result, parameters=parameters, metrics=metrics)

    def fit(self, ins: FitIns, timeout: float | None, group_id: int | None) -> FitRes:
        """As the proxy's own."""
        result = self._deliver(lambda ins: self.proxy.fit(ins, timeout, group_id), ins)
        return self.open(result) if result.status.code == Code.OK else result

    def evaluate(
        self, ins: EvaluateIns, timeout: float | None, group_id: int | None
    ) -> EvaluateRes:
        """As the proxy's own."""
        return self._deliver(lambda ins: self.proxy.evaluate(ins, timeout, group_id), ins)

    def get_properties(self, *args: Any, **kwargs: Any) -> common.GetPropertiesRes:
        """As the proxy's own."""
        return self.proxy.get_properties(*args, **kwargs)

    def get_parameters(self, *args: Any, **kwargs: Any) -> common.GetParametersRes:
        """As the proxy's own."""
        return self.proxy.get_parameters(*args, **kwargs)

    def reconnect(self, *args: Any, **kwargs: Any) -> common.DisconnectRes:
        """As the proxy's own."""
        return self.proxy.reconnect(*args, **kwargs)

    def _deliver(self, call: Callable[[Ins], _Res], ins: Ins, *, may_retry: bool = True) -> _Res:
        self.is_called = True
        try:
            result = call(ins)
        except Exception as error:
            if not self._should_retry(str(error), may_retry):
                raise
        else:
            if result.status.code == Code.OK:
                return result
            if not self._should_retry(result.status.message, may_retry):
                return result
        return self._deliver(call, self.load(ins), may_retry=False)

    def _should_retry(self, cause: str, may_retry: bool) -> bool:
        if may_retry and LOST_THE_MODEL in cause:
            self._exchange.forget(self.cid)
            return True
        self._exchange.fail(self.cid, cause)
        return False


def end_run_on_disconnect(proxy: ClientProxy, peer: Peer) -> None:
    """Has the client remove its files when the server lets it go, which no strategy hears of."""
    if not hasattr(proxy, "grid"):  # It is not a ClientApp's, and so has no files.
        return

    def reconnect(*args: Any, **kwargs: Any) -> common.DisconnectRes:
        del proxy.reconnect
        with suppress(Exception):  # The reply is no evaluation, so Flower raises even on success.
            if peer.may_have_files:
                ins = EvaluateIns(Parameters([], ""), {KEY: RUN_IS_OVER})
                proxy.evaluate(ins, SECONDS_TO_END, None)
        return proxy.reconnect(*args, **kwargs)

    proxy.reconnect = reconnect
