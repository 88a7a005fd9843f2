"""A node's side for `start_client`, which takes no mods."""

from dataclasses import replace

from flwr import common
from flwr.client import Client, NumPyClient
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Status

from shoestring import Error
from shoestring._arrays import Arrays
from shoestring.flower._client.round import NO_WRAPPER, ClientRound, log_failure
from shoestring.flower._legacy.parameters import Ins, from_parameters, to_parameters
from shoestring.flower._wire.protocol import KEY, UPLINK_TYPE, Payload


class CompressedClient(Client):
    """Wraps a client for `start_client`, so that it unpacks models and packs its replies.

    This does what `compression_mod` does in a `ClientApp`. The replica and the residual are kept
    in memory.

    Args:
        client: A `Client` or a `NumPyClient`, such as any of FL4Health's.
        base: The `base` that `Compressed` has, if any.

    Examples:
        Flower calls the methods. Here they are called directly, as is the server's strategy.

        >>> from types import SimpleNamespace
        >>> import numpy as np
        >>> from flwr import common
        >>> from flwr.client import NumPyClient
        >>> from flwr.server.strategy import FedAvg
        >>> from shoestring.flower import Compressed, CompressedClient
        >>> class MyClient(NumPyClient):
        ...     def get_properties(self, config):
        ...         return {"site": "north"}
        ...
        ...     def get_parameters(self, config):
        ...         return [np.zeros((100, 100), np.float32)]
        ...
        ...     def fit(self, parameters, config):
        ...         return [parameters[0] + 1], 50, {}
        ...
        ...     def evaluate(self, parameters, config):
        ...         return float(parameters[0].sum()), 50, {}
        >>> client = CompressedClient(MyClient())
        >>> client.get_properties(common.GetPropertiesIns({})).properties
        {'site': 'north'}
        >>> model = client.get_parameters(common.GetParametersIns({})).parameters
        >>> strategy = Compressed(FedAvg(), uplink_ratio=100)
        >>> proxy = SimpleNamespace(cid="north")
        >>> manager = SimpleNamespace(num_available=lambda: 1, sample=lambda **_: [proxy])
        >>> [(_, ins)] = strategy.configure_evaluate(1, model, manager)
        >>> client.evaluate(ins).loss
        0.0
        >>> [(_, ins)] = strategy.configure_fit(1, model, manager)
        >>> len(client.fit(ins).parameters.tensors[0]) <= 40_000 / 100
        True
    """

    def __init__(self, client: Client | NumPyClient, *, base: Arrays | None = None) -> None:
        if not isinstance(client, Client | NumPyClient):
            raise Error(f"expected a Client or a NumPyClient, not {type(client).__name__}")
        self._client = client.to_client()
        self._storage: dict[str, bytes] = {}
        self._load_base = None if base is None else lambda: base

    def get_properties(self, ins: common.GetPropertiesIns) -> common.GetPropertiesRes:
        """Passes a request for properties to the wrapped client.

        Args:
            ins: The server's request.

        Returns:
            The client's answer, unchanged.
        """
        return self._client.get_properties(ins)

    def get_parameters(self, ins: common.GetParametersIns) -> common.GetParametersRes:
        """Passes a request for the first model to the wrapped client.

        Args:
            ins: The server's request.

        Returns:
            The client's answer, unchanged. That model is not compressed.
        """
        return self._client.get_parameters(ins)

    def fit(self, ins: FitIns) -> FitRes:
        """Unpacks the server's model, has the wrapped client train it, and packs the result.

        Args:
            ins: The instructions from a `Compressed` strategy.

        Returns:
            The client's result, with packets in place of its parameters. If unpacking or packing
            fails, the result's status gives the cause, since an exception would end the client.

        Raises:
            Error: The server's strategy is not wrapped in `Compressed`.
        """
        payload = _require_payload(ins)
        try:
            client_round = ClientRound(payload, self._storage, self._load_base, is_training=True)
        except Error as error:
            return _make_failed_fit(error)
        result = self._client.fit(_with_model(ins, client_round))
        if result.status.code != Code.OK:
            return result
        try:
            header, packets = client_round.pack_reply(from_parameters(result.parameters))
        except Error as error:
            return _make_failed_fit(error)
        parameters = Parameters([packets], UPLINK_TYPE)
        return replace(result, parameters=parameters, metrics={**result.metrics, KEY: header})

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        """Unpacks the server's model, and has the wrapped client evaluate it.

        Args:
            ins: The instructions from a `Compressed` strategy.

        Returns:
            The client's result. If unpacking fails, the result's status gives the cause.

        Raises:
            Error: The server's strategy is not wrapped in `Compressed`.
        """
        payload = _require_payload(ins)
        try:
            client_round = ClientRound(payload, self._storage, self._load_base, is_training=False)
        except Error as error:
            status = Status(Code.EVALUATE_NOT_IMPLEMENTED, log_failure(error))
            return EvaluateRes(status, 0.0, 0, {})
        return self._client.evaluate(_with_model(ins, client_round))


def _require_payload(ins: FitIns | EvaluateIns) -> Payload:
    if KEY not in ins.config:
        raise Error(NO_WRAPPER)
    return Payload(str(ins.config[KEY]), ins.parameters.tensors[-1])


def _with_model(ins: Ins, client_round: ClientRound) -> Ins:
    """Gives the instructions as the strategy wrote them."""
    config = {key: value for key, value in ins.config.items() if key != KEY}
    return type(ins)(to_parameters(client_round.model), config)


def _make_failed_fit(error: Error) -> FitRes:
    # The legacy API has no other code for a failure.
    return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, log_failure(error)), Parameters([], ""), 0, {})
