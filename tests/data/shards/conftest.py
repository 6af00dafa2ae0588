import pytest

from paceline.data.shards import catalog
from paceline.store import files


@pytest.fixture(autouse=True)
def small_blocks_and_short_waits(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(catalog, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(files, "_REMOTE_WAITS", (0, 0, 0))
