"""One file that holds tensors."""

from dataclasses import dataclass, field

from shoestring._checkpoint import containers
from shoestring._checkpoint.containers import compressed
from shoestring._checkpoint.containers.scan_result import Malformed, ScanResult
from shoestring._checkpoint.files.inputs import ByteArray
from shoestring._checkpoint.files.regions import Array, Region


@dataclass(frozen=True)
class Container:
    """A file's bytes, and the tensors that were found in them."""

    path: str  # within its folder
    data: ByteArray  # the file's bytes, or those of its image if it has `methods`
    found: ScanResult
    methods: list[int] = field(default_factory=list)  # see `compressed`

    @property
    def group(self) -> str:
        """What the names of its tensors are relative to. A sharded checkpoint's files share one."""
        return self.path.rpartition("/")[0] if self.found.kind == "shard" else self.path

    @property
    def nbytes(self) -> int:
        """The size of its tensors."""
        return sum(region.nbytes for region in self.found.tensors.values())


@dataclass(frozen=True)
class Located:
    """A tensor in a file."""

    container: Container
    region: Region

    @property
    def array(self) -> Array:
        """A view of the tensor in the file's bytes."""
        return self.region.view(self.container.data)


def open_container(name: str, data: ByteArray) -> Container:
    """Scans any file. One that is compressed is inflated into a temporary file."""
    found = containers.scan(data)
    methods = (
        compressed.methods_of(data) if found.kind in ("npz", "torch") and found.archives else []
    )
    if not methods:
        return Container(name, data, found)
    try:
        image = compressed.image_of(data, methods)
    except Malformed as error:
        return Container(name, data, ScanResult(problem=str(error)))
    return Container(name, image, containers.scan(image), methods)
