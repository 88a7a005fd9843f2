"""A packet in a file, with its base."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from shoestring import _core
from shoestring._arguments import unpack_options
from shoestring._checkpoint.base.pairing import (
    Pairing,
    companions_base,
    model_base,
    models_to_try,
    view_for_core,
)
from shoestring._checkpoint.errors import errors_naming
from shoestring._checkpoint.files.inputs import Inputs
from shoestring._checkpoint.model.contents import Contents
from shoestring._checkpoint.packet.first_manifest import FirstManifest, read_first_manifest
from shoestring._checkpoint.packet.manifest import Manifest, is_first_manifest, read_manifest
from shoestring._checkpoint.writing.sources import PacketSource
from shoestring._errors import CorruptPacket, WrongBase
from shoestring._packet import PacketInfo, to_info

_Result = TypeVar("_Result")

# With no limit given, a packet may unpack to this many times its size. That takes disk, not memory.
_PLAUSIBLE_RATIO = 1000


class PacketFile:
    """A checked packet. Its model and its companions are each bound to the base on first use."""

    def __init__(
        self,
        path: Path,
        base: Contents | None,
        inputs: Inputs,
        max_decoded_bytes: int | str | None = None,
        threads: int | None = None,
    ) -> None:
        self.path, self.base = path, base
        data = inputs.map(path)
        self.nbytes = len(data)
        self.options = unpack_options(max_decoded_bytes, threads)
        if max_decoded_bytes is None:
            plausible = _PLAUSIBLE_RATIO * self.nbytes
            self.options.max_decoded_bytes = max(self.options.max_decoded_bytes, plausible)
        with errors_naming(path):
            self.checkpoint = _core.Checkpoint(data)
            self._infos_without_base = [
                to_info(self.checkpoint.inspect(part, None, 1)) for part in (False, True)
            ]

    @cached_property
    def manifest(self) -> Manifest | FirstManifest | None:
        """The description of the packed files. A packet from `shoestring.pack` has none."""
        if not (manifest := self.checkpoint.manifest()):
            return None
        with errors_naming(self.path):
            if is_first_manifest(manifest):
                return read_first_manifest(manifest, len(self._infos_without_base[0].entries))
            return read_manifest(manifest)

    @cached_property
    def model(self) -> PacketSource:
        """The model's tensors. Raises WrongBase if the base does not fit."""
        return PacketSource(
            self._with_model(
                lambda base: _core.CheckpointReader(self.checkpoint, False, base, self.options)
            )
        )

    @cached_property
    def companions(self) -> PacketSource:
        """The tensors that are not the model's."""
        with errors_naming(self.path):
            base = self._companions_base()
            return PacketSource(_core.CheckpointReader(self.checkpoint, True, base, self.options))

    def inspect(self) -> tuple[PacketInfo, PacketInfo]:
        """Lists the model and its companions. Names that are left to a base need that."""
        if self.base is None:
            return self._infos_without_base[0], self._infos_without_base[1]
        threads = self.options.threads
        model = self._with_model(lambda base: self.checkpoint.inspect(False, base, threads))
        try:
            companions = to_info(self.checkpoint.inspect(True, self._companions_base(), threads))
        except WrongBase:  # The base may be the weights alone.
            companions = self._infos_without_base[1]
        return to_info(model), companions

    def list_files(self) -> tuple[dict[str, int | None], dict[str, str]]:
        """Gives each file's size, if the packet says it, and each link's target."""
        manifest = self._own_manifest()
        if isinstance(manifest, Manifest):
            return {file.path: file.nbytes for file in manifest.files}, manifest.links
        if manifest is None or not manifest.is_folder:
            return {}, {}
        others = {
            name: len(x) if isinstance(x, bytes) else None for name, x in manifest.files.items()
        }
        return dict.fromkeys(shard.file for shard in manifest.shards) | others, {}

    @cached_property
    def pairing(self) -> Pairing:
        """What the packet says that it uses of its base."""
        manifest = self._own_manifest()
        return manifest.pairing if isinstance(manifest, Manifest) else Pairing()

    def _own_manifest(self) -> Manifest | FirstManifest | None:
        try:
            return self.manifest
        except CorruptPacket:  # A program in C++ may have put a manifest of its own there.
            return None

    def _with_model(self, use: Callable[[_core.Tensors | None], _Result]) -> _Result:
        """Tries each set of files that could be the base's model, and keeps the one that fits."""
        base, is_list = self.base, self.checkpoint.is_list()
        if (
            self.pairing.model == []
            or base is None
            or not self._infos_without_base[0].base_fingerprint
        ):
            with errors_naming(self.path):
                return use(view_for_core({}, is_list=is_list) if self.pairing.model == [] else None)
        base.require_model()
        failures = []
        with errors_naming(self.path):
            for model in models_to_try(self.pairing, base):
                base.model = model
                try:
                    arrays = model_base(self.pairing, base, is_list=is_list)
                    return use(view_for_core(arrays, is_list=is_list))
                except WrongBase as error:
                    failures.append(error)
            raise failures[0]

    def _companions_base(self) -> _core.Tensors | None:
        if not self._infos_without_base[1].base_fingerprint or (
            self.base is None and self.pairing.groups
        ):
            return None
        return view_for_core(companions_base(self.pairing, self.base) if self.base else {})
