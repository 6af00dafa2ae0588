"""Reading a config file, with what it extends and the overrides."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import MarkedYAMLError, YAMLError

from paceline.config import folders as saved_folders
from paceline.config.errors import ConfigError
from paceline.config.interpolation import Resolver
from paceline.config.mistakes import Mistake, Mistakes
from paceline.config.withheld import PREFIX, is_withheld, leaves, withheld
from paceline.store.migrate import saved_config

Tree = dict[Any, Any]

_MAX_BYTES = 2**20
_MAX_FILES = 100
_MAX_NODES = 10_000
_BAD_START_HINT = "; indent with spaces, not tabs, and start no line or value with a bare `, @ or %"


@dataclass(frozen=True)
class Source:
    """A config as plain data, merged and resolved, with the mistakes found in it so far."""

    tree: Tree
    folders: tuple[Path, ...]  # where its code and its files are looked for
    mistakes: Mistakes
    to_save: Tree  # unlike `tree`, it has no secret, and no value from an environment variable


def load(path: Path, overrides: Sequence[str] = (), unused: Sequence[str] = ()) -> Source:
    """Read a config, and apply overrides such as "plan.epochs=6".

    Args:
        unused: Keys whose secrets a saved config may go without.
    """
    mistakes = Mistakes(str(path))
    config = OmegaConf.create(_extended(path, mistakes, []))
    mistakes.report()
    try:
        for override in overrides:
            try:
                _override(config, override)
            except (ValueError, LookupError, TypeError, OmegaConfBaseException) as error:
                mistakes.add(override, _cause(error))
            except YAMLError:
                mistakes.add(override, "its value is not YAML; quote an override that has spaces")
        written = _plain(config)
        tree, errors = Resolver(written).resolved()
        to_save = withheld(Resolver(withheld(written), skip_calls=True).to_save())
    except Mistake as mistake:
        raise ConfigError(str(path), [(mistake.key, mistake.text)]) from None
    for key, cause in errors.items():
        mistakes.add(key, _cause(cause))
    for key, value in leaves(written):
        if is_withheld(value) and not f"{key}.".startswith(tuple(f"{each}." for each in unused)):
            mistakes.add(
                key,
                f"is saved as {value.removeprefix(PREFIX)}, without its secret; pass {key}=VALUE, "
                f"or '{key}=${{oc.env:NAME}}', which can be saved",
            )
    hidden = dict(leaves(withheld(tree)))
    mistakes.hide({v: hidden[key] for key, v in leaves(tree) if hidden.get(key, v) != v})
    folders = tuple(Path(folder).resolve() for folder in _paths(tree, "folders", mistakes))
    return Source(tree, folders, mistakes, to_save)


def read(path: Path) -> Tree:
    """One file, with `extends` and interpolations left unresolved."""
    if path.is_dir():
        raise ValueError(f"it is a folder; name a YAML file, such as {path / 'config.yaml'}")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError("it is larger than 1 MiB; put long lists in files of their own")
    with open(path, "rb") as file:
        _check_size(file)
        file.seek(0)
        tree = _plain(OmegaConf.load(file))
    if not isinstance(tree, dict) or not any(value is not None for value in tree.values()):
        raise ValueError("it has no keys; a config has lines such as `plan: {epochs: 4}`")
    return saved_config(tree) if _is_saved(path, tree) else tree


def _is_saved(path: Path, tree: Tree) -> bool:
    return "folders" in tree and path.with_name("run.json").exists()


def _check_size(text: Any) -> None:
    """A few aliases can stand for billions of nodes."""
    waiting, count = [yaml.compose(text, yaml.SafeLoader)], 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.MappingNode):
            inner = [part for pair in node.value for part in pair]
        else:
            inner = node.value if isinstance(node, yaml.SequenceNode) else []
        waiting += inner
        if (count := count + len(inner)) > _MAX_NODES:
            raise ValueError(
                "it expands to too many YAML nodes, or has recursive aliases; use fewer aliases, "
                "and put long lists in files"
            )


def _extended(
    path: Path, mistakes: Mistakes, opened: list[Path], children: tuple[Path, ...] = ()
) -> Tree:
    opened.append(path)
    try:
        if path.resolve() in children:
            raise ValueError("it extends itself")
        if len(opened) > _MAX_FILES:
            raise ValueError(f"`extends` reads more than {_MAX_FILES} files; list each base once")
        tree = read(path)
    except (OSError, ValueError, YAMLError, OmegaConfBaseException, RecursionError) as error:
        mistakes.add(str(path), _cause(error))
        return {}
    listed = tree.get("folders")
    if isinstance(listed, dict) or (_is_saved(path, tree) and isinstance(listed, list)):
        folders = saved_folders.found(tree.pop("folders"), path.parent, tree)
        # A file that is taken out of its run may have code beside it.
        folders = [str(path.parent)] * (not path.with_name("run.json").exists()) + folders
    else:
        folders = [str(path.parent / name) for name in [Path(), *_paths(tree, "folders", mistakes)]]
    merged: Tree = {}
    for name in _paths(tree, "extends", mistakes):
        base = _extended(path.parent / name, mistakes, opened, (*children, path.resolve()))
        folders += base.pop("folders", [])
        merged = _merged(merged, base)
    return {**_merged(merged, tree), "folders": list(dict.fromkeys(folders))}


def _paths(tree: Tree, key: str, mistakes: Mistakes) -> list[Path]:
    """Take a key that holds one path or several out of the tree."""
    given = tree.pop(key, None) or []
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) for name in names):
        mistakes.add(key, f"is {given!r}; it must be a path, or a list of paths")
        return []
    return [Path(name).expanduser() for name in names]


def _merged(base: Any, change: Any) -> Any:
    """Mappings merge key by key, but one target's arguments never pass to another."""
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    if change.get("_target_", base.get("_target_")) != base.get("_target_"):
        return change
    return base | {key: _merged(base.get(key), value) for key, value in change.items()}


