"""Accuracy against bytes in Flower: sampled clients, secure aggregation, and nodes that stay."""

import logging
import random
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from federated_tasks import NAMES, Task, Weights
from local_grid import LocalGrid
from shoestring._demo.federated import SCORED_ROUNDS
from shoestring.flower import Compressed, compression_mod
from tables import print_table

SEEDS = (3, 4, 5)


class Federation(NamedTuple):
    """Who trains, for how long, and the arguments of `Compressed` to try."""

    clients: int
    per_round: int
    rounds: int
    steps: tuple[int, int]  # for each of NAMES
    settings: dict[str, dict[str, Any]]
    is_secure: bool = False


def _both(ratio: int, **more: Any) -> dict[str, Any]:
    return {"uplink_ratio": ratio, "downlink_ratio": ratio, **more}


FEDERATIONS = {
    "Sampled clients with no state": Federation(
        500, 8, 40, (20, 8), {"100×": _both(100), "110×, with a base": _both(110, base=True)}
    ),
    "Secure aggregation": Federation(
        *(10, 10, 30, (40, 10)),
        {f"{ratio}× up": {"uplink_ratio": ratio, "summable": True} for ratio in (28, 100)},
        is_secure=True,
    ),
    "Clients that stay": Federation(
        *(10, 10, 30, (40, 10)),
        {"1000×": _both(1000), "1000×, with a base": _both(1000, base=True)},
    ),
}


class _Outcome(NamedTuple):
    accuracy: float
    up: int
    down: int
    trips: int


def report() -> None:
    """Prints a table for each federation."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    headings = ["Model", "Budget", "Accuracy", "Points lost", "By seed", "Up", "Down", "Both"]
    for title, federation in FEDERATIONS.items():
        print(f"{title}:\n")
        rows = (row for name in NAMES for row in _compare(federation, name))
        print_table([*headings, "Extra round trips"], rows)


def _compare(federation: Federation, name: str) -> list[list[str]]:
    plain, rows = np.array([_train(federation, name, seed, {}) for seed in SEEDS]), []
    for label, settings in federation.settings.items():
        ours = np.array([_train(federation, name, seed, settings) for seed in SEEDS])
        lost = plain[:, 0] - ours[:, 0]
        ratios = [plain[:, part].sum() / ours[:, part].sum() for part in (1, 2, [1, 2])]
        accuracy = [f"{ours[:, 0].mean():.2f}%", f"{lost.mean():.2f}"]
        by_seed = ", ".join(f"{points:.2f}" for points in lost)
        trips = f"{(ours - plain)[:, 3].mean():.1f}"
        rows.append([name, label, *accuracy, by_seed, *(f"{r:.3g}×" for r in ratios), trips])
    return rows


def _train(federation: Federation, name: str, seed: int, settings: dict[str, Any]) -> _Outcome:
    task, steps = Task(name, federation.clients, seed), federation.steps[NAMES.index(name)]
    base, scores = task.initial if settings.get("base") else None, []

    class Client(NumPyClient):  # type: ignore[misc]
        def __init__(self, context: Context) -> None:
            self._client = context.node_id - 1

        def fit(self, weights: Weights, config: dict[str, int]) -> tuple[Weights, int, Any]:
            trained = task.train(weights, self._client, config["round"], steps)
            return trained, len(task.shares[self._client]), {}

    def score(server_round: int, weights: Weights, _: object) -> None:
        if server_round > federation.rounds - SCORED_ROUNDS:
            scores.append(task.accuracy(weights))

    def configure(server_round: int) -> dict[str, int]:
        random.seed(1000 * seed + server_round)  # Flower samples the clients next.
        return {"round": server_round}

    strategy = FedAvg(
        fraction_fit=0,
        fraction_evaluate=0,
        min_fit_clients=federation.per_round,
        min_available_clients=len(task.shares),
        evaluate_fn=score,
        on_fit_config_fn=configure,
        initial_parameters=ndarrays_to_parameters(task.initial),
    )
    mods = [secaggplus_mod] * federation.is_secure
    if settings:
        budgets = {name: value for name, value in settings.items() if name != "base"}
        strategy = Compressed(strategy, base=base, **budgets)
        mods.append(compression_mod(base=base))
    app = ClientApp(lambda context: Client(context).to_client(), mods)
    grid = LocalGrid(app, len(task.shares), keeps_state=federation.clients == federation.per_round)
    secure = SecAggPlusWorkflow(5, 3, max_weight=20_000) if federation.is_secure else None
    config = ServerConfig(federation.rounds)
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), config, strategy)
    DefaultWorkflow(secure)(grid, context)
    return _Outcome(float(np.mean(scores)), grid.up, grid.down, grid.trips)
