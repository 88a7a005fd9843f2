"""The C++ library installs, examples/cpp builds against it, and Python reads what that writes."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import shoestring

ROOT = Path(__file__).parents[2]
LIBRARY_BUILD = ROOT / "build/dev"


def shell(script, folder):
    environment = os.environ | {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "CMAKE_GENERATOR": "Ninja",
        "CXXFLAGS": "-Wall -Wextra -Wconversion -Werror",
    }
    return subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )


def succeed(script, folder):
    done = shell(script, folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


# One test, because tests run side by side and each would have to build the example.
@pytest.mark.skipif(not LIBRARY_BUILD.exists(), reason="needs the build tree of `make setup`")
def test_installed_library_serves_the_example(tmp_path):
    shutil.copytree(ROOT / "examples/cpp", tmp_path / "examples/cpp")
    succeed(f"cmake --install '{LIBRARY_BUILD}' --component cpp --prefix first", tmp_path)
    succeed("mkdir build; mv first build/prefix", tmp_path)

    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guides/cpp.md").read_text(), re.DOTALL)
    (walkthrough,) = (block for block in blocks if "examples/cpp" in block)
    output = succeed(walkthrough, tmp_path)
    losses = [float(loss) for loss in re.findall(r"mean loss: (.*)", output)]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 20

    folder = tmp_path / "build/example"
    check_python_reads_a_round(folder)
    check_python_joins_a_round(folder)
    check_mistakes_change_no_file(folder)


def check_python_reads_a_round(folder):
    base = shoestring.unpack((folder / "model.shoe").read_bytes())
    succeed("./client north model.shoe; ./client south model.shoe", folder)
    succeed("./aggregator model.shoe north.shoe south.shoe", folder)
    files = contents(folder)

    total = shoestring.Aggregator(base=base)
    for update in files["north.shoe"], files["south.shoe"]:
        assert 1900 <= len(update) <= 2000
        assert shoestring.inspect(update).extras["loss"] > 0
        total.add(update)
    model = shoestring.unpack(files["model.shoe"])
    assert not np.array_equal(model["weight"], base["weight"])
    np.testing.assert_array_equal(model["weight"], total.finish()["weight"], strict=True)
    assert shoestring.Sender.load(files["north.sender"]).save() == files["north.sender"]


def check_python_joins_a_round(folder):
    base = shoestring.unpack((folder / "model.shoe").read_bytes())
    update = shoestring.pack({"weight": base["weight"] + 1}, base=base, ratio=20)
    (folder / "python.shoe").write_bytes(update)
    succeed("./aggregator model.shoe python.shoe", folder)

    model = shoestring.unpack((folder / "model.shoe").read_bytes())
    np.testing.assert_allclose(model["weight"], base["weight"] + 1, atol=0.01)


def check_mistakes_change_no_file(folder):
    (folder / "cut.shoe").write_bytes((folder / "model.shoe").read_bytes()[:-1])
    (folder / "other.shoe").write_bytes(shoestring.pack({"bias": np.zeros(3, np.float32)}))
    (folder / "blocked.shoe").mkdir()
    before = contents(folder)

    for command, complaint in {
        "./client north": "usage: client",
        "./client north absent.shoe": "cannot read absent.shoe",
        "./client north cut.shoe": "client: cut.shoe: ",
        "./client north other.shoe": "not one that this example",
        "./client blocked model.shoe": "cannot write blocked.shoe",
        "./aggregator --help": "usage: aggregator",
        "./aggregator model.shoe": "exists already",
        "./aggregator model.shoe north.shoe": "north.shoe: .* base",
    }.items():
        done = shell(command, folder)
        assert done.returncode in (1, 2), command
        assert re.search(complaint, done.stderr), done.stderr
        assert contents(folder) == before, command
