"""The README and the pages in docs/: their commands work, and their links lead somewhere."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest

from tests.docs.reader import ELSEWHERE, Reader, blocks
from tests.support.certificates import Authority
from tests.support.examples import EXAMPLES, ROOT
from tests.support.programs import require

README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = ("grpcurl", "perf_analyzer", "openssl", "curl", "pgrep")


def programs_of(page):
    shell = "".join(text for kind, text in blocks(page) if kind == "sh")
    return [program for program in PROGRAMS if re.search(rf"\b{program} ", shell)]


def is_external(page):
    return programs_of(page) or "inferlane serve hf://" in page.read_text()


@pytest.fixture
def clone(tmp_path):
    """What the pages take for granted: the examples and a certificate."""
    folder = tmp_path / "clone"
    shutil.copytree(EXAMPLES / "quickstart", folder / "examples/quickstart")
    for file in Authority(folder, "ca").issue("server"):
        file.rename(folder / f"tls{file.suffix}")
    return folder


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.external] if is_external(page) else [])
        for page in PAGES
        if page not in (README, TUTORIAL)  # which have tests of their own
        if {"sh", "python"} & dict(blocks(page)).keys()
        if not page.name.startswith("from-")  # test_guides.py runs those
    ],
)
@pytest.mark.slow
@pytest.mark.timeout(600)  # a page may download models
def test_the_commands_of_a_page_work(page, clone):
    for program in programs_of(page):
        require(program)
    with socket.socket() as collector, Reader(clone) as reader:
        collector.bind(("127.0.0.1", 0))
        reader.addresses["localhost:4317"] = f"127.0.0.1:{collector.getsockname()[1]}"
        reader.follow(page)
    if page.name == "serving.md":
        assert re.findall(r'"int_?[cC]ontents": \[\s+(\d+)', reader.printed) == ["8", "5", "3"]


@pytest.mark.external
@pytest.mark.timeout(900)
def test_the_readme_is_enough_in_a_new_environment(clone, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # pip has fetched this release already, and another one would be gigabytes more.
    (tmp_path / "constraints.txt").write_text(f"torch=={version('torch').partition('+')[0]}")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "constraints.txt"))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    with Reader(clone, tmp_path / "venv/bin") as reader:
        reader.follow(README)
        assert str(tmp_path / "venv") in reader.server.workers()[0].cmdline()[0]
        assert "2 passed" in reader.printed


@pytest.mark.external
@pytest.mark.timeout(600)
def test_the_tutorial_works_from_a_fresh_install(clone, tmp_path, monkeypatch):
    require("curl")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with Reader(clone, os.path.dirname(sys.executable)) as reader:
        reader.follow(TUTORIAL)
        assert str(tmp_path / "tutorial/venv") in reader.server.workers()[0].cmdline()[0]
    assert "[sentences] loaded" in reader.server.log


def test_what_is_not_run_here_has_a_test_elsewhere():
    assert all((ROOT / test).exists() for test in ELSEWHERE.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_extras_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r"'(?:\.|inferlane)\[([\w,]+)\]'", text):
        assert set(extras.split(",")) <= project["optional-dependencies"].keys()


def test_the_readme_links_to_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()
    ] == []
