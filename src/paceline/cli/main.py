"""The `paceline` command. Nothing that it imports at the start may import torch or NumPy."""

import sys
from collections.abc import Sequence

import click

from paceline.cli import debug, diff, export, going_back, results, steering, training, verify
from paceline.config.errors import ConfigError, is_refusal
from paceline.store.secrets import masked
from paceline.store.text import printable
from paceline.store.version import __version__

_BY_TASK = {
    "Train from a config": training.COMMANDS,
    "Watch and steer": steering.COMMANDS,
    "Go back, or get past bad data": going_back.COMMANDS,
    "Explain": (debug.debug, diff.diff, verify.verify),
    "Get results": (*results.COMMANDS, export.export),
}


class _ByTask(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, own in _BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl([(f"{c.name:{width}}", c.get_short_help_str(99)) for c in own])


@click.group(
    cls=_ByTask,
    commands=[command for own in _BY_TASK.values() for command in own],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="paceline %(version)s")
def commands() -> None:
    """PyTorch training runs that can be counted, previewed, steered and resumed exactly."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. It returns if all went well, and otherwise exits with a status."""
    try:
        commands.main(arguments, "paceline", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort as error:
        # Click takes an EOFError for Ctrl-D, but here it comes from the user's own code.
        if isinstance(error.__cause__, EOFError):
            raise error.__cause__ from None
        sys.exit(130)
    except ConfigError as error:
        print(f"paceline: {error}", file=sys.stderr)  # it has masked its own secrets
        sys.exit(2)
    except Exception as error:
        if not is_refusal(error):
            raise
        text = str(error).replace("reopen=True", "run.reopen=true")
        text = text.replace('if_exists="restart"', "--restart")
        if isinstance(error, OSError) and error.filename:
            text = f"{error.filename}: {error.strerror}"
        print(f"paceline: {printable(masked(text))}", file=sys.stderr)
        sys.exit(1)
