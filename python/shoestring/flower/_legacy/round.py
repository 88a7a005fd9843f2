"""A round of the server as the legacy API's instructions, results and failures."""

from typing import Any

from flwr.common import Code, Scalar
from flwr.server.client_proxy import ClientProxy

from shoestring import Error
from shoestring.flower._legacy.fedavg import Results
from shoestring.flower._legacy.parameters import Ins, from_parameters
from shoestring.flower._legacy.proxy import CompressingProxy, end_run_on_disconnect
from shoestring.flower._legacy.secure_aggregation import find_secure_sum
from shoestring.flower._server.broadcast import Instruction
from shoestring.flower._server.budgets import NodeId
from shoestring.flower._server.round import ServerRound
from shoestring.flower._server.state import ServerState
from shoestring.flower._server.strategies import is_private, unwrap
from shoestring.flower._server.summation import Summation
from shoestring.flower._wire.model_arrays import ModelArrays, read_models
from shoestring.flower._wire.protocol import REPLICA_LOST_BY


class LegacyRound:
    """Publishes the models in a strategy's instructions, and makes a proxy for each client.

    Attributes:
        core: What does not depend on the API.
        proxies: The proxies, in the order of the instructions.
        secure_sum: The workflow's settings, if the replies are to be summed.
    """

    def __init__(
        self,
        state: ServerState,
        pairs: list[tuple[ClientProxy, Ins]],
        strategy: Any,
        is_training: bool,
        summation: Summation | None,
    ) -> None:
        models = read_models(from_parameters(ins.parameters) for _, ins in pairs)
        instructions: dict[NodeId, Instruction] = {
            proxy.cid: _make_instruction(model, ins.config, strategy)
            for (proxy, ins), model in zip(pairs, models, strict=True)
        }
        self.secure_sum = find_secure_sum(summation is not None) if is_training else None
        if summation is not None and self.secure_sum is not None:
            first = next(iter(instructions.values()))
            if any(model is not first.model for model in models):
                raise Error("replies can be summed only if all clients are sent the same model")
            roles = {**first.roles, **state.roles_for(first.model)}
            plan = summation.plan(
                first.model, roles, self.secure_sum, len(pairs), is_private=first.is_private
            )
            instructions = dict.fromkeys(instructions, first._replace(plan=plan))
        self.core = ServerRound(state, instructions, is_training)
        self.proxies = [CompressingProxy(proxy, self.core, unwrap(strategy)) for proxy, _ in pairs]
        for proxy, _ in pairs:
            end_run_on_disconnect(proxy, state.nodes[proxy.cid])

    def retry_lost_clients(self, group_id: int, results: list[Any], failures: list[Any]) -> None:
        """Gives clients that have lost their replicas a second try, and updates both lists.

        A proxy does this itself when it is called, but Flower's workflows do not call proxies.
        Secure aggregation has no second try, so there the clients catch up in their next round.
        """
        answered = {proxy.cid for proxy, _ in results}
        for proxy in self.proxies:
            if proxy.was_called or proxy.cid in answered:
                continue
            causes = [f[1].status.message if isinstance(f, tuple) else str(f) for f in failures]
            lost = [
                i for i, cause in enumerate(causes) if REPLICA_LOST_BY.format(proxy.cid) in cause
            ]
            if not lost:
                self.core.record_failure(proxy.cid, "; ".join(sorted(set(causes))) or "no reply")
                continue
            if self.secure_sum is not None:
                self.core.forget_replica(proxy.cid, causes[lost[0]])
                continue
            del failures[lost[0]]
            try:
                result = proxy.retry_with_full_copy(group_id, causes[lost[0]])
            except Exception as error:  # Flower's proxies raise whatever the client has.
                failures.append(error)
            else:
                (results if result.status.code == Code.OK else failures).append((proxy, result))


def open_results(results: Results, failures: list[Any]) -> Results:
    """Opens the results that did not come through their proxies. Bad ones join the failures."""
    opened = []
    for proxy, result in results:
        is_packed = isinstance(proxy, CompressingProxy) and not proxy.was_called
        try:
            opened.append((proxy, proxy.open_result(result) if is_packed else result))
        except Error as error:
            failures.append(error)
    return opened


def unwrap_proxies(outcomes: list[Any]) -> list[Any]:
    """Gives results or failures with Flower's own proxies, which are those the strategy knows."""
    return [
        (o[0].proxy, o[1]) if isinstance(o, tuple) and isinstance(o[0], CompressingProxy) else o
        for o in outcomes
    ]


def _make_instruction(model: ModelArrays, config: dict[str, Scalar], strategy: Any) -> Instruction:
    """Adds the roles in FL4Health's lists, which only the strategy's packer reveals."""
    packer: Any = getattr(unwrap(strategy), "parameter_packer", None)
    names, kind = list(model.items), type(packer).__name__
    private = is_private(strategy, [config])
    if kind == "ParameterPackerWithControlVariates":
        variates = names[packer.size_of_model_params :]
        return Instruction(model, private, dict.fromkeys(variates, "control_variate"))
    if kind == "ParameterPackerWithClippingBit" and names:
        return Instruction(model, True, dict.fromkeys(names[:-1], "gradient"))
    return Instruction(model, private)
