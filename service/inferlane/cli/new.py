"""`inferlane new`."""

import re
import shlex
from pathlib import Path
from string import Template

import click

_TEMPLATES = Path(__file__).with_name("templates")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_TEXT = "TEXT='hello there'"
# The kinds whose `train.py` writes the model's file, each with a sample input.
_TRAINED = {"forest": "input__0='[[0.9, 0.8]]'", "tensorflow": "x='[[1, 2]]'"}


@click.command()
@click.argument("path", metavar="[REPOSITORY/]NAME", type=click.Path(path_type=Path))
@click.option(
    "--kind",
    type=click.Choice(["plain", "streaming", "ensemble", "forest", "tensorflow", "backend"]),
    default="plain",
    show_default=True,
    help="A Python model with one response or many, a pipeline of two models, an XGBoost "
    "model, a SavedModel, or a model with a backend script of its own.",
)
def new(path: Path, kind: str) -> None:
    """Write a working model, with its config and a test.

    \b
    Examples:
      inferlane new models/shout
      inferlane new models/words --kind streaming
    """
    name, repository = path.name, path.parent
    if not _NAME.fullmatch(name):
        raise click.UsageError(f"a name is a letter, then letters, digits, _ or -; got '{name}'")
    files = _render(kind, name)
    for folder in sorted({file.parts[0] for file in files}):
        if (repository / folder).exists():
            raise click.ClickException(f"{repository / folder} already exists")
    for relative, text in files.items():
        file = repository / relative
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        except OSError as error:
            raise click.ClickException(f"cannot write {file}: {error.strerror}") from None
        click.echo(f"wrote {file}")
    # Avoid serving the working folder, which may hold much else. An ensemble needs its members.
    served = path if repository == Path() and kind != "ensemble" else repository
    flags = ["--backend-directory", str(path / "backends")] if kind == "backend" else []
    commands = [
        *([["python", str(path / "train.py")]] if kind in _TRAINED else []),
        ["pytest", str(path)],
        ["inferlane", "serve", str(served), *flags, "--reload"],
    ]
    click.echo("\nNext:" + "".join(f"\n  {shlex.join(command)}" for command in commands))
    click.echo(f"  inferlane infer {name} {_TRAINED.get(kind, _TEXT)}")


def _render(kind: str, name: str) -> dict[Path, str]:
    folder = _TEMPLATES / kind
    return {
        Path(str(file.relative_to(folder).with_suffix("")).replace("NAME", name)): Template(
            file.read_text()
        ).substitute(name=name)
        for file in sorted(folder.rglob("*.tmpl"))
    }
