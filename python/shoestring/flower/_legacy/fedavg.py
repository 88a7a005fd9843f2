"""Letting Flower's and FL4Health's own strategies use the mean of the packets.

This is the legacy API's counterpart of `_server.message_api.fedavg`, which says when that is done.
"""

import sys
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from flwr.common import FitRes, Parameters, Scalar
from flwr.server import strategy as flower
from flwr.server.client_proxy import ClientProxy

from shoestring.flower._legacy.lazy_tensors import find_packed_reply, make_lazy_parameters
from shoestring.flower._server.packet_mean import PacketMean
from shoestring.flower._server.strategies import StrategyView, find_definers
from shoestring.flower._wire.records import NUMPY, to_arrays

Results: TypeAlias = list[tuple[ClientProxy, FitRes]]
Outcome: TypeAlias = tuple[Parameters | None, dict[str, Scalar]]

# These hand the results to the strategy that they wrap, and read no tensors.
_WRAPPERS = (
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
    flower.DifferentialPrivacyClientSideFixedClipping,
)


def aggregate_fit(
    strategy: Any, mean: PacketMean, server_round: int, results: Results, failures: list[Any]
) -> Outcome:
    """Gives what `strategy.aggregate_fit` gives, using `mean` where that is safe."""
    definers = find_definers(strategy, "aggregate_fit")
    reader: Any = next((kind for kind in definers if not _is_optimizer(kind)), None)
    if reader in _WRAPPERS:
        inner = strategy.strategy
        inner_view = StrategyView(inner, aggregate_fit=partial(aggregate_fit, inner, mean))
        view = StrategyView(strategy, strategy=inner_view)
        return type(strategy).aggregate_fit(view, server_round, results, failures)

    replies = [r for _, result in results if (r := find_packed_reply(result.parameters))]
    weights = [read_weight(result, strategy) for _, result in results]
    is_mean = _is_fedavg(reader) and len(replies) == len(results)
    if not is_mean or not (lossy := to_arrays(mean.finish(replies, weights))):
        mean.clear()
        return strategy.aggregate_fit(server_round, results, failures)

    # FedAvg's own code judges the failures, and averages the metrics and what travelled exactly.
    exact_results = [
        (proxy, replace(result, parameters=make_lazy_parameters(reply, exact_only=True)))
        for (proxy, result), reply in zip(results, replies, strict=True)
    ]
    exact, metrics = reader.aggregate_fit(strategy, server_round, exact_results, failures)
    if exact is None:
        return None, metrics
    rest = iter(exact.tensors)
    tensors = [lossy.pop(key).data if key in lossy else next(rest) for key in replies[0].keys]
    if reader is definers[0]:
        return Parameters(tensors, NUMPY), metrics

    def release_mean(_: object) -> dict[str, Scalar]:
        tensors.clear()  # FedAvg has read them by now, and the optimizer's step needs the memory.
        return metrics

    # An optimizer takes its step towards the mean, which it is given as the only result.
    proxy, first = results[0]
    merged = replace(first, parameters=Parameters(tensors, NUMPY), num_examples=1)
    view = StrategyView(strategy, fit_metrics_aggregation_fn=release_mean)
    return type(strategy).aggregate_fit(view, server_round, [(proxy, merged)], [])


def keep_flash_finite(strategy: Any) -> None:
    """Keeps the second moments of FL4Health's Flash above zero, by the least amount.

    Flash divides 0 by 0 where a weight's mean has never changed. Under a budget, many have not.
    """
    if any(_is_fl4health_class(kind, "flash", "Flash") for kind in type(strategy).__mro__):
        floors = (np.finfo(v.dtype if v.dtype.kind == "f" else float).tiny for v in strategy.v_t)
        strategy.v_t = [*map(np.maximum, strategy.v_t, floors)]


def read_weight(result: FitRes, strategy: Any) -> float:
    """Gives a result's weight in the mean. FL4Health's strategies can weigh all results alike."""
    return result.num_examples if getattr(strategy, "weighted_aggregation", True) else 1


def _is_fedavg(kind: type | None) -> bool:
    """Whether this class's `aggregate_fit` gives the weighted mean."""
    return kind is flower.FedAvg or _is_fl4health_class(kind, "basic_fedavg", "BasicFedAvg")


def _is_optimizer(kind: type) -> bool:
    """Whether this class's `aggregate_fit` gets the mean from `super()`, and reads no results."""
    is_flowers = kind in (flower.FedAdagrad, flower.FedAdam, flower.FedYogi)
    return is_flowers or _is_fl4health_class(kind, "flash", "Flash")


def _is_fl4health_class(kind: type | None, module: str, name: str) -> bool:
    """Tells without importing FL4Health, which need not be installed."""
    return kind is getattr(sys.modules.get(f"fl4health.strategies.{module}"), name, NotImplemented)
