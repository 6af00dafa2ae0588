import doctest
import inspect
import subprocess
import sys

import pytest
import torch

import paceline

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
