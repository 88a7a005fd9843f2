"""The packets that a publisher keeps in its store, so that a new worker has a short route."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from shoestring import _core
from shoestring._arguments import pack_options
from shoestring._errors import StoreError
from shoestring._store.downloads import Downloads, map_file, spool_file
from shoestring._store.files import Files, Stamp
from shoestring._store.layout import Hop, choose_route, list_hops, outweighs_full_copy

_SPANS = (4, 16, 64, 256)  # of merged patches, in versions
_MOST_PATCHES = 256
_OLDEST_COPY = 256  # in versions, so that one that has rotted unseen does not last
# On a faster link, decoding a few patches takes as long as a full copy, and keeping to the limit on
# time would take one of those at nearly every step.
_FASTEST_LINK = 125e6


class Shelf:
    """Each method takes the publisher's replica as it is, for the version that it is given.

    Attributes:
        downloads: A local copy of what merging needs: the newest full copy, and patches since.
        model_bytes: The size of the replica.
    """

    def __init__(
        self,
        store: Files,
        publisher: _core.Publisher,
        *,
        is_exact: bool,
        copy_every: int | None,
        threads: int | None,
    ) -> None:
        self._store, self._publisher, self._threads = store, publisher, threads
        self._is_exact, self._copy_every = is_exact, copy_every
        self._hops: dict[Hop, Stamp | None] = {}  # A file has no stamp until it has been listed.
        self._speed = 0.0
        self._latest: Hop | None = None  # the last patch of one step
        self._spoilt: set[str] = set()
        self.downloads = Downloads(store)
        self.model_bytes = sum(len(data) for *_, data, _ in publisher.view().export())

    def add_patch(self, hop: Hop, patch: bytes) -> None:
        """Writes the patch of one step."""
        self._write_patch(hop, patch)
        self._latest = hop

    def is_too_much(self, patches: list[bytes]) -> bool:
        """Says whether a full copy had better take their place."""
        nbytes = sum(hop.nbytes for hop in self._full_copies()[-1:])
        return len(patches) > 1 and (
            2 * sum(map(len, patches)) > nbytes or len(patches) > _MOST_PATCHES
        )

    def make_room(self, published: int) -> None:
        """After a failed write, removes all that a new worker does not need to reach this."""
        with suppress(StoreError):
            self.take_stock()
            if route := choose_route([*self._hops], None, published):
                self._keep({*route})

    def add_full_copy(self, version: int, extras: dict[str, Any]) -> None:
        """Writes it, by way of a temporary file, in the room of all but the newest other."""
        self._keep(self._hops.keys() - self._full_copies()[:-1])
        replica = self._publisher.view()
        with spool_file(self.model_bytes) as file:
            try:
                writer = _core.CheckpointWriter(file.fileno(), pack_options(threads=self._threads))
                fingerprint = self._publisher.fingerprint()
                writer.finish(b"", replica, None, _core.Tensors(), None, extras, None, fingerprint)
            except OSError as error:
                cause = f"cannot write a full copy to the temporary folder: {error.strerror}"
                raise StoreError(cause) from None
            packet = map_file(file)
            hop = Hop(version, None, fingerprint, len(packet))
            start = time.perf_counter()
            self._store.write(hop.name, file)
            self._speed = hop.nbytes / (time.perf_counter() - start)
        self._note(hop)
        self.downloads.keep(())
        self.downloads.add(hop, packet)

    def take_stock(self) -> None:
        """Forgets the files that have gone, and those that someone else has written to."""
        known = {hop.name: (hop, stamp) for hop, stamp in self._hops.items()}
        self._hops = {}
        for hop, stamp in list_hops(self._store).items():
            if known.get(hop.name, (hop, None)) not in ((hop, None), (hop, stamp)):
                self._spoilt.add(hop.name)
            if hop.name not in self._spoilt:
                self._hops[hop] = stamp

    def distrust(self, names: Iterable[str] | None = None) -> None:
        """Gives up on these files, or on all that are there."""
        self._spoilt.update(
            (hop.name for hop in list_hops(self._store)) if names is None else names
        )

    def route_for_a_newcomer(self) -> list[Hop] | None:
        """Gives the route from the newest full copy, if there is one."""
        copies = self._full_copies()[-1:]
        hops = [hop for hop in self._hops if hop.base is not None or hop in copies]
        return choose_route(hops, None, self._publisher.fingerprint())

    def tend(self, version: int, extras: dict[str, Any]) -> None:
        """Writes the merged patches and the full copy that pay, and prunes."""
        patch = self._latest
        try:
            self._prune()
            if patch and self._merges(patch):
                for span in (span for span in _SPANS if version % span == 0):
                    self._merge(version, span)
            if patch and self._is_copy_due(version, patch):
                self.add_full_copy(version, extras)
        finally:
            self._prune()
            self.downloads.keep(self._for_merging(patch))

    def _write_patch(self, hop: Hop, patch: bytes) -> None:
        self._store.write(hop.name, patch)
        self._note(hop)
        if self._is_exact:
            self.downloads.add(hop, patch)

    def _note(self, hop: Hop) -> None:
        self._spoilt.discard(hop.name)
        self._hops = {old: stamp for old, stamp in self._hops.items() if old.name != hop.name}
        self._hops[hop] = None

    def _full_copies(self) -> list[Hop]:
        return sorted((hop for hop in self._hops if hop.base is None), key=lambda hop: hop.version)

    def _merges(self, patch: Hop) -> bool:
        """Patches that change most values would hardly shrink."""
        return self._is_exact and 16 * patch.nbytes <= self._full_copies()[-1].nbytes

    def _for_merging(self, patch: Hop | None) -> list[Hop]:
        if not self._is_exact or (patch and not self._merges(patch)):
            return []
        # A merge starts at a multiple of its span, and this route passes the latest of each.
        return self.route_for_a_newcomer() or []

    def _merge(self, version: int, span: int) -> None:
        goal = self._publisher.fingerprint()
        start = next((hop.result for hop in self._hops if hop.version == version - span), None)
        if start is None or (route := self.downloads.at_hand(start)) is None:
            return
        replaced = choose_route([*self._hops], start, goal) or []
        if len(replaced) < 2:
            return
        patch = self._publisher.patch_from(route)
        if len(patch) < sum(hop.nbytes for hop in replaced):
            self._write_patch(Hop(version, start, goal, len(patch)), patch)

    def _is_copy_due(self, version: int, patch: Hop) -> bool:
        """Looks ahead, as far as the next time that it is asked."""
        route = self.route_for_a_newcomer() or []
        if len(route) < 2:
            return not route
        if self._copy_every:
            return version - route[0].version >= self._copy_every
        if version - route[0].version >= _OLDEST_COPY or outweighs_full_copy([*route, patch]):
            return True
        # One who has named a budget would rather wait than pay in bytes.
        if not self._is_exact or version % _SPANS[0]:
            return False
        speed = min(self._speed or self.downloads.speed, _FASTEST_LINK)
        return outweighs_full_copy(route + [patch] * (_SPANS[0] - 1), speed)

    def _prune(self) -> None:
        """The full copy before the newest stays, for a worker that is still fetching it."""
        copies = self._full_copies()[-2:]
        kept, room = {*copies, *(self.route_for_a_newcomer() or ())}, copies[-1].nbytes
        patches = [hop for hop in self._hops if hop.base is not None]
        patches.sort(key=lambda hop: (-hop.version, hop.nbytes))
        for index, hop in enumerate(patches[:_MOST_PATCHES]):
            room -= hop.nbytes
            if room >= 0 or index == 0:
                kept.add(hop)
        self._keep(kept)

    def _keep(self, kept: set[Hop]) -> None:
        for name in sorted(self._spoilt | {hop.name for hop in self._hops if hop not in kept}):
            self._store.remove(name)
        self._spoilt.clear()
        self._hops = {hop: stamp for hop, stamp in self._hops.items() if hop in kept}
