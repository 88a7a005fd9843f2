"""A file or a folder, with the tensors that were found in it."""

import fnmatch
import json
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from shoestring._arguments import text_of
from shoestring._checkpoint.containers import distributed
from shoestring._checkpoint.containers.container import Container, Located, open_container
from shoestring._checkpoint.files.inputs import ByteArray, Inputs
from shoestring._checkpoint.files.listing import Listing, list_folder
from shoestring._checkpoint.files.regions import Region
from shoestring._checkpoint.model.weights import (
    INDEX_SUFFIX,
    USUAL_NAMES,
    is_too_small,
    likeliest_weights,
    without_name_clashes,
)
from shoestring._errors import Error

# Beside a model, smaller files travel as plain bytes, and so stay exact under a budget.
_SMALLEST_COMPANION = 16 << 10
# So do those beyond these counts. Linux gives a process 65,530 maps, and a packet has two inputs.
_MOST_CONTAINERS = 24_000
_MOST_TENSORS = 1 << 19
_LONGEST_GROUP = 300  # in characters, so that a tensor's name stays within its limit


class Contents:
    """The tensors of one set of files are *the model*, and all others are its *companions*.

    A lone file counts as a folder that holds nothing else.
    """

    def __init__(
        self,
        path: Path,
        inputs: Inputs,
        skips: Callable[[str], bool] = lambda _: False,
        *,
        is_base: bool = False,
    ) -> None:
        self._index = path.name if path.name.endswith(INDEX_SUFFIX) and path.is_file() else None
        self.path = path.parent if self._index else path
        self.is_folder = self.path.is_dir()
        self.root = self.path if self.is_folder else path.parent
        self.inputs = inputs
        self.containers: dict[str, Container] = {}
        self.problems: dict[str, str] = {}  # of files that look like containers, but are none
        self._is_base = is_base
        self._scanned: set[str] = set()
        self._tensors = 0
        self._single_file: ByteArray | None = None
        if self.is_folder:
            self.listing = list_folder(self.root, skips, is_strict=not is_base)
        else:
            self._single_file = inputs.map(path)
            mode = stat.S_IMODE(path.stat().st_mode) & 0o777
            self.listing = Listing(
                {path.name: mode}, stamps={path.name: (0, len(self._single_file), 0, 0)}
            )
        self._shards: set[str] = set()
        names = reversed(self.listing.files) if self.is_folder else ()
        self._unread_metadata = [n for n in names if f"/{n}".endswith(f"/{distributed.METADATA}")]
        self.model = next(self.candidates(), [])

    def map(self, name: str) -> ByteArray:
        """Views one of the files."""
        return self.inputs.map(self.root / name) if self._single_file is None else self._single_file

    def release(self, name: str, *, was_used: bool = True) -> None:
        """Says that a file's bytes are no longer needed, unless for its tensors."""
        if name not in self.containers and self.is_folder:
            self.inputs.unmap(self.root / name, was_used=was_used)

    def candidates(self) -> Iterator[list[Container]]:
        """Gives the sets of files that could be the model, the likeliest first."""
        too_small = []
        for pattern in [self._index] if self._index else USUAL_NAMES if self.is_folder else ():
            model = self._matching(pattern)
            if (
                model
                and "*" in pattern
                and is_too_small(model, self._larger_than(_SMALLEST_COMPANION))
            ):
                too_small.append(model)
            elif model:
                yield model
        for smallest in (_SMALLEST_COMPANION, 0):
            if model := likeliest_weights(self._larger_than(smallest)):
                yield model
                break
        yield from too_small

    def containers_at(self, names: list[str]) -> list[Container]:
        """Gives those of these files that have tensors, unless their names clash."""
        self._scan_shards()
        return without_name_clashes(map(self._scan, filter(None, map(self._resolve, names))))

    def model_tensors(self, model: list[Container] | None = None) -> dict[str, Located]:
        """Gives the tensors of the model, or of these files, by their own names and in order."""
        return {
            name: Located(container, region)
            for container in (self.model if model is None else model)
            for name, region in container.found.tensors.items()
        }

    @property
    def is_list(self) -> bool:
        """Whether the model is a saved list of tensors."""
        return len(self.model) == 1 and self.model[0].found.is_list

    def groups(self) -> dict[str, dict[str, Located]]:
        """Gives the companions by their groups, and then by their own names."""
        in_model = {container.path for container in self.model}
        others = (x for x in self._larger_than(_SMALLEST_COMPANION) if x.path not in in_model)
        return self._grouped([*((x, x.found.inner) for x in self.model), *map(_all_of, others)])

    def companions(self) -> dict[str, Located]:
        """Gives the companions by the names that they have in a packet."""
        groups = self.groups().items()
        return {companion_name(key, name): x for key, group in groups for name, x in group.items()}

    def all_groups(self) -> dict[str, dict[str, Located]]:
        """Groups the tensors of all files, since any file of a base may match a companion."""
        return self._grouped(map(_all_of, self._larger_than(_SMALLEST_COMPANION * self.is_folder)))

    def require_model(self) -> None:
        """Raises unless there are tensors, with the reason if one is known."""
        if self.model:
            return
        for name, problem in self.problems.items():
            raise Error(f"{self.root / name}: no tensors could be read from it: {problem}")
        raise Error(f"{self.path}: it holds no tensors in a format that shoestring knows")

    def _resolve(self, name: str) -> str | None:
        """Follows a link within the folder to its file."""
        if name in self.listing.links:
            real, root = Path(os.path.realpath(self.root / name)), self.root.resolve()
            name = real.relative_to(root).as_posix() if real.is_relative_to(root) else ""
        return name if name in self.listing.files else None

    def _shards_in(self, index: str) -> list[str]:
        try:
            listed = json.loads(self.map(self._resolve(index) or index).tobytes())["weight_map"]
            return list({str(name) for name in listed.values()})
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self.problems[index] = "it is not JSON with a weight_map from tensors to files"
            return []

    def _matching(self, pattern: str) -> list[Container]:
        top = [name for name in (*self.listing.files, *self.listing.links) if "/" not in name]
        names = sorted(
            name for name in top if name == pattern or fnmatch.fnmatchcase(name, pattern)
        )
        names = [name for name in names if self._resolve(name)]
        is_index = names and pattern.endswith(INDEX_SUFFIX)
        return self.containers_at(sorted(self._shards_in(names[0])) if is_index else names)

    def _grouped(
        self, found: Iterable[tuple[Container, dict[str, Region]]]
    ) -> dict[str, dict[str, Located]]:
        groups: dict[str, dict[str, Located]] = defaultdict(dict)
        for container, regions in found:
            group = groups[container.group if self.is_folder else ""]
            for name, region in regions.items():
                group.setdefault(name, Located(container, region))
        return {key: group for key, group in groups.items() if group and len(key) <= _LONGEST_GROUP}

    def _larger_than(self, smallest: int) -> list[Container]:
        """A sharded checkpoint's files count whatever their size, since they make up one."""
        self._scan_shards()
        names = (
            n
            for n in self.listing.files
            if self.listing.size_of(n) >= smallest or n in self._shards
        )
        return list(filter(None, map(self._scan, names)))

    def _scan_shards(self) -> None:
        while self._unread_metadata:
            name = self._unread_metadata.pop()
            for file, pieces in distributed.read_pieces(self.map(name)).items():
                shard = name.removesuffix(distributed.METADATA) + file
                if shard in self.listing.files and self._scan(shard, pieces):
                    self._shards.add(shard)
            self.release(name, was_used=False)

    def _scan(self, name: str, pieces: list[distributed.Piece] | None = None) -> Container | None:
        if name in self._scanned or len(self.containers) == _MOST_CONTAINERS:
            return self.containers.get(name)
        self._scanned.add(name)
        try:
            data = self.map(name)
        except PermissionError:
            if self._is_base:
                return None
            raise
        container = (
            Container(name, data, distributed.scan_shard(data, pieces))
            if pieces
            else open_container(name, data)
        )
        count = len(container.found.tensors) + len(container.found.inner)
        if container.found.problem:
            self.problems[name] = container.found.problem
        if 0 < count <= _MOST_TENSORS - self._tensors:
            self._tensors += count
            self.containers[name] = container
        self.release(name, was_used=False)
        return self.containers.get(name)


def companion_name(group: str, name: str) -> str:
    """Gives the name that a companion has in a packet."""
    return f"{text_of(group)}/{name}" if group else name


def _all_of(container: Container) -> tuple[Container, dict[str, Region]]:
    return container, container.found.inner | container.found.tensors
