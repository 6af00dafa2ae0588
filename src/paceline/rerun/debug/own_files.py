"""Files that the script itself writes into its run's folder, such as best.pt, outlast a rerun."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.rerun.debug.evidence import Original
from paceline.rerun.words import listed
from paceline.store.folder import Folder

_LIMIT = 2**30  # bytes that are copied aside, smallest files first


@contextmanager
def kept(run: Original, say: Callable[[str], None]) -> Iterator[None]:
    """Put them back after the block, unless the run has been live, and so may have written them."""
    if run.is_live:
        yield
        return
    folder, room = run.folder, _LIMIT
    before, journal = _stamps(folder), folder.journal.read_bytes()
    with tempfile.TemporaryDirectory(prefix="paceline-kept-") as aside:
        for name in sorted(before, key=before.__getitem__):
            if (room := room - before[name][0]) >= 0:
                _copy(folder.path / name, Path(aside, name))
        try:
            yield
        finally:
            now = _stamps(folder)
            changed = [name for name in before | now if before.get(name) != now.get(name)]
            # One that was empty has lost nothing, and may be where this command's output goes.
            changed = [name for name in changed if name not in before or before[name][0]]
            if changed and journal == folder.journal.read_bytes():
                if lost := [n for n in changed if n in before and not Path(aside, n).exists()]:
                    say(f"The script has overwritten {listed(lost)}, too large to keep a copy of.")
                if saved := [name for name in changed if name not in lost]:
                    _put_back(folder, saved, Path(aside))
                    say(f"The rerun's {listed(saved)} went to {run.path / 'debug' / 'written'}.")


def _put_back(folder: Folder, names: list[str], aside: Path) -> None:
    for name in names:
        if (path := folder.path / name).exists():
            _copy(path, folder.debug / "written" / name)
        if (aside / name).exists():
            _copy(aside / name, path)
        else:
            path.unlink()


def _stamps(folder: Folder) -> dict[str, tuple[int, int]]:
    """The size and the time of each."""
    paths = (path for top in folder.others() for path in [top, *top.rglob("*")] if path.is_file())
    stats = {str(path.relative_to(folder.path)): path.stat() for path in paths}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)
