"""Replies that stay packets in the legacy API, and the strategies that average them so."""

import functools
import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeAlias

from flwr.common import FitRes, Parameters, Scalar
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from shoestring.flower._server.packed_reply import PackedReply
from shoestring.flower._server.packet_mean import Reply, mean_of
from shoestring.flower._wire.records import NUMPY, parameters_of, to_arrays

Results: TypeAlias = list[tuple[ClientProxy, FitRes]]
Outcome: TypeAlias = tuple[Parameters | None, dict[str, Scalar]]


class LazyParameters(Parameters):
    """A reply's tensors. When they are touched or copied, they are decoded and this turns plain."""

    @classmethod
    def of(cls, unread: Reply) -> "LazyParameters":
        """Leaves the constructor as it is, for `dataclasses.replace`."""
        parameters = cls.__new__(cls)
        parameters.unread, parameters.tensor_type = unread, NUMPY
        return parameters

    def __getattr__(self, name: str) -> Any:
        if name != "tensors":
            raise AttributeError(name)
        return self._decoded().tensors

    def __eq__(self, other: object) -> bool:
        return self._decoded() == (other._decoded() if isinstance(other, LazyParameters) else other)

    def __repr__(self) -> str:
        return repr(self._decoded())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`copy` and `pickle` call this."""
        return Parameters, (self._decoded().tensors, self.tensor_type)

    def _decoded(self) -> Parameters:
        if (unread := _unread(self)) is not None:
            self.tensors = parameters_of(unread.update.arrays()).tensors
        self.__dict__.pop("unread", None)
        self.__class__ = Parameters
        return self


class _StreamedParameters(Parameters):
    """The tensors that the packets' mean leaves out. It keeps none, so FedAvg holds one reply."""

    def __init__(self, update: PackedReply, averaged: Collection[str]) -> None:
        self._update, self._averaged, self.tensor_type = update, averaged, NUMPY

    @property
    def tensors(self) -> list[bytes]:
        """As `Parameters.tensors`."""
        return parameters_of(self._update.arrays_without(self._averaged)).tensors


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
        """Takes the lossy tensors' mean from their packets, and leaves all else to the base."""

        def aggregate_fit(self, server_round: int, results: Results, failures: Any) -> Outcome:
            """As the base's."""
            unread = [_unread(result.parameters) for _, result in results]
            weights = [weight_of(result, self) for _, result in results]
            mean = to_arrays(mean_of(zip(unread, weights, strict=True)))
            streamed = [
                (
                    proxy,
                    replace(r, parameters=_StreamedParameters(each.update, mean)) if each else r,
                )
                for (proxy, r), each in zip(results, unread, strict=True)
            ]
            parameters, metrics = super().aggregate_fit(server_round, streamed, failures)
            if mean and parameters is not None and unread[0] is not None:
                rest, keys = iter(parameters.tensors), unread[0].update.keys
                tensors = [mean[key].data if key in mean else next(rest) for key in keys]
                parameters = Parameters(tensors, NUMPY)
            return parameters, metrics

    return PacketMean


def _unread(parameters: Parameters) -> Reply | None:
    is_unread = isinstance(parameters, LazyParameters) and "tensors" not in vars(parameters)
    return vars(parameters).get("unread") if is_unread else None
