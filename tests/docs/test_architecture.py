"""The architecture page names only what exists."""

import re

from tests.support.examples import ROOT


def test_every_path_on_the_page_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`([\w.]+/[\w./]*)`", page)
    assert len(paths) > 40
    homes = (ROOT, ROOT / "service/inferlane")
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []
