"""What the server knows of its nodes from round to round, in either of Flower's APIs."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from flwr.common import Array

import shoestring
from shoestring import Error
from shoestring._arguments import Effort, Roles, pack_options, role_names
from shoestring._arrays import Arrays
from shoestring._core import Budget
from shoestring._views import is_extension
from shoestring.flower._server.budgets import LinkBudget, NodeId
from shoestring.flower._server.downlink import DownlinkStream
from shoestring.flower._server.first_copy import has_twins
from shoestring.flower._server.nodes import Nodes
from shoestring.flower._wire.model_arrays import Form, ModelArrays
from shoestring.flower._wire.protocol import REPLICA_NAMES
from shoestring.flower._wire.records import to_array, view_values
from shoestring.flower._wire.shared_base import name_base, read_base
from shoestring.flower._wire.tensors import DType, Tensors

CLEANUP_SECONDS = 30.0  # that the server waits at a run's end for nodes to remove their files

# Damping starts above this share of nodes, as one with unusual data may want any move undone.
_OVERSHOOT_QUORUM = 0.75
_BACK_OFF, _RECOVERY = 0.85, 0.02


class Route(NamedTuple):
    """Nodes on one route get the same patches, and so hold the same replica."""

    budget: Budget
    owner: NodeId | None  # the one node on it, if the strategy sends nodes different models


class ServerState:
    """The user's settings, the nodes, and the downlink streams to them.

    Attributes:
        serial: The number of the latest round of messages, for training or for evaluation.
        share_kept: The share of what packets have left unsent that the next round keeps.
        nodes: Every node that has been sent a model.
        has_reported_excess: Whether the log has said that a whole model exceeds the budget.
    """

    def __init__(
        self,
        uplink: LinkBudget,
        downlink: LinkBudget,
        effort: Effort,
        roles: Roles | None,
        base: Arrays | None,
    ) -> None:
        pack_options(effort=effort, roles=roles)  # This raises if either is not valid.
        self.uplink, self.effort = uplink, effort
        self.has_budget = uplink.is_set or downlink.is_set
        self._downlink = downlink
        self._roles = role_names(roles)
        self._base = {} if base is None else {n: v.copy() for n, v in read_base(base).items()}
        self.reset()

    def reset(self) -> None:
        """Forgets all nodes and models."""
        self.serial = 0
        self.share_kept = 1.0
        self.nodes = Nodes(self._downlink)
        self.has_reported_excess = False
        self._streams: dict[tuple[Route, bool], DownlinkStream] = {}  # True if only for evaluation
        self._detectors: dict[Route, _EvaluationModelDetector] = {}
        self._narrow_dtypes: dict[str, DType] = {}

    def nodes_with_files(self) -> list[NodeId]:
        """Gives the nodes that are to be told when the run is over."""
        return [node for node, record in self.nodes.items() if record.may_have_files]

    def widen_arrays(self, arrays: Mapping[str, Array]) -> dict[str, Array] | None:
        """Gives the strategy's arrays with float32 for bfloat16 and float8, or None if it has none.

        Flower cannot compute with those dtypes. They are remembered, so that nodes still get them.
        """
        widened = {}
        for name, array in arrays.items():
            if (values := view_values(array)) is not None and is_extension(values.dtype):
                self._narrow_dtypes[name] = values.dtype
                widened[name] = to_array(values.astype(np.float32))
        return {**arrays, **widened} if widened else None

    def narrow_tensors(self, tensors: Tensors) -> Tensors:
        """Casts the tensors that `widen_arrays` has seen back to their own dtypes."""
        return {
            name: values.astype(self._narrow_dtypes.get(name, values.dtype), copy=False)
            for name, values in tensors.items()
        }

    def roles_for(self, model: ModelArrays) -> dict[str, str]:
        """Gives the user's roles for the model's items. The first model must have all it names."""
        if isinstance(self._roles, str):
            return dict.fromkeys(model.tensors, self._roles)
        if not self._streams and (unknown := self._roles.keys() - model.items.keys()):
            raise Error(f"roles mentions {min(unknown)!r}, but the model has no such tensor")
        return {name: role for name, role in self._roles.items() if name in model.items}

    def publish(
        self, form: Form, model: Tensors, roles: dict[str, str], route: Route, is_training: bool
    ) -> DownlinkStream:
        """Publishes the model in the route's stream, or in a new one, and gives that stream."""
        fingerprint = shoestring.fingerprint(model)
        detector = self._detectors.setdefault(route, _EvaluationModelDetector())
        is_evaluation_model = route.budget.is_set and detector.observe(fingerprint, is_training)
        stream = self._streams.get((route, is_evaluation_model))
        if stream is not None and stream.can_patch_to(form, model):
            stream.publish(model, fingerprint)
            return stream
        replica_name = REPLICA_NAMES[(route.owner is not None) + 2 * is_evaluation_model]
        stream_id = f"{replica_name}-{secrets.token_hex(4)}"
        base = name_base(self._base, form)
        if base and not self._streams and not has_twins(model, base):
            raise Error("no tensor of the base has the name, shape and dtype of one of the model's")
        stream = DownlinkStream(stream_id, form, model, base, route.budget, self.effort, roles)
        self._streams[route, is_evaluation_model] = stream
        return stream

    def adjust_damping(self, overshoots: Sequence[bool]) -> None:
        """Lowers `share_kept` if most nodes have seen the model overshoot, or lets it recover."""
        if sum(overshoots) > _OVERSHOOT_QUORUM * len(overshoots):
            self.share_kept = round(self.share_kept * _BACK_OFF, 4)
        elif overshoots:
            self.share_kept = min(round(self.share_kept + _RECOVERY, 4), 1.0)


@dataclass
class _EvaluationModelDetector:
    """Notices a strategy that trains one model and evaluates another, such as its moving average.

    Lossy patches to one replica would blur the two.
    """

    trained: str | None = None  # the fingerprints of the latest models
    evaluated: str | None = None
    mismatches: int = 0  # the rounds in a row that did not train the model last evaluated

    def observe(self, fingerprint: str, is_training: bool) -> bool:
        """Records a model that is sent, and says whether it needs the replica for evaluation."""
        if is_training:
            if self.evaluated is not None:
                self.mismatches = 0 if self.evaluated == fingerprint else self.mismatches + 1
            self.trained, self.evaluated = fingerprint, None
        elif fingerprint != self.trained:
            self.evaluated = fingerprint
            return self.mismatches >= 2
        return False
