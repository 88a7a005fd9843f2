"""A folder for `from_pretrained` that follows a store."""

import hashlib
from contextlib import suppress
from pathlib import Path

from shoestring import _core
from shoestring._arrays import to_core
from shoestring._checkpoint.containers import safetensors_files
from shoestring._checkpoint.errors import errors_naming
from shoestring._checkpoint.files.inputs import Inputs
from shoestring._checkpoint.files.regions import Array
from shoestring._checkpoint.model.reading import read_model
from shoestring._checkpoint.writing.formats import write_tensors
from shoestring._checkpoint.writing.sources import ArraySource
from shoestring._errors import Error, WrongBase
from shoestring._output import replacing
from shoestring._packet import fingerprint
from shoestring._store import layout
from shoestring._store.files import open_files
from shoestring._subscriber import Subscriber
from shoestring._update import Update

_WEIGHTS = "model.safetensors"
_STEP = "shoestring.step"  # In the metadata, it also shows that the file is ours to replace.
_CONFIG = "shoestring.config"


class Mirror:
    """It goes on from the weights that an earlier one has left in the folder.

    Attributes:
        store: The store's files.
    """

    def __init__(self, location: str, folder: Path, threads: int | None) -> None:
        self.store = open_files(location, None)
        self._location, self._folder, self._threads = location, folder, threads
        self._metadata: dict[str, str] = {}  # of the weights in the folder
        self._weights = self._read_own_weights()
        self._subscriber = Subscriber(location, model=self._weights, threads=threads)
        self._notes: set[str] = set()

    def is_store_empty(self) -> bool:
        """Says whether nothing has been published yet."""
        return not layout.list_versions(self.store)

    def refresh(self, *, waits: bool) -> tuple[int, int, list[str]]:
        """Writes the next version, and gives its step, the bytes fetched, and any new notes."""
        before = self._subscriber.bytes_fetched
        try:
            update = self._subscriber.wait() if waits else self._subscriber.fetch()
            tensors = self._take(update)
        except WrongBase:
            if self._weights is None:
                raise
            self._weights = None  # The store has another model now.
            self._subscriber = Subscriber(self._location, threads=self._threads)
            return self.refresh(waits=waits)
        if update is None or tensors is None:
            raise Error(f"{self.store} holds no version")
        self._folder.mkdir(parents=True, exist_ok=True)
        config, notes = self._write_config()
        metadata = {"format": "pt", _STEP: str(update.step), _CONFIG: config}
        if update.names or metadata != self._metadata:
            self._write_weights(tensors, metadata)
        notes += [f"{name} is left out" for name in update.names if _core.is_extra_state(name)]
        notes = [note for note in notes if note not in self._notes]
        self._notes.update(notes)
        return update.step, self._subscriber.bytes_fetched - before, notes

    def _take(self, update: Update | None) -> _core.Tensors | None:
        if update is None:
            return None
        if self._weights is None:
            return update._view()
        update.apply()
        weights = {name: x for name, x in self._weights.items() if not _core.is_extra_state(name)}
        # A model with fewer or more tensors can be followed too, but this must be all of it.
        if fingerprint(weights, threads=self._threads) != update.fingerprint:
            raise WrongBase("the folder has other tensors than the store")
        return to_core(weights)

    def _read_own_weights(self) -> dict[str, Array] | None:
        path = self._folder / _WEIGHTS
        if self._folder.exists() and not self._folder.is_dir():
            raise Error(f"cannot write to {self._folder}: it is not a folder")
        others = [*self._folder.glob("*.safetensors"), *self._folder.glob("pytorch_model*.bin")]
        with Inputs() as inputs:
            if path in others:
                with errors_naming(path):
                    self._metadata = dict(safetensors_files.scan(inputs.map(path)).metadata)
            for other in others:
                if other != path or _STEP not in self._metadata:
                    raise Error(
                        f"{other} has weights that follow did not write; move it away, or name "
                        "another folder"
                    )
            return (
                {name: x.copy() for name, x in read_model(path, inputs).items()} if others else None
            )

    def _write_weights(self, tensors: _core.Tensors, metadata: dict[str, str]) -> None:
        path, source = self._folder / _WEIGHTS, ArraySource(tensors)
        with replacing(path) as file:
            write_tensors(file, path, source, [*source.layouts], metadata)
        self._metadata = metadata

    def _write_config(self) -> tuple[str, list[str]]:
        """Gives the digest of the file if that is ours to replace later, and any note."""
        path, wanted = self._folder / "config.json", None
        with suppress(FileNotFoundError):
            wanted = self.store.read(layout.CONFIG)
        found = path.read_bytes() if path.exists() else None
        is_ours = found is None or _digest(found) == self._metadata.get(_CONFIG)
        if wanted is None:
            if is_ours:
                path.unlink(missing_ok=True)  # It would be of an earlier model.
            return "", [
                f"the store has no config.json; put the model's in {self._folder}"
            ] * is_ours
        if found != wanted and not is_ours:
            return "", [f"{path} is not the store's; remove it to get that"]
        if found != wanted:
            with replacing(path) as file:
                file.write(wanted)
        return _digest(wanted), []


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
