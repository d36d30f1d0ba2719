"""The command's entry point."""

import platform
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from pgcn.cli.demo import demo
from pgcn.cli.evaluate import evaluate
from pgcn.cli.export import export
from pgcn.cli.imports import import_file, imports
from pgcn.cli.models import models
from pgcn.cli.serve import serve
from pgcn.cli.train import train, trainer
from pgcn.errors import UserError
from pgcn.model.errors import ModelError

cli = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
cli.command()(serve)
cli.command()(trainer)
cli.command()(train)
cli.command()(evaluate)
cli.command("import")(import_file)
cli.command()(demo)
cli.add_typer(imports, name="imports")
cli.add_typer(export, name="export")
cli.add_typer(models, name="models")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(version("pgcn"))
        raise typer.Exit


@cli.callback()
def _declare_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """A recommendation service. Settings come from PGCN_* variables or a .env file."""


def main() -> None:
    if platform.system() == "Windows":
        sys.exit("pgcn: Windows is not supported; run pgcn in WSL or in Docker")
    # A title that the terminal cannot encode must not abort a command.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        cli()
    except (UserError, ModelError, OSError) as error:
        sys.exit(f"pgcn: {error}")
