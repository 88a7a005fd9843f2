"""Where a subscriber's weights are: in memory of its own, or in the user's model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shoestring import _core
from shoestring._apply import announce, writable_on_host
from shoestring._arrays import named_items, to_core
from shoestring._errors import Error, WrongBase
from shoestring._interrupts import run_to_the_end
from shoestring._modules import set_extra_state, state_of
from shoestring._patterns import Selection
from shoestring._shards import view_in, whole_name
from shoestring._store.downloads import Route
from shoestring._views import is_torch, view_key


class OwnReplica:
    """A copy of the followed tensors.

    Attributes:
        core: Holds them, and knows what has changed.
        extra_state: The names of the extra state that is followed.
    """

    def __init__(self, only: Selection | None, options: _core.UnpackOptions) -> None:
        self._only = only
        self.core = _core.Subscriber(options)
        self.extra_state: list[str] = []

    def fingerprint(self) -> int | None:
        """Gives where the next route starts."""
        return self.core.fingerprint()

    def follow(self, route: Route) -> None:
        """Moves the copy."""
        names = None
        if route.names is not None:
            names, self.extra_state = _split(_chosen(self._only, route.names))
        self.core.follow(route.packets, names)


class ModelReplica:
    """The user's tensors. Those on another device have a copy on the host.

    Attributes:
        core: Prepares and writes the changes.
        extra_state: The names of the extra state that is followed.
    """

    def __init__(self, model: Any, only: Selection | None, options: _core.UnpackOptions) -> None:
        self._model, self._only = model, only
        self.core = _core.InPlaceSubscriber(options)
        self._names, self.extra_state = _split([*self._state()])  # as of the last `apply`
        self._prepared_names = self._names
        self._packets: list[Any] = []  # which the core views until `apply`
        self._copies: dict[tuple[object, ...], tuple[Any, Any]] = {}
        self._may_adopt = only is None

    def fingerprint(self) -> int | None:
        """Gives where the next route starts. At first, that is whatever the model holds."""
        if self._may_adopt:
            self._may_adopt = False
            with suppress(Error):  # It has tensors of its own that no publisher could take.
                self.core.adopt(self._to_core(self._targets(self._names)))
        return self.core.fingerprint()

    def follow(self, route: Route) -> None:
        """Decodes the route, and leaves the model as it is."""
        names = self._names
        if route.names is not None:
            names, self.extra_state = _split(self._followed(route.names))
        self.core.prepare(self._to_core(self._targets(names)), route.packets, names)
        self._packets, self._prepared_names = route.packets, names

    def apply(self, extra_state: Mapping[str, Any]) -> None:
        """Writes what `follow` has decoded."""
        changed, targets = self.core.changed(), self._targets(self._prepared_names)

        def finish() -> None:
            self._names, self._packets = self._prepared_names, []
            for name in changed:
                if is_torch(targets[name][0]):
                    announce(*targets[name])
            for name, value in extra_state.items():
                set_extra_state(self._model, name, value)

        try:
            self.core.apply(self._to_core(targets))
            run_to_the_end(finish)
        except BaseException:
            self._copies = {}  # so that the next route starts from what the devices really hold
            raise

    def _state(self) -> dict[str, Any]:
        return dict(named_items(state_of(self._model), "model"))

    def _followed(self, published: list[str]) -> list[str]:
        state = self._state()
        if self._only:
            return _chosen(self._only, published)
        lacking = [
            name for name in published if name not in state and whole_name(name) not in state
        ]
        others = state.keys() - {*published, *map(whole_name, published)}
        if lacking and (others or len(lacking) == len(published)):
            own = f" and has {min(others)!r}, which is not" if others else ""
            raise WrongBase(
                f"the model lacks the published tensor {lacking[0]!r}{own}; if that is meant, name "
                "the tensors to follow with only=, and otherwise leave out model= and load "
                "update.tensors()"
            )
        return [name for name in published if name not in set(lacking)] if lacking else published

    def _targets(self, names: list[str]) -> dict[str, tuple[Any, Any]]:
        """Gives each tensor, and what stands for it on the host. The model may have moved."""
        state, targets, copies = self._state(), {}, {}
        for name in names:
            tensor = view_in(state, name)
            if (key := view_key(tensor)) is None:
                targets[name] = tensor, writable_on_host(name, tensor)
                continue
            if key not in copies:
                known = self._copies.get(key)
                copies[key] = known or (tensor, writable_on_host(name, tensor))
            targets[name] = copies[key]
        self._copies = copies
        return targets

    def _to_core(self, targets: Mapping[str, tuple[Any, Any]]) -> _core.Tensors:
        return to_core({name: on_host for name, (_, on_host) in targets.items()}, "model")


def _chosen(only: Selection | None, published: list[str]) -> list[str]:
    chosen = only.of(published) if only else published
    if published and not chosen:
        raise Error(f"only chooses none of the published tensors, such as {published[0]!r}")
    return chosen


def _split(names: list[str]) -> tuple[list[str], list[str]]:
    """Gives the tensors, and the extra state."""
    return [x for x in names if not _core.is_extra_state(x)], [*filter(_core.is_extra_state, names)]
