"""`Compressed` around a strategy of Flower's legacy API, such as FL4Health's."""

from typing import Any

from flwr.common import EvaluateIns, FitIns, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy

from shoestring.flower._legacy import fedavg
from shoestring.flower._legacy.lazy_tensors import load_parameters
from shoestring.flower._legacy.parameters import Ins, from_parameters, to_parameters
from shoestring.flower._legacy.round import LegacyRound, open_results, unwrap_proxies
from shoestring.flower._legacy.secure_aggregation import open_sum
from shoestring.flower._server.state import ServerState
from shoestring.flower._server.strategies import unwrap
from shoestring.flower._server.summation import Summation
from shoestring.flower._wire.protocol import KEY


class LegacyHooks:
    """Each public method is what `Compressed` has in place of the strategy's."""

    def __init__(self, strategy: Any, state: ServerState, summation: Summation | None) -> None:
        self._strategy, self._state, self._summation = strategy, state, summation
        self._rounds: dict[bool, LegacyRound] = {}  # those under way, by `is_training`

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Packs the models in the strategy's instructions."""
        pairs = self._strategy.configure_fit(server_round, self._widen(parameters), client_manager)
        return self._start_round(pairs, client_manager, is_training=True)

    def configure_fit_all(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Packs the models for the warm start of FL4Health's SCAFFOLD."""
        configure = self._strategy.configure_fit_all
        pairs = configure(server_round, self._widen(parameters), client_manager)
        return self._start_round(pairs, client_manager, is_training=True)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Packs the models in the strategy's instructions."""
        configure = self._strategy.configure_evaluate
        pairs = configure(server_round, self._widen(parameters), client_manager)
        return self._start_round(pairs, client_manager, is_training=False)

    def aggregate_fit(
        self, server_round: int, results: fedavg.Results, failures: list[Any]
    ) -> fedavg.Outcome:
        """Checks the results, lets the strategy aggregate them, and adds the traffic's metrics."""
        results, failures = list(results), list(failures)
        if current := self._rounds.pop(True, None):
            current.retry_lost_clients(server_round, results, failures)
        if current and current.secure_sum and self._summation:
            results = open_sum(results, failures, current.core, self._summation, current.secure_sum)
        else:
            results = open_results(results, failures)
        results, failures = unwrap_proxies(results), unwrap_proxies(failures)
        if current is None:
            return self._strategy.aggregate_fit(server_round, results, failures)
        if self._state.has_budget:
            fedavg.keep_flash_finite(unwrap(self._strategy))
        with current.core.explaining_shapes():
            parameters, metrics = fedavg.aggregate_fit(
                self._strategy, current.core.mean, server_round, results, failures
            )
        traffic = current.core.finish(server_round, were_replies_used=parameters is not None)
        if isinstance(parameters, Parameters):
            load_parameters(parameters)  # They may be one client's.
            if (repaired := current.core.repair_variances(from_parameters(parameters))) is not None:
                parameters = to_parameters(repaired)
        return parameters, {**metrics, **traffic}

    def aggregate_evaluate(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Adds the traffic's metrics to the strategy's."""
        results, failures = list(results), list(failures)
        if current := self._rounds.pop(False, None):
            current.retry_lost_clients(server_round, results, failures)
            for proxy, result in results:
                current.core.accept_evaluation(proxy.cid, result.metrics.pop(KEY, None))
        loss, metrics = self._strategy.aggregate_evaluate(
            server_round, unwrap_proxies(results), unwrap_proxies(failures)
        )
        return loss, {**metrics, **(current.core.finish(server_round) if current else {})}

    def _widen(self, parameters: Parameters) -> Parameters:
        widened = self._state.widen_arrays(from_parameters(parameters))
        return parameters if widened is None else to_parameters(widened)

    def _start_round(
        self, pairs: list[tuple[ClientProxy, Ins]], manager: ClientManager, *, is_training: bool
    ) -> list[tuple[ClientProxy, Ins]]:
        if (halted := self._rounds.pop(is_training, None)) and halted.secure_sum:
            halted.core.abandon()
        if not pairs:
            return pairs
        if is_training:
            self._state.nodes.start_training(len(pairs), manager.num_available())
        current = LegacyRound(self._state, pairs, self._strategy, is_training, self._summation)
        self._rounds[is_training] = current
        return [
            (proxy, proxy.pack_instructions(ins))
            for proxy, (_, ins) in zip(current.proxies, pairs, strict=True)
        ]
