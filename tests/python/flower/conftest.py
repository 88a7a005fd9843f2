import random
import warnings

import pytest

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    identity = pytest.importorskip("flwr.supercore.task_identity", reason="needs Python 3.11")


@pytest.fixture(autouse=True)
def _inside_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr"))
    identity.TaskIdentity.run_id = identity.TaskIdentity.node_id = identity.TaskIdentity.task_id = 1
    random.seed(0)
