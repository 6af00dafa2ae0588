import gc
import gzip
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import wait
from functools import partial

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import until
from support.processes import on_ranks, started
from support.shards import ENDINGS, counting_s3, numbers, tar_of, write
from torch.utils.data import Subset

from paceline import Packed, Plan, PlanChanged, Run, Shards, Shuffle
from paceline.data.contents import walk
from paceline.data.read.workers.staleness import Summary
from paceline.data.read_ahead import THREADS, in_background
from paceline.data.shards import building, catalog, jsonl, parquet, scan, tar
from paceline.data.shards.shard_file import Unreadable


def epoch(data, **options):
    return numbers(Plan(data, batch_size=8, **options).loader())


def trained(path, plan, steps=None, **options):
    with Run(path, plan, {}, progress=False, **options) as run:
        return numbers(step.batch for step in (run.take(steps) if steps else run))


def cached(tmp_path):
    return list(tmp_path.glob("cache/paceline/blocks/*/[!.]*"))


@pytest.fixture
def decoded(monkeypatch):
    """Each row group that this process fetches, with the name of the thread that does it."""
    calls, decode = [], parquet.decode

    def counted(file, block, *rest):
        calls.append(((file.name, block.start), threading.current_thread().name))
        decode(file, block, *rest)

    monkeypatch.setattr(parquet, "decode", counted)
    return calls


@pytest.fixture(scope="module")
def server():
    with counting_s3() as (environment, traffic), pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        import s3fs

        s3fs.S3FileSystem.clear_instance_cache()
        (system := s3fs.S3FileSystem()).mkdir("data")
        yield system, environment, traffic
        s3fs.S3FileSystem.clear_instance_cache()


def uploaded(server, tmp_path, ending, **options):
    write(tmp_path / "data", ending, **options)
    for path in (paths := list((tmp_path / "data").iterdir())):
        server[0].pipe(f"data/{tmp_path.name}/{path.name}", path.read_bytes())
    return f"s3://data/{tmp_path.name}/*", sum(path.stat().st_size for path in paths)


def test_the_default_order_is_that_of_stored_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "BLOCK_BYTES", scan.BLOCK_BYTES)
    (tmp_path / "a.jsonl").write_text(f'{{"a": "{"x" * 2**16}"}}\n' * 100)
    shards = Shards(tmp_path / "a.jsonl", window=2)
    assert (
        repr(shards._order())
        == "BlockShuffle(<4 blocks, 578a81a7b3dd>, windows=2, data=28cb710f0f1f)"
    )
    assert Plan(shards, batch_size=6).indices(0).tolist() == [44, 47, 55, 63, 49, 36]
    assert "4 blocks, window=163" in repr(Shards(tmp_path / "a.jsonl"))


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_copy_of_the_files_resumes_a_run_and_changed_files_do_not(ending, tmp_path):
    def plan(folder):
        return Plan(Shards(f"{tmp_path}/{folder}/*", window=2), batch_size=8)

    write(tmp_path / "here", ending)
    whole = numbers(plan("here").loader())
    assert sorted(whole) == list(range(120)) != whole
    first = trained(tmp_path / "run", plan("here"), 4)
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    assert first + trained(tmp_path / "run", plan("there"), 4) == whole[:64]
    write(tmp_path / "there", ending, size=102)
    with pytest.raises(PlanChanged, match=r"sampler|data"):
        trained(tmp_path / "run", plan("there"))


@pytest.mark.parametrize("pack", [False, True])
def test_changed_files_do_not_resume_a_run_under_another_sampler_or_a_subset(pack, tmp_path):
    def open_run(token):
        (tmp_path / "a.jsonl").write_text(f'{{"input_ids": [{token}, 1]}}\n' * 20)
        shards = Shards(tmp_path / "a.jsonl", cache=tmp_path / f"cache{token}")
        data = Packed(Subset(shards, range(9)), 2) if pack else Subset(shards, range(9))
        with Run(tmp_path / "run", Plan(data, batch_size=2, sampler=Shuffle()), {}, progress=False):
            pass

    open_run(1)
    with pytest.raises(PlanChanged):
        open_run(2)


