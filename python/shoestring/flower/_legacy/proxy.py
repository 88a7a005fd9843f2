"""The server's stand-in for one client in one round."""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from flwr import common
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters
from flwr.server.client_proxy import ClientProxy

from shoestring.flower._legacy.fedavg import read_weight
from shoestring.flower._legacy.lazy_tensors import make_lazy_parameters
from shoestring.flower._legacy.parameters import Ins, to_parameters
from shoestring.flower._server.nodes import NodeRecord
from shoestring.flower._server.round import ServerRound
from shoestring.flower._server.state import CLEANUP_SECONDS
from shoestring.flower._wire.protocol import DOWNLINK_TYPE, KEY, REPLICA_LOST, RUN_IS_OVER, Payload

_Res = TypeVar("_Res", FitRes, EvaluateRes)

# A NumPyClient that lacks the mod reads every tensor as .npy, whatever its type is said to be, and
# NumPy's error quotes a dtype that it does not know. So this tensor's dtype says what to do.
_NPY_HEADER = repr({"descr": DOWNLINK_TYPE, "shape": (), "fortran_order": False}).encode()
_MISSING_MOD_HINT: bytes = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(_NPY_HEADER)) + _NPY_HEADER


class CompressingProxy(ClientProxy):
    """Sends a client payloads, and opens its results at once, as some servers read them directly.

    Attributes:
        proxy: Flower's own proxy of the client.
        was_called: False if the server has sent the instructions by another route, as Flower's
            workflows do.
    """

    def __init__(self, proxy: ClientProxy, server_round: ServerRound, strategy: Any) -> None:
        self.proxy, self.was_called = proxy, False
        self._round, self._strategy = server_round, strategy
        self._last_ins: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("proxy"), name)

    def pack_instructions(self, ins: Ins) -> Ins:
        """Gives the instructions with a payload in place of the model."""
        header, packets = self._round.make_payload(self.cid)
        tensors = [_MISSING_MOD_HINT, packets] if self._round.is_sent_whole(self.cid) else [packets]
        parameters = Parameters(tensors, DOWNLINK_TYPE)
        self._last_ins = replace(ins, parameters=parameters, config={**ins.config, KEY: header})
        return self._last_ins

    def open_result(self, result: FitRes) -> FitRes:
        """Gives the result with tensors in place of its payload. Raises `Error` if that is bad."""
        metrics = dict(result.metrics)
        header = metrics.pop(KEY, None)
        payload = None if header is None else Payload(header, b"".join(result.parameters.tensors))
        reply = self._round.accept_reply(self.cid, payload, read_weight(result, self._strategy))
        parameters = (
            make_lazy_parameters(reply) if reply.is_plain else to_parameters(reply.decode())
        )
        return replace(result, parameters=parameters, metrics=metrics)

    def retry_with_full_copy(self, group_id: int, cause: str) -> Any:
        """Sends the last instructions again to a client that has lost its replica."""
        self._round.forget_replica(self.cid, cause)
        ins = self.pack_instructions(self._last_ins)
        return (self.fit if isinstance(ins, FitIns) else self.evaluate)(ins, None, group_id)

    def fit(self, ins: FitIns, timeout: float | None, group_id: int | None) -> FitRes:
        """Has the client train, and opens its result."""
        result = self._call(lambda ins: self.proxy.fit(ins, timeout, group_id), ins)
        return self.open_result(result) if result.status.code == Code.OK else result

    def evaluate(
        self, ins: EvaluateIns, timeout: float | None, group_id: int | None
    ) -> EvaluateRes:
        """Has the client evaluate."""
        return self._call(lambda ins: self.proxy.evaluate(ins, timeout, group_id), ins)

    def get_properties(self, *args: Any, **kwargs: Any) -> common.GetPropertiesRes:
        """Passes the call to Flower's proxy."""
        return self.proxy.get_properties(*args, **kwargs)

    def get_parameters(self, *args: Any, **kwargs: Any) -> common.GetParametersRes:
        """Passes the call to Flower's proxy."""
        return self.proxy.get_parameters(*args, **kwargs)

    def reconnect(self, *args: Any, **kwargs: Any) -> common.DisconnectRes:
        """Passes the call to Flower's proxy."""
        return self.proxy.reconnect(*args, **kwargs)

    def _call(self, send: Callable[[Ins], _Res], ins: Ins, *, may_retry: bool = True) -> _Res:
        """Sends the instructions, and once more with a full copy if the replica is lost."""
        self.was_called = True
        try:
            result = send(ins)
        except Exception as error:
            if not self._should_retry(cause := str(error), may_retry):
                raise
        else:
            if result.status.code == Code.OK:
                return result
            if not self._should_retry(cause := result.status.message, may_retry):
                return result
        self._round.forget_replica(self.cid, cause)
        return self._call(send, self.pack_instructions(ins), may_retry=False)

    def _should_retry(self, cause: str, may_retry: bool) -> bool:
        """Whether a full copy would help. If not, this records the failure."""
        if may_retry and REPLICA_LOST in cause:
            return True
        self._round.record_failure(self.cid, cause)
        return False


def end_run_on_disconnect(proxy: ClientProxy, node: NodeRecord) -> None:
    """Has the client remove its files when the server lets it go, which no strategy hears of."""
    if not hasattr(proxy, "grid"):  # It is not a ClientApp's, and so has no files.
        return

    def reconnect(*args: Any, **kwargs: Any) -> common.DisconnectRes:
        del proxy.reconnect
        with suppress(Exception):  # The reply is no evaluation, so Flower raises even on success.
            if node.may_have_files:
                ins = EvaluateIns(Parameters([], ""), {KEY: RUN_IS_OVER})
                proxy.evaluate(ins, CLEANUP_SECONDS, None)
        return proxy.reconnect(*args, **kwargs)

    proxy.reconnect = reconnect
