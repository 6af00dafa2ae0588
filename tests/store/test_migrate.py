import json
from copy import deepcopy

import pytest
from support import TESTS

from paceline.store import checkpoints, migrate
from paceline.store.checkpoints.index import Index, blank

FIXTURES = TESTS / "fixtures"


@pytest.mark.parametrize(
    "file", sorted(FIXTURES.rglob("checkpoint.json")), ids=lambda f: f.parts[-4]
)
def test_every_released_index_gets_every_key_and_keeps_its_checksum(file):
    stored, index = json.loads(file.read_text()), checkpoints.verify(file.parent)
    assert index.keys() == blank().keys() == Index.__required_keys__
    assert index["crc32"] == stored["crc32"] and len(index["weights"]) == index["ranks"]
    before = deepcopy(stored)
    assert migrate.index(stored) == migrate.index(index) == index and stored == before


def test_what_version_0_1_left_unsaid_is_filled_in():
    one, two = (
        checkpoints.read_index(FIXTURES / name / "checkpoints/step-000003")
        for name in ("format-1", "two-ranks-0.1")
    )
    assert [memory["snapshot"] for memory in one["rules"].values()] == ["best"]
    assert (one["differing"], two["differing"]) == ({}, {"mine": "replicas"})
