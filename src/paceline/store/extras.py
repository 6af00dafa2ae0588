"""How to install an extra. The name `paceline` on PyPI is not this project, so it is never used."""

import shlex
from importlib.metadata import PackageNotFoundError, requires


def missing_extra(feature: str, extra: str) -> str:
    """An error message with a command that installs what `extra` requires.

    Args:
        feature: What the user tried to use, such as "TensorBoardSink".
        extra: The extra's name in pyproject.toml, such as "tensorboard".
    """
    try:
        declared = [line.partition(";") for line in requires("paceline") or ()]
    except PackageNotFoundError:  # imported from a source tree
        declared = []
    packages = [
        name.strip()
        for name, _, marker in declared
        if f"extra == '{extra}'" in marker.replace('"', "'")
    ]
    command = shlex.join(["pip", "install", *(packages or [f".[{extra}]"])])
    where = "" if packages else " in a checkout of paceline"
    return f"{feature} needs the {extra!r} extra; install it{where} with: {command}"
