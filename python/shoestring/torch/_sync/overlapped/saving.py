"""Sync's state dict."""

from collections.abc import Mapping
from typing import Any

import torch

from shoestring import Error
from shoestring._arguments import count, real
from shoestring.torch._sync.overlapped.peers import Group, Peers
from shoestring.torch._sync.overlapped.values import Values, read_values, write_values
from shoestring.torch._sync.states import Fields, Saved, State, States


def save(peers: Peers) -> dict[str, Any]:
    """As `Sync.state_dict`."""
    meetings, core = peers.meetings, peers.meetings.core
    common: Fields = {"shared": {}}
    own: Fields = {"residuals": {}, "updates": {}}
    for _, name, values in read_values(meetings):
        common["shared"][name], own["updates"][name] = values.shared.clone(), values.update.clone()
        own["residuals"][name] = values.residual.bfloat16()  # It has 8 bits, so this is exact.
    notes = {
        "schedule": torch.frombuffer(bytearray(core.save()), dtype=torch.uint8),
        "steps": core.steps(),
        "share": core.budget() / meetings.weights.nbytes,
        "checksums": dict(peers.untrained.checksums),
        "never_meets": _never_meets(peers),
    }
    return _states_of(peers).save(State(common, own, notes))


def load(peers: Peers, saved: Saved) -> None:
    """As `Sync.load_state_dict`."""
    meetings, core = peers.meetings, peers.meetings.core
    state = _states_of(peers).load(saved, ["shared"], ["residuals", "updates"])
    schedule, checksums = state.notes.get("schedule"), state.notes.get("checksums")
    if not (isinstance(schedule, torch.Tensor) and isinstance(checksums, Mapping)):
        raise Error("this state dict of a Sync is not whole")
    steps = count("the saved steps", state.notes.get("steps"))
    budget = real("the saved budget", state.notes.get("share")) * meetings.weights.nbytes

    meetings.wait_for_exchanges()
    if isinstance(peers, Group) and not state.has_moved:
        core.load(schedule.cpu().numpy().tobytes())
        peers.untrained.checksums = dict(checksums)
    else:
        core.regroup(*peers.place)
        core.set_steps(steps)
        if budget:
            core.set_budget(budget)
    fields = state.common["shared"], state.own["residuals"], state.own["updates"]
    # All the training of a rank that never meets is in its update.
    shares_update = state.notes.get("never_meets") and not _never_meets(peers)
    for index, name in enumerate(meetings.weights.trained):
        shared, residual, update = (field[name] for field in fields)
        if shares_update:
            shared, update = shared + update, torch.zeros_like(update)
        write_values(meetings, index, Values(shared, residual, update))
    peers.after_loading()


def _never_meets(peers: Peers) -> bool:
    return isinstance(peers, Group) and peers.place[1] == 1


def _states_of(peers: Peers) -> States:
    return States("Sync", peers.meetings.weights.trained, *peers.place)
