"""Local archives, sound and otherwise."""

import random
import tarfile

import pytest

from inferlane.core.errors import StartupError
from tests.server.repository.storage.packing import Special, answer, contents, link, tar, zipped

FILES = {"config.pbtxt": b"config", "1/model.py": b"code"}
NOISE = random.Random(0).randbytes(50_000)


@pytest.fixture
def unpack(tmp_path, fetch):
    def unpack(data, name="models.tar"):
        (tmp_path / name).write_bytes(data)
        return fetch(tmp_path / name)

    return unpack


@pytest.mark.parametrize("suffix", ["tar", "tgz", "tar.gz", "tar.bz2", "tar.xz", "ZIP"])
def test_a_model_at_the_top_is_named_after_the_archive(unpack, suffix):
    compression = {"tar": "", "tgz": "gz"}.get(suffix, suffix[4:])
    members = FILES.items()
    data = zipped(*members) if suffix == "ZIP" else tar(*members, compression=compression)
    folder = unpack(data, f"net.v2.{suffix}")
    assert (folder.name, contents(folder)) == ("net.v2", FILES)


def test_a_lone_folder_is_served_unless_it_is_a_version(unpack):
    wrapped = [(f"inner\\{name}", data) for name, data in FILES.items()]
    folder = unpack(zipped(*wrapped, ("__MACOSX/x", b""), (".DS_Store", b"")), "a.zip")
    assert (folder.name, contents(folder)) == ("inner", FILES)
    assert unpack(tar(("./1/model.py", b"")), "b.tar").name == "b"


def test_links_inside_and_programs_are_kept(unpack):
    folder = unpack(
        tar(
            ("1/run.sh", b"old"),
            ("1/run.sh", b"new"),
            ("2", link("1")),
            ("3/hard", Special(tarfile.LNKTYPE, "1/run.sh")),
            ("4", Special(tarfile.DIRTYPE)),
        )
    )
    assert [(folder / name).read_bytes() for name in ("2/run.sh", "3/hard")] == [b"new"] * 2
    assert (folder / "4").is_dir()
    assert (folder / "1/run.sh").stat().st_mode & 0o7777 == 0o755


# Nine levels up from where an archive is unpacked is the test's own folder.
ESCAPES = {
    "climbs": lambda out: [(f"{'../' * 9}outside/new", b"x")],
    "climbs later": lambda out: [(f"a/{'../' * 10}outside/new", b"x")],
    "absolute": lambda out: [(f"{out}/new", b"x")],
    "through a link": lambda out: [("a", link(out)), ("a/new", b"x")],
    "over a link": lambda out: [("a", b"x"), ("a", link(f"{out}/kept")), ("a", b"x")],
    "link in a link": lambda out: [("a", link(out)), ("a/new", link("."))],
    "link to outside": lambda out: [("a", link(f"{'../' * 9}outside/kept"))],
    "chain of links": lambda out: [("a", link(".")), ("b", link("a/.."))],
    "loop": lambda out: [("a", link("b")), ("b", link("a"))],
    "the folder itself": lambda out: [(".", link(out))],
}
TAR_ESCAPES = {
    "hard link": lambda out: [("a", Special(tarfile.LNKTYPE, f"{out}/kept"))],
    "hard link through a link": lambda out: [
        ("a", link(out)),
        ("b", Special(tarfile.LNKTYPE, "a/kept")),
    ],
    "pipe": lambda out: [("a", Special(tarfile.FIFOTYPE))],
}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("pack", "case"),
    [(pack, case) for pack in (tar, zipped) for case in ESCAPES] + [(tar, c) for c in TAR_ESCAPES],
)
def test_an_archive_cannot_leave_its_folder(tmp_path, cache, unpack, pack, case):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_bytes(b"kept")
    members = (ESCAPES | TAR_ESCAPES)[case](str(outside))
    with pytest.raises(StartupError, match="cannot fetch"):
        unpack(pack(*members), "models.tar" if pack is tar else "models.zip")
    assert contents(outside) == {"kept": b"kept"}
    assert [path.name for path in cache.rglob("*") if not path.is_dir()] == ["lock"]


def flipped(data):
    return data[:20_000] + bytes([data[20_000] ^ 1]) + data[20_001:]


@pytest.mark.parametrize(
    "data",
    [
        b"<html>",
        tar(("a", b"x"), ("b", b"y"))[:1024],
        tar(("a", NOISE))[:20_000],
        tar(("a", NOISE), compression="gz")[:-4],
        flipped(tar(("a", NOISE), compression="gz")),
        zipped(("a", NOISE))[:20_000],
        flipped(zipped(("a", NOISE))),
    ],
    ids=["page", "between members", "in a member", "gzip cut", "gzip bit", "zip cut", "zip bit"],
)
def test_a_damaged_archive_leaves_nothing(cache, unpack, data):
    with pytest.raises(StartupError, match=r"cannot fetch .*models\.tar: \w"):
        unpack(data)
    assert not list(cache.glob("*/trees/*"))


def test_file_urls_and_archives_are_served(tmp_path, repository, start, cache):
    repository.add("packed")
    (tmp_path / "models.zip").write_bytes(zipped(*contents(repository.path).items()))
    (repository.path / "packed").rename(repository.path / "in place")
    listed = f"{(tmp_path / 'models.zip').as_uri()} {(repository.path / 'in place').as_uri()}"
    server = start("--download-dir", tmp_path / "own", env={"INFERLANE_MODEL_REPOSITORY": listed})
    assert (answer(server, "packed"), answer(server, "in place")) == (2, 2)
    assert len(list(tmp_path.glob("own/v1/*"))) == 1
    assert not cache.exists()
