"""The example app through real SuperNodes, with the bytes on their sockets counted."""

import re
import socket
import socketserver
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from deployment import Deployment
from tables import print_table

_APP = Path(__file__).parents[1] / "examples" / "flower"
_NODES, _ROUNDS, _STEPS = 4, 15, 100


class _Run(NamedTuple):
    accuracy: str
    up: int
    down: int
    first_models: int


def report() -> None:
    """Prints both runs, and how many times fewer bytes the second took."""
    runs = {"plain Flower": _train(0), "100× both ways": _train(100)}
    sizes = [(r.up, r.down, r.up + r.down, r.up + r.down - r.first_models) for r in runs.values()]
    rows = [
        [name, run.accuracy, *(f"{size / 1e6:,.2f}" for size in own)]
        for (name, run), own in zip(runs.items(), sizes, strict=True)
    ]
    rows.append(["Ratio", "", *(f"{one / other:.0f}×" for one, other in zip(*sizes, strict=True))])
    print_table(["", "Accuracy", "MB up", "MB down", "Both", "Less the first model"], rows)


def _train(ratio: int) -> _Run:
    with (
        tempfile.TemporaryDirectory() as home,
        Deployment(Path(home)) as flower,
        _Relay(flower.port) as relay,
    ):
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        for node in range(_NODES):
            flower.add_node(node, _NODES, relay.server_address[1])
        settings = {"ratio": ratio, "nodes": _NODES, "rounds": _ROUNDS, "steps": _STEPS}
        log = "".join(flower.run(_APP, 3600, **settings))
        relay.shutdown()

    def found(pattern: str) -> str:
        if not (match := re.search(pattern, log)) or re.search(r"and [1-9]\d* failures", log):
            raise RuntimeError(f"the run has failed:\n{log}")
        return match[1].replace(",", "")

    if ratio:
        first_models = int(found(r"round 1, train: bytes-down ([\d,]+)"))
    else:
        first_models = _NODES * round(float(found(r"ArrayRecord \(([\d.]+) MB")) * 2**20)
    return _Run(found(r"Final accuracy: (\S+)"), sum(relay.up), sum(relay.down), first_models)


class _Relay(socketserver.ThreadingTCPServer):
    """Passes each connection on to a port, and lists the size of each piece."""

    daemon_threads = True

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.up: list[int] = []
        self.down: list[int] = []
        self._port = port

    def finish_request(self, request: socket.socket, _: object) -> None:  # type: ignore[override]
        """Serves one connection."""
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as link:
            threading.Thread(target=_pump, args=(request, link, self.up), daemon=True).start()
            _pump(link, request, self.down)


def _pump(source: socket.socket, sink: socket.socket, sizes: list[int]) -> None:
    with suppress(OSError):
        while piece := source.recv(1 << 20):
            sizes.append(len(piece))
            sink.sendall(piece)
        sink.shutdown(socket.SHUT_WR)
