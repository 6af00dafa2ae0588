"""The `paceline` command. Nothing that it imports at the start may import torch or NumPy."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from paceline.cli import steering, training
from paceline.cli.errors import ConfigError, is_refusal
from paceline.store.text import printable
from paceline.store.version import __version__

# Plain output: a user's text is never read as markup, and their traceback looks as it always does.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (*training.COMMANDS, *steering.COMMANDS):
    app.command(command.__name__.removesuffix("_"))(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"paceline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """PyTorch training runs that can be counted, previewed, steered and resumed exactly."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its status."""
    try:
        app(arguments, prog_name="paceline")
    except ConfigError as error:
        print(f"paceline: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        if not is_refusal(error):
            raise
        text = str(error).replace("reopen=True", "run.reopen=true")
        print(f"paceline: {printable(text)}", file=sys.stderr)
        sys.exit(1)