def test_only_a_file_that_has_changed_is_indexed_again(tmp_path, monkeypatch):
    Shards(pattern := write(tmp_path, "tar"))
    scanned, real = [], tar.scan
    monkeypatch.setattr(tar, "scan", lambda *a, **k: scanned.append(k["name"]) or real(*a, **k))
    write(tmp_path, "tar", files=1, each=10)
    assert len(Shards(pattern)) == 90 and scanned == [str(tmp_path / "00.tar")]


def test_labels_that_change_under_the_same_parquet_footer_change_the_identity(tmp_path):
    def written(labels):
        pq.write_table(
            pa.table({"label": labels}), path := tmp_path / "a.parquet", compression=None
        )
        return Shards(path)

    labels = [0, 1] * 2500
    before, after = written(labels), written(labels[:900] + [1, 0] * 50 + labels[1000:])
    assert repr(before._order()) == repr(after._order())
    assert before._identity() != after._identity()
    assert before._checksums().keys() == {"a.parquet"} and before._checksums() != after._checksums()


@pytest.mark.parametrize("ending", ["tar", "jsonl", "jsonl.gz"])
def test_a_file_is_known_by_its_bytes_whatever_its_size_and_date(ending, tmp_path):
    path = tmp_path / f"a.{ending}"

    def replace(first, second):
        rows = f'{{"txt": "{first}"}}\n{{"txt": "{second}"}}\n'.encode()
        data = tar_of({"0.txt": first.encode(), "1.txt": second.encode()})
        path.write_bytes({"tar": data, "jsonl": rows}.get(ending, gzip.compress(rows, 0, mtime=0)))
        os.utime(path, (1, 1))
        return Shards(path)

    old, size = replace("a", "bcd"), path.stat().st_size
    time.sleep(0.02)  # a tick of the file system's clock
    new = replace("abc", "d")
    assert path.stat().st_size == size
    with pytest.raises(Unreadable, match="has changed"):
        old[1]
    path.touch(), path.chmod(0o600)
    assert new[0]["txt"] in ("abc", b"abc")


