"""`inferlane new`."""

import re
import shlex
from pathlib import Path
from string import Template

import click

_TEMPLATES = Path(__file__).with_name("templates")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


@click.command()
@click.argument("path", metavar="[REPOSITORY/]NAME", type=click.Path(path_type=Path))
@click.option(
    "--kind",
    type=click.Choice(["plain", "streaming", "ensemble"]),
    default="plain",
    show_default=True,
    help="One response to a request, many, or a pipeline of two models.",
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
    # The working folder may hold much else, and an ensemble is served with its members.
    served = path if repository == Path() and kind != "ensemble" else repository
    click.echo(
        f"\nNext:\n  pytest {shlex.quote(str(path))}\n"
        f"  inferlane serve {shlex.quote(str(served))} --reload\n"
        f"  inferlane infer {name} TEXT='hello there'"
    )


def _render(kind: str, name: str) -> dict[Path, str]:
    folder = _TEMPLATES / kind
    return {
        Path(str(file.relative_to(folder).with_suffix("")).replace("NAME", name)): Template(
            file.read_text()
        ).substitute(name=name)
        for file in sorted(folder.rglob("*.tmpl"))
    }
