"""Every code block in the docs runs, and every link leads somewhere."""

import os
import re
import shutil
import subprocess
import sysconfig
import textwrap
from pathlib import Path

import pytest
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def blocks_in(page, language):
    found = BLOCK.findall(page.read_text())
    return [textwrap.dedent(code) for kind, code in found if kind == language]


def each_page(language=None, but=""):
    pages = [page for page in PAGES if language is None or blocks_in(page, language)]
    pages = [page for page in pages if page.name != but]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@each_page(but="format.md")  # whose pseudocode tests/format/reference follows
def test_no_block_is_of_a_kind_that_does_not_run(page):
    assert {kind for kind, _ in BLOCK.findall(page.read_text())} <= {"python", "sh", "toml", "cpp"}


@each_page("python")
def test_python_runs(page, request):
    code = "\n".join(blocks_in(page, "python"))
    if "flwr" in code:
        pytest.importorskip("flwr", reason="needs Python 3.11")
    if "DistributedDataParallel" in code:
        request.getfixturevalue("one_rank")
    exec(code, {})


@each_page("sh", but="install.md")  # test_cpp_example.py and `make package` run those.
@pytest.mark.usefixtures("run")
def test_commands_run(page):
    for model, folder in ("old", "step-1000"), ("new", "step-2000"):
        Path(folder).mkdir()
        shutil.copy(f"{model}.safetensors", f"{folder}/model.safetensors")
    shutil.copy("new.safetensors", "model.safetensors")
    Path("examples").symlink_to(ROOT / "examples")

    script = "".join(blocks_in(page, "sh"))
    # `make test` is what runs this, so make only says what it would do.
    prelude = f"make() {{ command make --dry-run -C '{ROOT}' \"$@\"; }}\n"
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    done = subprocess.run(
        ["sh", "-ec", prelude + script],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert all(Path(output).exists() for output in re.findall(r" -o (\S+)", script))


@each_page("toml")
def test_policies_are_followed(page, run):
    for block in blocks_in(page, "toml"):
        Path("policy.toml").write_text(block)
        run("pack new.safetensors --ratio 1 --policy policy.toml -o new.shoe")
        assert "fp16" in run("inspect new.shoe")


@each_page("cpp")
def test_cpp_is_quoted_from_tested_files(page):
    paths = [*ROOT.glob("src/codecs/**/*.*"), ROOT / "tests/cpp/docs_test.cpp"]
    sources = " ".join(" ".join(path.read_text().split()) for path in paths)
    for paragraph in "\n".join(blocks_in(page, "cpp")).split("\n\n"):
        assert " ".join(paragraph.split()) in sources


@each_page()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def prose_of(page):
    return BLOCK.sub("", page.read_text())