@pytest.mark.parametrize("ending", ["tar.gz", "jsonl.gz", "parquet"])
def test_what_is_damaged_in_the_cache_is_made_again(ending, tmp_path):
    expected = epoch(Shards(pattern := write(tmp_path, ending)))
    for kept, path in enumerate([*cached(tmp_path), *tmp_path.glob("cache/*/index/*")]):
        os.truncate(path, path.stat().st_size * (kept % 3) // 3)
    assert epoch(Shards(pattern)) == expected
    for path in cached(tmp_path):  # holes, as after a loss of power
        path.write_bytes(
            re.sub(rb"\d\d", bytes(2), path.read_bytes()[:-12]) + path.read_bytes()[-12:]
        )
    assert epoch(Shards(pattern)) == expected


def test_few_files_stay_open_and_none_outlives_the_shards(tmp_path):
    def open_here():
        return [each for each in psutil.Process().open_files() if str(tmp_path) in each.path]

    shards = Shards(write(tmp_path, "jsonl", files=70, each=1))
    assert sorted(epoch(shards)) == list(range(70)) and len(open_here()) <= 64
    del shards
    gc.collect()
    assert not open_here()


@pytest.mark.skipif(sys.platform != "linux", reason="only there are helpers forked")
@pytest.mark.parametrize(("ranks", "cores"), [(3, 1), (1, 3)])
def test_ranks_and_cores_share_the_indexing(ranks, cores, tmp_path):
    pattern, log = write(tmp_path, "jsonl"), tmp_path / "scanned"

    def build(rank):
        def together(*arguments, scan=jsonl.scan, **options):
            with open(log, "a") as file:
                print(os.getpid(), file=file)
            until(lambda: len(log.read_text().split()) >= 3)
            return scan(*arguments, **options)

        jsonl.scan, building._QUIET, catalog._WORTH_FORKING = together, 0.01, 0
        os.sched_getaffinity = lambda _: range(cores)
        shards = Shards(pattern, cache=tmp_path / "shared")
        return sorted(epoch(shards)), psutil.Process().children()

    assert on_ranks(ranks, build) == [(list(range(120)), [])] * ranks
    assert len(scans := log.read_text().split()) == len(set(scans)) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only there are helpers forked")
def test_what_a_forked_process_dies_at_is_indexed_again_and_errors_are_raised(tmp_path):
    pattern = write(tmp_path, "tar")
    os.truncate(tmp_path / "02.tar", 5000)

    def build():
        def dying(*arguments, scan=tar.scan, parent=os.getpid(), **options):  # noqa: B008
            if os.getpid() != parent:
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            until((tmp_path / "died").exists)
            return scan(*arguments, **options)

        tar.scan, catalog._WORTH_FORKING, os.sched_getaffinity = dying, 0, lambda _: range(2)
        whole = Shards(tmp_path / "0[01].tar", cache=tmp_path / "cache")
        with pytest.raises(ValueError, match=r"02.tar is truncated"):
            Shards(pattern, cache=tmp_path / "other")
        return len(whole)

    with started(build) as child:
        assert child.result() == 80


def test_a_bad_record_is_skipped(tmp_path):
    pattern = write(tmp_path, "jsonl", files=1)
    path = tmp_path / "00.jsonl"
    path.write_text(path.read_text().replace('"n": "7"', '"n" "7"'))
    with pytest.warns(Warning, match=r"00.jsonl, line 8"):
        seen = trained(tmp_path / "run", Plan(Shards(pattern), batch_size=8), skip_errors=1)
    assert len(seen) == 40 and set(seen) == set(range(40)) - {7}


@pytest.mark.parametrize(("ending", "workers"), [("tar", 0), ("parquet", 1)])
@pytest.mark.parametrize("fate", ["cannot be read", "has changed"])
def test_a_file_that_is_gone_or_changed_is_never_skipped(ending, workers, fate, tmp_path):
    plan = Plan(Shards(write(tmp_path, ending)), batch_size=8)
    path = tmp_path / f"01.{ending}"
    os.truncate(path, 100) if fate == "has changed" else path.unlink()
    with pytest.raises(Unreadable, match=f"01.{ending} {fate}"):
        trained(tmp_path / "run", plan, skip_errors=1000, workers=workers)
    assert "skip" not in (tmp_path / "run/journal.jsonl").read_text()


def test_a_small_cache_keeps_its_bound_and_still_fetches_each_block_once(tmp_path, decoded):
    pattern = write(tmp_path, "parquet", files=8, each=80, size=1000)
    assert sorted(epoch(Shards(pattern, window=2, cache_size=200_000))) == list(range(640))
    assert 0 < sum(path.stat().st_size for path in cached(tmp_path)) <= 200_000
    assert len(decoded) == len(dict(decoded)) == 32


def test_a_cache_too_small_for_the_window_is_warned_of_and_works(tmp_path):
    with pytest.warns(UserWarning, match="raise cache_size, or lower window from 4"):
        shards = Shards(write(tmp_path, "parquet"), window=4, cache_size=1)
    assert sorted(epoch(shards)) == list(range(120))


@pytest.mark.filterwarnings("error")
def test_a_scattered_order_is_warned_of_only_where_the_cache_cannot_hold_the_data(tmp_path):
    pattern = write(tmp_path, "parquet", files=4, each=200, size=200)
    small = Shards(pattern, window=1, cache_size=60_000)
    assert len(epoch(small, epochs=2)) == 1600
    list(Plan(Shards(pattern, window=1), batch_size=8, steps=5, sampler=Shuffle()).loader())
    with pytest.raises(UserWarning, match="in a scattered order"):
        epoch(Subset(small, range(700)))


def test_the_next_window_is_fetched_before_it_is_needed(tmp_path, decoded):
    shards = Shards(write(tmp_path, "parquet", files=2, each=160), window=2)
    with Run(tmp_path / "run", Plan(shards, batch_size=8), {}, progress=False) as run:
        for number, _ in enumerate(run.take(9)):  # a window lasts 10 steps
            if number == 8:
                wait([fetch.future for fetch in shards._blocks._fetches.values()])
                assert len(decoded) == 4
    assert all("prefetch" in thread for _, thread in decoded[2:])


@pytest.mark.parametrize("step", [0, 22, 39])
def test_a_resume_fetches_one_window_wherever_it_is(step, tmp_path, decoded):
    Plan(Shards(write(tmp_path, "parquet", files=2, each=160), window=2), batch_size=8).batch(step)
    assert len(decoded) == 2


def test_reading_changes_nothing_that_a_run_watches(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"ids": [1, 2, 3]}\n' * 99))
    for data in (shards := Shards(tmp_path / "a.jsonl.gz"), Packed(shards, 4)):
        before, places = Summary(dataset=data), []
        data.__getitems__(range(len(data)))
        walk({"dataset": data}, places.append)
        assert Summary(dataset=data).is_same_as(before) and len(places) < 20


def test_spawned_workers_read_what_the_parent_has_read(tmp_path):
    pattern = write(tmp_path, "parquet")

    def check():
        multiprocessing.set_start_method("spawn", force=True)
        plan = Plan(Shards(pattern, cache=tmp_path / "cache"), batch_size=8)
        return numbers(plan.loader()), numbers(plan.loader(workers=1))

    with started(check) as child:
        alone, spawned = child.result()
    assert alone == spawned and len(alone) == 120


def test_ranks_and_workers_together_fetch_each_byte_once_from_s3(server, tmp_path):
    _, environment, traffic = server
    url, size = uploaded(server, tmp_path, "tar", files=2, each=48, size=4000)
    cache = tmp_path / "cache"
    expected = epoch(Shards(f"{tmp_path}/data/*", window=4))
    Shards(url, cache=cache)
    traffic.sent = 0

    def read(rank):
        os.environ.update(environment)
        catalog.BLOCK_BYTES = 20_000
        plan = Plan(Shards(url, cache=cache, window=4), batch_size=8)
        return [numbers([batch]) for batch in plan.loader(workers=2, rank=rank, world_size=2)]

    steps = zip(*on_ranks(2, read), strict=True)
    assert [n for step in steps for own in step for n in own] == expected
    assert 0.85 * size < traffic.sent <= size


def test_a_remote_read_is_retried_and_a_lasting_failure_or_a_change_is_named(server, tmp_path):
    system, _, traffic = server
    shards = Shards(uploaded(server, tmp_path, "jsonl")[0])
    traffic.failures = 3
    assert shards[0]["n"] == "0" and not traffic.failures
    traffic.failures = 4
    with pytest.raises(Unreadable, match=r"s3://data/.*01.jsonl cannot be read"):
        shards[40]
    system.pipe(f"data/{tmp_path.name}/02.jsonl", (tmp_path / "data/02.jsonl").read_bytes()[::-1])
    with pytest.raises(Unreadable, match=r"02.jsonl has changed"):
        shards[80]


@pytest.mark.parametrize("mode", ["legacy", "standard"])
def test_a_retry_on_s3_draws_nothing_from_the_global_generator(mode, server, tmp_path, monkeypatch):
    system, _, traffic = server
    url, _ = uploaded(server, tmp_path, "jsonl")
    monkeypatch.setenv("AWS_RETRY_MODE", mode)
    type(system).clear_instance_cache()
    before, traffic.refusals = random.getstate(), 2
    shards = Shards(url)
    traffic.refusals = 2
    assert len(shards) == 120 and shards[0]["n"] == "0" and not traffic.refusals
    assert random.getstate() == before


@pytest.mark.parametrize("url", ["file://{}/*.jsonl", "zip://*.jsonl::{}/all.zip"])
def test_other_urls_are_read(url, tmp_path):
    write(tmp_path / "data", "jsonl")
    shutil.move(shutil.make_archive(tmp_path / "all", "zip", tmp_path / "data"), tmp_path / "data")
    assert sorted(epoch(Shards(url.format(tmp_path / "data")))) == list(range(120))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for name in [name for name in sys.modules if name.startswith("paceline.data.shards.")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match="Shards needs the 'shards' extra"):
        Shards("a.tar")


def test_a_process_ends_without_the_fetches_that_have_not_begun(tmp_path):
    def queue():
        ended = threading.Event()
        for _ in range(THREADS):
            in_background(partial(ended.wait, 20), 0)
        last = in_background((tmp_path / "fetched").touch, 0)
        last.future.add_done_callback(lambda _: ended.set())

    with started(queue) as child:
        child.result()
    assert not (tmp_path / "fetched").exists()
