"""config.yaml in a run's folder: the merged config, from which the run can be made again."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from paceline.config import folders
from paceline.config.files import Source, Tree, read
from paceline.config.interpolation import escaped
from paceline.config.withheld import withheld
from paceline.store import configs
from paceline.store.files import replacing, write_json
from paceline.store.folder import Folder

_IN_CHECKPOINT = ("optimizer", "scheduler")


def save(source: Source, path: Path, step: int) -> None:
    """Save the config of a run that continues from `step`. An earlier one that differs is kept."""
    tree, recorded = _tree(source), Folder(path.parent).hyperparameters
    is_resumed = bool(step) and path.exists()
    if is_changed := is_resumed and bool(changes(source, path)):
        before = _read(source, path)
        _write(before, path.with_stem(f"{path.stem}-before-step-{step}"))
        # The checkpoint's values are used, not edited ones, and a replay needs the same.
        tree |= {key: before[key] for key in _IN_CHECKPOINT if key in before}
    _write(tree | {"folders": escaped(folders.to_save(source.folders, path.parent))}, path)
    # Otherwise it stays spelt as it was, like that of the run's siblings in a sweep.
    if is_changed or not (is_resumed and recorded.exists()):
        write_json(recorded, configs.of_tree(tree), durable=True)


def hyperparameters(source: Source) -> configs.Config:
    """What the run records of this config."""
    return configs.of_tree(_tree(source))


def changes(source: Source, path: Path) -> list[str]:
    """The keys, as "optimizer.lr", in which this config differs from the saved one, if any."""
    if not path.exists():
        return []
    now, before = _tree(source), _read(source, path)
    before.pop("folders", None)  # the run itself says which files of code have changed
    keys = [key for key in now | before if (now.get(key) or None) != (before.get(key) or None)]
    parts = [configs.as_data({key: tree.get(key) for key in keys}) for tree in (now, before)]
    new, old = configs.differing(parts)
    return [key for key in new | old if new.get(key) != old.get(key)] or keys


def _tree(source: Source) -> Tree:
    tree = {key: value for key, value in source.to_save.items() if key != "folders"}
    if isinstance(run := tree.get("run"), dict):
        # A SLURM job that is requeued from this file must not reopen a run that has stopped itself.
        tree["run"] = {key: value for key, value in run.items() if key != "reopen"}
    return tree


def _read(source: Source, path: Path) -> Any:
    return withheld(_with_references(read(path), source.tree, source.to_save))


def _with_references(saved: Any, resolved: Any, to_save: Any) -> Any:
    """A saved value that the config now gets from a reference is no change, and is not copied."""
    if saved == resolved:
        return to_save
    if not type(saved) is type(resolved) is type(to_save):
        return saved
    if isinstance(saved, list) and len(saved) == len(resolved):
        return list(map(_with_references, saved, resolved, to_save))
    if isinstance(saved, dict):
        shared = saved.keys() & resolved.keys()
        return saved | {k: _with_references(saved[k], resolved[k], to_save[k]) for k in shared}
    return saved


def _write(tree: Tree, path: Path) -> None:
    with replacing(path, durable=True) as file:
        file.write(OmegaConf.to_yaml(tree))
