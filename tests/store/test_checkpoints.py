from contextlib import suppress

from paceline.store import checkpoints
from paceline.store.checkpoints.writer import seal, staging_for


def test_no_flipped_bit_of_an_index_can_change_what_is_read_from_it(tmp_path):
    target = tmp_path / "step-000006"
    staging_for(target).mkdir()
    (staging_for(target) / "state.pt").write_bytes(b"weights")
    # A float cannot tell this number from the one that ends in 5, so that flip does no harm.
    seal(target, {"format": 3, "snapshot": False, "seconds": 0.30000000000000004, "reason": None})
    staging_for(target).rename(target)
    file, index = target / checkpoints.INDEX, checkpoints.verify(target)
    whole, harmless = file.read_bytes(), []
    for bit in range(8 * len(whole)):
        data = bytearray(whole)
        data[bit // 8] ^= 1 << bit % 8
        file.write_bytes(data)
        with suppress(ValueError):
            harmless.append(checkpoints.verify(target))
    assert harmless and all(each == index for each in harmless)
