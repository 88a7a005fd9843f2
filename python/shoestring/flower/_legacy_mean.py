"""Replies that stay packets in the legacy API, and the strategies that average them so."""

import functools
import sys
from dataclasses import replace
from typing import Any, TypeAlias

from flwr.common import FitRes, Parameters, Scalar
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from shoestring.flower._records import NUMPY, parameters_of, to_arrays
from shoestring.flower._updates import Update, mean_of

Results: TypeAlias = list[tuple[ClientProxy, FitRes]]
Outcome: TypeAlias = tuple[Parameters | None, dict[str, Scalar]]


class LazyParameters(Parameters):
    """A reply's tensors, decoded when they are first touched."""

    def __init__(self, update: Update) -> None:
        self._update, self.tensor_type = update, NUMPY

    @functools.cached_property
    def tensors(self) -> list[bytes]:
        """As `Parameters.tensors`."""
        return parameters_of(self._update.arrays()).tensors

    @property
    def unread(self) -> Update | None:
        """The update, until they are."""
        return None if "tensors" in vars(self) else self._update


def stand_in_for(strategy: Any) -> type:
    """Gives the class to splice in. FL4Health's BasicFedAvg has a mean of its own."""
    basic = getattr(sys.modules.get("fl4health.strategies.basic_fedavg"), "BasicFedAvg", FedAvg)
    return _with_packet_mean(basic if isinstance(strategy, basic) else FedAvg)


def weight_of(result: FitRes, strategy: Any) -> float:
    """FL4Health can weigh all clients alike."""
    return result.num_examples if getattr(strategy, "weighted_aggregation", True) else 1


@functools.cache
def _with_packet_mean(base: Any) -> type:
    class PacketMean(base):
        """Takes the mean from the packets, unless the strategy has touched a reply's tensors."""

        def aggregate_fit(self, server_round: int, results: Results, failures: Any) -> Outcome:
            """As the base's, which is still asked for the checks and the metrics."""
            mean = mean_of(
                (getattr(result.parameters, "unread", None), weight_of(result, self))
                for _, result in results
            )
            if mean is not None:
                results = [(p, replace(r, parameters=Parameters([], NUMPY))) for p, r in results]
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            if mean is not None and parameters is not None:
                parameters = parameters_of(to_arrays(mean))
            return parameters, metrics

    return PacketMean
