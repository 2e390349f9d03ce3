"""URLs, extras and the Hugging Face Hub."""

import json
import sys

import pytest

from inferlane.core.errors import StartupError
from inferlane.server.repository.storage.location import parse

ACCOUNT = {"account_name": "acme"}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("file://localhost/a%20b/net", ("file", "/a b/net", {})),
        ("S3://bucket/net/", ("s3", "bucket/net", {})),
        ("s3://https://host:9/b/net", ("s3", "b/net", {"endpoint_url": "https://host:9"})),
        ("gs://bucket/net", ("gcs", "bucket/net", {})),
        ("az://box/net", ("abfs", "box/net", {})),
        ("as://acme/box/net", ("abfs", "box/net", ACCOUNT)),
        ("abfss://box@acme.dfs.core.windows.net/net", ("abfs", "box/net", ACCOUNT)),
        ("https://acme.blob.core.windows.net/box/net/", ("abfs", "box/net", ACCOUNT)),
        (signed := "https://acme.blob.core.windows.net/box/net?sig=a%2B", ("http", signed, {})),
        ("hf://owner/net:v1", ("hf", "owner/net@v1", {})),
        ("hf://owner/net@refs/pr/1", ("hf", "owner/net@refs/pr/1", {})),
    ],
)
def test_the_spellings_of_triton_kserve_and_fsspec(url, expected):
    assert (parse(url), parse(url).name) == (expected, "net")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://127.0.0.1/models", "cannot read ftp:// URLs; the schemes are"),
        ("s3://", "has no path"),
        ("https:///models", "it has no host"),
        ("http://[/models", "not a valid URL"),
    ],
)
def test_a_wrong_url_is_explained(url, message):
    with pytest.raises(StartupError, match=message):
        parse(url)


@pytest.mark.parametrize(
    ("scheme", "extra"),
    [("s3", "s3"), ("gs", "gcs"), ("az", "azure"), ("hf", "hf"), ("https", "http")],
)
def test_a_missing_extra_is_named(start, scheme, extra):
    """No store's library can be imported, so nothing is ever contacted."""
    absent = ["s3fs", "gcsfs", "adlfs", "huggingface_hub", *(["fsspec"] * (extra == "http"))]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import inferlane.cli.main"
    command = [sys.executable, "-c", f"{program} as cli; cli.main()"]
    server = start(f"{scheme}://127.0.0.1/models", command=command)
    assert server.wait() == 1
    assert f"pip install '.[{extra}]'" in server.log
    assert "Traceback" not in server.log


def test_a_missing_file_and_an_unusable_cache_are_named(tmp_path, fetch):
    with pytest.raises(StartupError, match="absent does not exist"):
        fetch((tmp_path / "absent").as_uri())
    for name in ("cache", "models.zip"):
        (tmp_path / name).touch()
    with pytest.raises(StartupError, match=r"Not a directory: .*cache"):
        fetch(tmp_path / "models.zip")


@pytest.mark.external
def test_a_file_and_a_folder_from_the_hub(fetch):
    repository = "hf://Xenova/all-MiniLM-L6-v2"
    config = fetch(f"{repository}:main/config.json")
    assert json.loads(config.read_text())["hidden_size"] == 384
    folder = fetch(f"{repository}/onnx")
    assert (folder / "model.onnx").stat().st_size > 80e6
    assert fetch(f"{repository}/onnx") == folder
