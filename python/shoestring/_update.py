"""One version of a model, as a Subscriber hands it over."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shoestring import _core
from shoestring._arrays import Destination, Framework
from shoestring._errors import Error
from shoestring._packet import unpack
from shoestring._store.follower import Follower, Stage
from shoestring._store.layout import Record
from shoestring._store.replicas import ModelReplica, OwnReplica
from shoestring._views import numpy_dtype, to_torch

_Item = TypeVar("_Item")


class TensorChanges(NamedTuple):
    """The elements of one tensor that have changed. The fields are those of vLLM's sparse patches.

    Attributes:
        name: The tensor's name on the trainer.
        indices: Places in the flattened tensor, ascending. They are int32, or int64 for a tensor
            of 2³¹ elements or more.
        values: The new value at each, in the tensor's dtype.
        full_shape: The tensor's shape.

    Examples:
        >>> import numpy as np, shoestring
        >>> publisher = shoestring.Publisher({"w": np.zeros(3)}, store="run")
        >>> subscriber = shoestring.Subscriber("run")
        >>> weights = dict(subscriber.fetch().tensors())
        >>> patch = publisher.publish({"w": np.array([0.0, 5.0, 0.0])})
        >>> [(*change[:3],) for change in subscriber.fetch().changes()]
        [('w', array([1], dtype=int32), array([5.]))]
    """

    name: str
    indices: Any
    values: Any
    full_shape: tuple[int, ...]


class Update:
    """All that has changed since the last update that you took. `Subscriber.fetch` makes it.

    You have taken it once `apply` has returned, or you have read `tensors` or `changes` to the end.
    If you stop before that, the next update has these changes again. An update can be used until
    its subscriber has fetched a newer one.

    Attributes:
        step: The trainer's step.
        extras: The named values that were published with it, "step" among them.
        fingerprint: The `shoestring.fingerprint` of the whole published model.
        names: The tensors that have changed.

    Examples:
        >>> import numpy as np, shoestring
        >>> publisher = shoestring.Publisher({"w": np.zeros(3), "b": np.zeros(1)}, store="run")
        >>> subscriber = shoestring.Subscriber("run")
        >>> weights = dict(subscriber.fetch().tensors())
        >>> patch = publisher.publish({"w": np.ones(3)}, step=10)
        >>> update = subscriber.fetch()
        >>> update.step, dict(update.tensors())
        (10, {'w': array([1., 1., 1.])})
        >>> [change.name for change in update.changes()]
        ['w']
        >>> shoestring.Subscriber("run", model=weights).fetch().apply()
        ['w']
    """

    def __init__(self, follower: Follower, record: Record, framework: Framework | None) -> None:
        self._follower, self._offer, self._framework = follower, follower.offer, framework
        replica = follower.replica
        self._changed = replica.core.changed()
        published = unpack(record.packet, framework=framework)
        self._extra_state = {key: published[key] for key in replica.extra_state if key in published}
        self.step, self.extras = record.step, dict(record.extras)
        self.fingerprint = f"{record.fingerprint:016x}"
        self.names = [*self._changed, *self._extra_state]

    def __repr__(self) -> str:
        return f"<Update to step {self.step}, with {len(self.names)} changed tensors>"

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Gives each tensor that has changed, whole, as an engine's `load_weights` takes them.

        Returns:
            Pairs of a name and a tensor on the CPU. Each is a copy that is made when you come to
            it. Tied tensors come under each of their names, and any extra state comes last.
        """
        core = self._own("tensors")
        with self._follower.reading(self._offer, Stage.BEGUN):
            views = Destination(None, "numpy")(core.view())

        def read(name: str) -> tuple[str, Any]:
            return name, self._convert(views[name].copy()) if name in views else self._extra_state[
                name
            ]

        return self._take(self.names, read)

    def changes(self) -> Iterator[TensorChanges]:
        """Gives the changed elements of each tensor, as flat indices and values.

        Returns:
            One `TensorChanges` for each tensor that has changed. In the first update, all elements
            have. After a gap, an element that has changed back may be listed too. Extra state is
            left out.
        """
        core = self._own("changes")
        with self._follower.reading(self._offer, Stage.BEGUN):
            names = self._changed

        def read(name: str) -> TensorChanges:
            ((_, dtype, shape, data, positions),) = core.changes(name).export()
            indices = np.asarray(positions, np.int32 if np.prod(shape) < 2**31 else np.int64)
            values = data.view(numpy_dtype(dtype))
            return TensorChanges(name, self._convert(indices), self._convert(values), tuple(shape))

        return self._take(names, read)

    def apply(self) -> list[str]:
        """Writes the update into the subscriber's `model`. Nothing else may use that meanwhile.

        The update has been decoded and checked already, so this only makes sure that the model is
        as it was, and writes the changed values.

        Returns:
            `names`.

        Raises:
            WrongBase: The model has been changed since the update was decoded. Nothing has been
                written, and the next `fetch` mends the model.
        """
        follower, replica = self._follower, self._follower.replica
        if not isinstance(replica, ModelReplica):
            raise Error("apply needs Subscriber(store, model=model); or load update.tensors()")
        with follower.reading(self._offer, Stage.BEGUN):
            try:
                replica.apply(self._extra_state)
            except BaseException:
                follower.start_over()
                raise
            follower.stage = Stage.TAKEN
            follower.downloads.keep(())
        return self.names

    def _view(self) -> _core.Tensors:
        """Takes the update, and gives all of the subscriber's tensors with no copy."""
        with self._follower.reading(self._offer, Stage.TAKEN):
            return self._own("tensors").view()

    def _own(self, method: str) -> _core.Subscriber:
        if not isinstance(self._follower.replica, OwnReplica):
            raise Error(f"a subscriber with a model has no {method} of its own; call apply()")
        return self._follower.replica.core

    def _convert(self, array: Any) -> Any:
        return to_torch(array) if self._framework == "torch" else array

    def _take(self, names: list[str], read: Callable[[str], _Item]) -> Iterator[_Item]:
        follower = self._follower
        for name in names:
            with follower.reading(self._offer, Stage.BEGUN):
                item = read(name)
            yield item
        with follower.lock:
            if follower.offer == self._offer:
                follower.stage = Stage.TAKEN
