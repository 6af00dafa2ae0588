import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.shards import numbers, write

from paceline import Mix, Packed, Plan, Run, Shards, Zip
from paceline.data.shards.shard_file import Unreadable


@pytest.mark.parametrize("kind", [Mix, Zip])
def test_the_sources_of_a_mix_or_a_zip_are_prefetched_and_keep_to_their_windows(kind, tmp_path):
    a, b = (Shards(write(tmp_path / name, "parquet", each=160), window=2) for name in "ab")
    batches = iter(Plan(kind({"a": a, "b": b}), batch_size=8).loader())
    for _ in range(6):
        next(batches)
    for source in (a._blocks, b._blocks):
        assert len(source._opened) == 2 < len(source._fetches)


def test_a_mixture_of_packed_shards_is_the_same_with_workers(tmp_path):
    for token in (1, 2):
        table = pa.table({"input_ids": [[token * 1000 + n] * (n % 9) for n in range(200)]})
        pq.write_table(table, tmp_path / f"{token}.parquet", row_group_size=20)
    sources = {n: Packed(Shards(tmp_path / f"{n}.parquet", window=3), 16) for n in "12"}
    plan = Plan(Mix(sources, {"1": 3, "2": 1}, length=160), batch_size=8, steps=20)
    alone, forked = ([b["input_ids"].tolist() for b in plan.loader(workers=n)] for n in (0, 1))
    assert alone == forked and sum(row[0] < 2000 for batch in alone for row in batch) == 120


def test_a_file_that_is_gone_is_not_skipped_in_a_mix(tmp_path):
    plan = Plan(Mix({name: Shards(write(tmp_path / name, "tar")) for name in "ab"}), batch_size=8)
    (tmp_path / "b/01.tar").unlink()
    with (
        pytest.raises(Unreadable, match=r"b/01.tar cannot be read"),
        Run(tmp_path / "run", plan, {}, progress=False, skip_errors=1000) as run,
    ):
        numbers(step.batch for step in run)
