import os
import sys

import pytest
import safetensors.numpy
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from samples import model_pair
from shoestring._cli.main import main

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and OpenMP spins while it waits.
for forces_a_terminal in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
    os.environ.pop(forces_a_terminal, None)

# Hypothesis mixes in constants from whichever of our modules are imported, which would make a
# test's examples depend on the tests before it.
providers._get_local_constants = lambda: providers._local_constants

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside two models. Gives its output, or its one line of error.

    What a success wrote to standard error is left in `run.notes`.
    """
    monkeypatch.chdir(tmp_path)
    for name, model in zip(("new", "old"), model_pair(), strict=True):
        safetensors.numpy.save_file(model, f"{name}.safetensors")

    def run(command, *more, fails=False):
        monkeypatch.setattr(sys, "argv", ["shoestring", *command.split(), *more])
        if not fails:
            main()
            out, run.notes = capsys.readouterr()
            return out
        before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code in (1, 2)
        assert (out, err.count("\n")) == ("", 1)
        assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before
        return err

    return run


@pytest.fixture
def folders(run):
    """As `run`, beside those models as the sharded folders "new" and "old" too."""
    from folders import save_folder  # which needs torch

    new, old = model_pair()
    save_folder("new", new)
    save_folder("old", old, shards=3)
    return run
