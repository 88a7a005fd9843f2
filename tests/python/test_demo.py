"""The demo trains for real, and gets its data safely."""

import functools
import gzip
import hashlib
import http.server
import re
import subprocess
import sys
import threading

import pytest

import shoestring
from shoestring._demo import fashion_mnist

needs_data = pytest.mark.skipif(
    not fashion_mnist.DEBIAN_FOLDER.exists(), reason="needs Debian's dataset-fashion-mnist"
)


@needs_data
def test_300_times_fewer_bytes_lose_at_most_a_point(tmp_path):
    without_torch = "import sys; sys.modules['torch'] = None; import shoestring.__main__"
    command = [sys.executable, "-c", without_torch, "demo"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    plain, packed = map(float, re.findall(r"([\d.]+)%", done.stdout))
    assert plain > 80
    assert plain - packed <= 1.0
    assert int(re.findall(r"(\d+)x fewer bytes", done.stdout)[0]) >= 300
    assert "round 30" in done.stderr
    assert (tmp_path / "shoestring-demo.png").read_bytes().startswith(b"\x89PNG")


@needs_data
def test_the_demo_caps_the_downlink_too(run):
    shown = run("demo --rounds 3 --ratio 100 --downlink-ratio 100")
    up, down, lost = re.findall(r"(\d+)x fewer bytes up and (\d+)x fewer down, ([\d.]+)", shown)[0]
    assert min(int(up), int(down)) >= 100
    assert float(lost) < 2


@needs_data
def test_the_checksums_are_those_of_debians_copy():
    for name, checksum in fashion_mnist.SHA256.items():
        content = gzip.decompress((fashion_mnist.DEBIAN_FOLDER / f"{name}.gz").read_bytes())
        assert hashlib.sha256(content).hexdigest() == checksum


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A folder served on loopback in place of the official source, on a system with no copy."""
    served = tmp_path / "served"
    served.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(fashion_mnist, "SOURCE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "absent")
        monkeypatch.setattr(fashion_mnist, "SHA256", {"part": hashlib.sha256(b"real").hexdigest()})
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        yield served
        server.shutdown()


def test_the_data_is_downloaded_once(source):
    (source / "part.gz").write_bytes(gzip.compress(b"real"))
    downloads = []
    for _ in range(2):
        assert (fashion_mnist.find(downloads.append) / "part").read_bytes() == b"real"
    assert len(downloads) == 1


@pytest.mark.parametrize(
    "content",
    [gzip.compress(b"fake"), gzip.compress(b"real")[:-9], b"<html>"],
    ids=["other data", "cut short", "not gzip"],  # The bytes hold the time, so cannot be the names.
)
def test_a_bad_download_is_not_kept(source, tmp_path, content):
    (source / "part.gz").write_bytes(content)
    with pytest.raises(shoestring.Error, match="--data DIR"):
        fashion_mnist.find(print)
    assert not (tmp_path / "cache").exists()


def test_a_damaged_data_file_is_named(tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03" + b"\0\0\0\x1c" * 3)
    with pytest.raises(shoestring.Error, match="train-images-idx3-ubyte: not a whole"):
        fashion_mnist.load(tmp_path)
