import dataclasses
import doctest
import inspect
import runpy
import subprocess
import sys

import pytest
import torch
from support import TESTS

import paceline
from paceline.cli.main import commands
from paceline.config import schema

PUBLIC = {name: getattr(paceline, name) for name in paceline.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_whose_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = PUBLIC[name]
    assert inspect.getdoc(value)
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(value, name, globs={**PUBLIC, "torch": torch}):
        runner.run(example)
    assert runner.tries and not runner.failures


def test_importing_paceline_and_control_loads_neither_torch_nor_numpy():
    code = "import sys; from paceline import Control; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def described(name, value):
    """A line for the name, and one for each of its arguments with its place and default."""
    yield name
    if not callable(value) or name in ("Interval", "Step", "PlanChanged", "NotExact", "Status"):
        return
    given = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    for place, each in enumerate(given):
        where = place if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({each.name}{default}) {where}"


def surface():
    reference = runpy.run_path(str(TESTS.parent / "scripts/reference.py"))
    for name, value in reference["PUBLIC"].items():
        yield from described(name, value)
        for key, member in reference["members"](name).items():
            yield from described(f"{name}.{key}", member)
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{f.name}" for f in dataclasses.fields(value) if f.name[0] != "_")
    yield from (f"Step.{name}" for name in paceline.Step.__slots__ if name[0] != "_")
    for name, command in commands.commands.items():
        yield from (f"paceline {name} {' '.join(each.opts)}" for each in command.params)
    for name, model in vars(schema).items():
        if isinstance(model, type) and model.__module__ == schema.__name__:
            yield from (f"config {name}.{key}" for key in inspect.get_annotations(model))


def test_the_public_surface_is_as_reviewed():
    """A reviewed snapshot. A line may go only with a step in docs/upgrading.md."""
    frozen = (TESTS / "fixtures/surface.txt").read_text().splitlines()
    assert sorted(set(surface())) == frozen
