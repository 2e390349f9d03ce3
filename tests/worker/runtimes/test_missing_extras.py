"""A backend whose library is not installed gives the command that installs it."""

import pytest

from tests.support.control import reason
from tests.support.models import parameter

FOREST = 'backend: "fil" max_batch_size: 8\n' + parameter("is_classifier", "false")


@pytest.mark.parametrize(
    ("package", "file", "config", "extra"),
    [
        ("xgboost", "xgboost.json", FOREST, "forest"),
        ("lightgbm", "model.txt", FOREST, "forest"),
        ("treelite", "checkpoint.tl", FOREST, "forest"),
        ("tensorflow", "model.graphdef", "", "tensorflow"),
    ],
    ids=["xgboost", "lightgbm", "treelite", "tensorflow"],
)
def test_the_error_has_the_pip_command(repository, serve, tmp_path, package, file, config, extra):
    (folder := repository.path / "model" / "1").mkdir(parents=True)
    (folder / file).write_text("never read")
    (folder.parent / "config.pbtxt").write_text(config)
    (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    server = serve("--exit-on-error=false", env={"PYTHONPATH": str(tmp_path)})
    assert reason(server.client(), "model").endswith(f"run: pip install '.[{extra}]'")