def _override(config: DictConfig, override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise ValueError("it is not KEY=VALUE; write it like plan.epochs=6, with no spaces")
    # Following a reference in `config` itself could take exponential time.
    resolved, parts = Resolver(_plain(config)).config, key.split(".")
    for parent in (".".join(parts[:depth]) for depth in range(1, len(parts))):
        if isinstance(held := _selected(resolved, parent), str | int | float):
            raise ValueError(f"{parent} is {held!r}, and has no keys; replace its value instead")
    _check_size(text)
    value = _plain(OmegaConf.from_dotlist([f"value={text}"]))["value"]
    if isinstance(value, dict) and isinstance(_selected(resolved, key), DictConfig):
        public = Resolver(_plain(config), skip_calls=True).config
        if "oc.env" in str(config) and _selected(public, key) is None:
            raise ValueError(f"{key} comes from a resolver and may be secret; set it to null first")
        value = _merged(_plain(OmegaConf.select(config, key)), value)
    OmegaConf.update(config, key, value, merge=False)


def _selected(config: DictConfig, key: str) -> Any:
    return OmegaConf.select(config, key, throw_on_resolution_failure=False)


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value


def _cause(error: BaseException) -> str:
    if isinstance(error, MarkedYAMLError) and (mark := error.problem_mark):
        start = error.context_mark
        context = f", {error.context} from line {start.line + 1}" if start else ""
        hint = _BAD_START_HINT if "cannot start" in str(error.problem) else ""
        if "expected ':'" in str(error.problem):
            hint = "; write `key: value`, with a plain space (not a no-break one) after the colon"
        return f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}{context}{hint}"
    if isinstance(error, YAMLError):
        return f"{str(error).splitlines()[0]}; save it as UTF-8 text"
    if isinstance(error, MissingMandatoryValue):
        return "is ???, so it needs a value"
    return getattr(error, "strerror", None) or str(error).splitlines()[0]
