"""Every code block in the docs runs, and every link leads somewhere.

A block whose first line is a comment with a file's name is that file, and the page's commands must
run it. A page's other Python blocks run in order, as one program.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from one_rank import group_of_one

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# (\S+\.(?:py|toml))\n")

# `make test` is what runs this, so make only says what it would do. Ranks meet on loopback, at a
# port that is free.
PRELUDE = f"""
make() {{ command make --dry-run -C '{ROOT}' "$@"; }}
torchrun() {{
  GLOO_SOCKET_IFNAME=lo python -m torch.distributed.run \\
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 "$@"
}}
"""


def blocks_in(page, language):
    found = BLOCK.findall(page.read_text())
    return [textwrap.dedent(code) for kind, code in found if kind == language]


def files_in(page):
    blocks = blocks_in(page, "python") + blocks_in(page, "toml")
    return {name[1]: block for block in blocks if (name := FILE_NAME.match(block))}


def each_page(language=None, but=()):
    pages = [page for page in PAGES if language is None or blocks_in(page, language)]
    pages = [page for page in pages if page.name not in but]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def skip_without_hosts(code):
    if "import hivemind" in code or "import shoestring.hivemind" in code:
        pytest.importorskip("hivemind", reason="runs in `make test-interop`")
    if "flwr" in code:
        pytest.importorskip("flwr", reason="needs Python 3.11")


@each_page(but=["format.md"])  # whose pseudocode tests/format/reference follows
def test_no_block_is_of_a_kind_that_does_not_run(page):
    assert {kind for kind, _ in BLOCK.findall(page.read_text())} <= {"python", "sh", "toml", "cpp"}
    assert all(map(FILE_NAME.match, blocks_in(page, "toml")))
    for name in files_in(page):
        assert Path(name).parts[0] in "".join(blocks_in(page, "sh"))


@each_page("python")
def test_python_runs(page, tmp_path, monkeypatch):
    code = "\n".join(block for block in blocks_in(page, "python") if not FILE_NAME.match(block))
    skip_without_hosts(code)
    monkeypatch.chdir(tmp_path)
    with group_of_one(
        is_needed="import torch.distributed" in code or "DistributedDataParallel" in code
    ):
        exec(code, {})


@each_page("sh", but=["install.md", "cpp.md"])  # test_cpp_example.py and `make package` run those.
def test_commands_run(page, request, tmp_path, monkeypatch):
    script, files = "".join(blocks_in(page, "sh")), files_in(page)
    skip_without_hosts("".join(files.values()))
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    if "shoestring " in script:
        request.getfixturevalue("run")  # which saves the two models
        for model, folder in ("old", "step-1000"), ("new", "step-2000"):
            Path(folder).mkdir()
            shutil.copy(f"{model}.safetensors", f"{folder}/model.safetensors")
        shutil.copy("new.safetensors", "model.safetensors")

    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path}
    with ExitStack() as stack:
        if "flwr run" in script:
            from deployment import Deployment

            flower = stack.enter_context(Deployment(tmp_path / "home", is_simulation=True))
            environment = flower._environment
        done = subprocess.run(
            ["sh", "-ec", PRELUDE + script],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
    print(done.stdout)
    assert done.returncode == 0
    assert all(Path(output).exists() for output in re.findall(r" -o (\S+)", script))
    if "flwr run" in script:  # It succeeds even if the app fails.
        losses = [float(loss) for loss in re.findall(r"round \d: loss ([\d.]+)", done.stdout)]
        assert len(losses) == 3
        assert losses[-1] < 0.9 * losses[0]
    if fingerprints := re.findall(r"rank \d holds ([0-9a-f]{16})", done.stdout):
        assert fingerprints == [fingerprints[0]] * 2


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


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/api/*.md")), ids=lambda page: page.stem)
def test_an_api_page_links_each_public_name_to_its_docstring(page):
    surface = (ROOT / f"tests/surface/{page.stem}.txt").read_text()
    links = dict(re.findall(r"^\| \[`(\w+)`\]\((\S+\.py)\)", page.read_text(), re.MULTILINE))
    assert {*links} == {*re.findall(r"^(?:class )?(\w+)", surface, re.MULTILINE)}
    for name, path in links.items():
        assert re.search(rf"^(def|class) {name}\b", (page.parent / path).read_text(), re.MULTILINE)


def prose_of(page):
    return BLOCK.sub("", page.read_text())
