"""Flower's SuperLink and SuperNodes as processes on loopback. The tests use this too."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


class Deployment:
    """A context that ends all of its processes. Their logs and state are in `home`."""

    def __init__(self, home: Path, *, is_simulation: bool = False) -> None:
        self.port = free_port()
        self._home = home
        self._processes: list[subprocess.Popen[Any]] = []
        self._environment = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(home),
            "FLWR_HOME": str(home),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback, on Linux too
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }
        home.mkdir(parents=True, exist_ok=True)
        # Without this file Ray asks the clouds' metadata addresses where it runs, statistics or no.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        connection = f'[superlink.here]\naddress = "127.0.0.1:{self.port}"\ninsecure = true\n'
        (home / "config.toml").write_text(f'[superlink]\ndefault = "here"\n{connection}')
        self._flags = ["--simulation"] if is_simulation else []

    def __enter__(self) -> "Deployment":
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        link = self._start("flower-superlink", "--insecure", *address, *self._flags)
        while link.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return self
            time.sleep(0.1)
        raise RuntimeError(f"the SuperLink did not start; see the logs in {self._home}")

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            kill(process)

    def add_node(self, share: int, shares: int, port: int | None = None) -> subprocess.Popen[Any]:
        """Starts a SuperNode, which reaches the SuperLink through `port` if that is given."""
        return self._start(
            "flower-supernode",
            "--insecure",
            f"--superlink=127.0.0.1:{port or self.port}",
            f"--port={free_port()}",
            f"--node-config=partition-id={share} num-partitions={shares}",
        )

    def run(self, app: Path, timeout: float, **settings: object) -> Iterator[str]:
        """Runs an app, and gives the ServerApp's log line by line."""
        config = " ".join(f"{name}={value!r}" for name, value in settings.items())
        command = ["flwr", "run", str(app), "here", "--stream", "--run-config", config]
        with subprocess.Popen(
            ["timeout", str(timeout), *command],
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            self._processes.append(process)
            yield from process.stdout or ()

    def _start(self, *command: str) -> subprocess.Popen[Any]:
        with (self._home / f"{len(self._processes)}-{command[0]}.log").open("w") as log:
            process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
        self._processes.append(process)
        return process


def kill(process: subprocess.Popen[Any]) -> None:
    """Ends a process and its descendants without a chance to say goodbye."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
    process.wait()


def free_port() -> int:
    """Gives a port that nothing listens on just now."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
