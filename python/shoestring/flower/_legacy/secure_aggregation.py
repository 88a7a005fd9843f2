"""A training round under Flower's `SecAggPlusWorkflow`, whose results all hold the same mean."""

import inspect
from dataclasses import replace
from logging import WARNING
from typing import Any

from flwr.common import log, parameters_to_ndarrays
from flwr.server.workflow import SecAggPlusWorkflow

from shoestring import Error
from shoestring.flower._legacy.fedavg import Results
from shoestring.flower._legacy.parameters import to_parameters
from shoestring.flower._server.round import ServerRound
from shoestring.flower._server.summation import Summation
from shoestring.flower._wire.protocol import KEY, NEEDS_SECAGG, NEEDS_SUMMABLE
from shoestring.flower._wire.records import to_arrays
from shoestring.flower._wire.secure_sum import WORD_BYTES, SecureSum


def find_secure_sum(is_summable: bool) -> SecureSum | None:
    """Gives the settings of the workflow among our callers, since Flower tells no strategy them.

    Raises:
        Error: There is one though replies are not summable, or none though they are.
    """
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "setup_stage" else None
        if isinstance(caller, SecAggPlusWorkflow):
            if not is_summable:
                raise Error(NEEDS_SUMMABLE)
            return SecureSum(*(getattr(caller, name) for name in SecureSum._fields))
        frame = frame.f_back
    if is_summable:
        raise Error(NEEDS_SECAGG)
    return None


def open_sum(
    results: Results,
    failures: list[Any],
    server_round: ServerRound,
    summation: Summation,
    secure_sum: SecureSum,
) -> Results:
    """Gives the results, each with the mean model, or none if their sum cannot be decoded."""
    if not results:
        return []
    try:
        *_, mean = parameters_to_ndarrays(results[0][1].parameters)
        opened = []
        for proxy, result in results:
            metrics = dict(result.metrics)
            header = metrics.pop(KEY, None)
            examples = server_round.accept_summand(proxy.cid, header, WORD_BYTES * mean.size)
            opened.append((proxy, replace(result, num_examples=examples, metrics=metrics)))
        summed = summation.finish(secure_sum.to_sum(mean, len(results)), server_round.share_kept)
    except Error as error:
        log(WARNING, "shoestring: the sum of this round cannot be used: %s", error)
        failures.append(error)
        return []
    server_round.accept_sum(summed, len(results))
    parameters = to_parameters(to_arrays(summed.model))
    return [(proxy, replace(result, parameters=parameters)) for proxy, result in opened]
