import doctest
import importlib
import sys

import pytest
import torch

from paceline import Plan, Run

EXTRAS = {"lightning": "PlanDataModule", "tensorboard": "TensorBoardSink"}
EXTRAS |= {"mlflow": "MLflowSink", "wandb": "WandbSink"}


@pytest.mark.usefixtures("trackers")
@pytest.mark.parametrize(("extra", "name"), EXTRAS.items())
def test_an_integration_exports_one_name_whose_example_runs(extra, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(f"paceline.integrations.{extra}")
    assert module.__all__ == [name]
    names = {name: getattr(module, name), "Plan": Plan, "Run": Run, "torch": torch}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(names[name], globs=names):
        runner.run(example)
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_is_named(extra, monkeypatch):
    for name in [extra, *(name for name in sys.modules if name.startswith(f"{extra}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"paceline.integrations.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install .*'{extra}(-skinny)?[<>]"):
        importlib.import_module(f"paceline.integrations.{extra}")
