"""Write docs/api.md from the public docstrings. A test checks that the page is current."""

import inspect
import re
from pathlib import Path

import paceline
from paceline.integrations.lightning import PlanDataModule
from paceline.integrations.mlflow import MLflowSink
from paceline.integrations.tensorboard import TensorBoardSink
from paceline.integrations.transformers import train
from paceline.integrations.wandb import WandbSink
from paceline.store.control import Status

PAGE = Path(__file__).parent.parent / "docs/api.md"

SECTIONS = {
    "Plans": "Plan by_step Stream Shuffle InOrder Weighted TokenBudget holdout kfold "
    "RotatingFolds Tasks Episodes pad_collate",
    "Several sources": "Mix Zip",
    "Intervals": "every per_epoch at Interval",
    "Runs": "Run Step Sum Mean fit load load_plan Stretched Trainable PlanChanged NotExact",
    "Stop rules": "EarlyStopping Threshold TimeLimit RequireFinite KeepBest RewindOnSpike",
    "Steering": "Control Status",
    "Large data": "Shards Packed",
    "Integrations": "train PlanDataModule TensorBoardSink MLflowSink WandbSink",
}
PUBLIC = {name: getattr(paceline, name) for name in paceline.__all__} | {
    each.__name__: each
    for each in (Status, train, PlanDataModule, TensorBoardSink, MLflowSink, WandbSink)
}
GIVEN = {"Interval", "Step", "PlanChanged", "NotExact"}  # users get these, and never make them
HOOKED = {"PlanDataModule"}  # its methods are for Lightning to call

HEAD = """# API reference

Import these from `paceline`, and the last five from `paceline.integrations.transformers`,
`.lightning`, `.tensorboard`, `.mlflow` and `.wandb`. `Status` is what `Control.status()` returns.
The examples assume those names and `torch`."""


def signature(name, value):
    """The call without annotations, or the bare name of a property."""
    if not callable(value) or name in GIVEN:
        return name
    given = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def members(name):
    value = PUBLIC[name]
    if not inspect.isclass(value) or name in HOOKED:
        return {}
    own = {key: getattr(value, key) for key in vars(value) if not key.startswith("_")}
    return {key: m for key, m in own.items() if inspect.isfunction(m) or isinstance(m, property)}


def entry(name):
    prose, prompt, example = inspect.getdoc(PUBLIC[name]).partition(">>>")
    parts = [f"### {name}", f"`{signature(name, PUBLIC[name])}`", prose.strip()]
    if rows := members(name):
        table = ["| Member | |", "|---|---|"]
        for key, member in rows.items():
            words = re.sub(r"\s+", " ", inspect.getdoc(member).partition(">>>")[0]).strip()
            table.append(f"| `{signature(key, member)}` | {words} |")
        parts.append("\n".join(table))
    return parts + [f"```pycon\n{prompt}{example}\n```"] * bool(prompt)


def page():
    parts = [HEAD]
    assert sorted(" ".join(SECTIONS.values()).split()) == sorted(PUBLIC), "a name has no section"
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(part for name in names.split() for part in entry(name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
