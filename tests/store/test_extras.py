import shlex
import tomllib
from importlib.metadata import PackageNotFoundError
from unittest.mock import Mock

import pytest
from packaging.requirements import Requirement
from support import TESTS

from paceline.store import extras

PROJECT = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", ["ui", "tensorboard", "lightning"])
def test_the_command_installs_exactly_what_the_extra_requires(extra):
    command = shlex.split(extras.missing_extra("it", extra).partition("with: ")[2])
    assert command[:2] == ["pip", "install"]
    required = PROJECT["optional-dependencies"][extra]
    assert set(map(Requirement, command[2:])) == set(map(Requirement, required))


def test_a_source_tree_that_is_not_installed_is_told_to_install_its_checkout(monkeypatch):
    monkeypatch.setattr(extras, "requires", Mock(side_effect=PackageNotFoundError))
    message = extras.missing_extra("the dashboard", "ui")
    assert message.endswith("in a checkout of paceline with: pip install '.[ui]'")
