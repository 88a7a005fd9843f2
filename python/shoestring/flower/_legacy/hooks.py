"""`Compressed` around a strategy of Flower's legacy API, such as FL4Health's."""

from typing import Any, NamedTuple

from flwr.common import Code, EvaluateIns, FitIns, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy

from shoestring import Error
from shoestring.flower._client.privacy import is_private
from shoestring.flower._legacy.fedavg import Outcome, Results, stand_in_for
from shoestring.flower._legacy.proxy import CompressingProxy, Ins, end_run_on_disconnect
from shoestring.flower._server.round import Request, ServerRound
from shoestring.flower._server.state import NodeId, ServerState
from shoestring.flower._server.strategies import innermost, spliced
from shoestring.flower._wire.headers import KEY, WHO_HAS_LOST
from shoestring.flower._wire.model_arrays import ModelArrays, read_all
from shoestring.flower._wire.records import arrays_in, parameters_of


class _Batch(NamedTuple):
    exchange: ServerRound
    couriers: list[CompressingProxy]


class LegacyHooks:
    """Each public method is what `Compressed` has in place of the strategy's."""

    def __init__(self, strategy: Any, hub: ServerState) -> None:
        self._strategy, self._hub = strategy, hub
        self._batches: dict[bool, _Batch] = {}  # by whether it is for training

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Packs the strategy's instructions."""
        configure = self._strategy.configure_fit
        pairs = configure(server_round, self._widened(parameters), client_manager)
        return self._dispatch(pairs, is_training=True)

    def configure_fit_all(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Likewise for the warm start of FL4Health's SCAFFOLD."""
        configure = self._strategy.configure_fit_all
        pairs = configure(server_round, self._widened(parameters), client_manager)
        return self._dispatch(pairs, is_training=True)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Packs the strategy's instructions."""
        configure = self._strategy.configure_evaluate
        pairs = configure(server_round, self._widened(parameters), client_manager)
        return self._dispatch(pairs, is_training=False)

    def aggregate_fit(self, server_round: int, results: Results, failures: list[Any]) -> Outcome:
        """Lets the strategy aggregate the sound results, and adds the traffic's metrics."""
        batch = self._batches.pop(True, None)
        opened, results, failures = [], list(results), list(failures)
        if batch:
            _review_failures(batch, server_round, results, failures)
        for proxy, result in results:
            try:
                is_sealed = isinstance(proxy, CompressingProxy) and not proxy.is_called
                opened.append((proxy, proxy.open(result) if is_sealed else result))
            except Error as error:
                failures.append(error)
        core = innermost(self._strategy)
        with spliced(core, stand_in_for(core)):
            parameters, metrics = self._strategy.aggregate_fit(
                server_round, _with_own_proxies(opened), _with_own_proxies(failures)
            )
        report = batch.exchange.close(server_round, is_used=parameters is not None) if batch else {}
        arrays = arrays_in(parameters) if isinstance(parameters, Parameters) else {}
        if batch and (mended := batch.exchange.mended(arrays)) is not None:
            parameters = parameters_of(mended)
        return parameters, {**metrics, **report}

    def aggregate_evaluate(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Adds the traffic's metrics to the strategy's."""
        results, failures = list(results), list(failures)
        if batch := self._batches.pop(False, None):
            _review_failures(batch, server_round, results, failures)
            for proxy, result in results:
                batch.exchange.confirm(proxy.cid, result.metrics.pop(KEY, None))
        loss, metrics = self._strategy.aggregate_evaluate(
            server_round, _with_own_proxies(results), _with_own_proxies(failures)
        )
        report = batch.exchange.close(server_round, is_used=True) if batch else {}
        return loss, {**metrics, **report}

    def _widened(self, parameters: Parameters) -> Parameters:
        wide = self._hub.widened(arrays_in(parameters))
        return parameters if wide is None else parameters_of(wide)

    def _dispatch(
        self, pairs: list[tuple[ClientProxy, Ins]], *, is_training: bool
    ) -> list[tuple[ClientProxy, Ins]]:
        self._batches.pop(is_training, None)
        if not pairs:
            return pairs
        cargos = read_all(arrays_in(ins.parameters) for _, ins in pairs)
        requests: dict[NodeId, Request] = {
            proxy.cid: _request(cargo, ins.config, self._strategy)
            for (proxy, ins), cargo in zip(pairs, cargos, strict=True)
        }
        exchange = ServerRound(self._hub, requests, is_training)
        for proxy, _ in pairs:
            end_run_on_disconnect(proxy, self._hub.peer(proxy.cid))
        couriers = [
            CompressingProxy(proxy, exchange, innermost(self._strategy)) for proxy, _ in pairs
        ]
        self._batches[is_training] = _Batch(exchange, couriers)
        return [(c, c.load(ins)) for c, (_, ins) in zip(couriers, pairs, strict=True)]


def _request(cargo: ModelArrays, config: dict[str, Scalar], strategy: Any) -> Request:
    """FL4Health's lists have no labels, but a strategy's packer tells what is in them."""
    packer: Any = getattr(innermost(strategy), "parameter_packer", None)
    names, kind = list(cargo.items), type(packer).__name__
    private = is_private(strategy, [config])
    if kind == "ParameterPackerWithControlVariates":
        variates = names[packer.size_of_model_params :]
        return Request(cargo, private, dict.fromkeys(variates, "control_variate"))
    if kind == "ParameterPackerWithClippingBit" and names:
        return Request(cargo, True, dict.fromkeys(names[:-1], "gradient"))
    return Request(cargo, private)


def _review_failures(batch: _Batch, group_id: int, results: list[Any], failures: list[Any]) -> None:
    """Flower's workflows go round the couriers, so here a client gets its second try."""
    answered = {proxy.cid for proxy, _ in results}
    for courier in batch.couriers:
        if courier.is_called or courier.cid in answered:
            continue
        causes = [f[1].status.message if isinstance(f, tuple) else str(f) for f in failures]
        lost = [i for i, cause in enumerate(causes) if WHO_HAS_LOST.format(courier.cid) in cause]
        if not lost:
            batch.exchange.fail(courier.cid, "; ".join(sorted(set(causes))) or "no reply")
            continue
        del failures[lost[0]]
        try:
            result = courier.send_full_copy(group_id)
        except Exception as error:  # Flower's proxies raise whatever the client has.
            failures.append(error)
        else:
            (results if result.status.code == Code.OK else failures).append((courier, result))


def _with_own_proxies(outcomes: list[Any]) -> list[Any]:
    return [
        (o[0].proxy, o[1]) if isinstance(o, tuple) and isinstance(o[0], CompressingProxy) else o
        for o in outcomes
    ]
