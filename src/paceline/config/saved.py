"""config.yaml in a run's folder: the merged config, from which the run can be made again."""

from pathlib import Path

from omegaconf import OmegaConf

from paceline.config.files import Source, Tree, read
from paceline.store.files import replacing

_IN_CHECKPOINT = ("optimizer", "scheduler")


def save(source: Source, path: Path, step: int) -> None:
    """Record the config of a run that continues from `step`, keeping an earlier one that differs."""
    tree = _tree(source)
    if step and changes(source, path):
        before = read(path)
        _write(before, path.with_stem(f"{path.stem}-before-step-{step}"))
        # The checkpoint's values are used, not edited ones, and a replay needs the same.
        tree |= {key: before[key] for key in _IN_CHECKPOINT if key in before}
    _write(tree, path)


def changes(source: Source, path: Path) -> list[str]:
    """The top-level keys in which this config differs from the saved one, if there is one."""
    if not path.exists():
        return []
    now, before = _tree(source), read(path)
    return [key for key in now | before if (now.get(key) or None) != (before.get(key) or None)]


def _tree(source: Source) -> Tree:
    tree = {**source.tree, "folders": [str(folder) for folder in source.folders]}
    if run := source.tree.get("run"):
        # A SLURM job that is requeued from this file must not reopen a run that has stopped itself.
        tree["run"] = {key: value for key, value in run.items() if key != "reopen"}
    return tree


def _write(tree: Tree, path: Path) -> None:
    with replacing(path, durable=True) as file:
        file.write(OmegaConf.to_yaml(tree))
