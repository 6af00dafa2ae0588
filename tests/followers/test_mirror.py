import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.mirroring import in_process, job, reported, saves, wait_for  # noqa: F401
from support.training import files_in, make_plan, make_state, on_step, train

from paceline import Control, Plan, Run, Weighted
from paceline.followers.mirror import mirror
from paceline.followers.mirror.mirror import Mirror
from paceline.followers.mirror.remote import Remote
from paceline.run import followers
from paceline.store import branch, checkpoints, journal
from paceline.store.folder import Folder, FolderGone

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("in_process"),
]


ORDER_IN_0_2 = [3, 0, 5, 7, 2, 6, 1, 4]


@pytest.fixture
def here(tmp_path):
    return tmp_path / "here"


@pytest.fixture
def there(tmp_path):
    return tmp_path / "there"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def url(store):
    return f"file://{store}"


@pytest.fixture(scope="module")
def expected():
    return train(None)


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    assert found[1] == expected[1]


def contents(url):
    (remote := Remote(url)).read()
    return remote.contents


def restored(path, url):
    path.mkdir(exist_ok=True)
    Mirror(url, Folder(path), 3).restore(contents(url).manifest["plan"], None)
    return path


def corrupt(store, parts):
    (store / "paceline-parts" / parts[0][0]).write_bytes(b"rot")


def test_the_mirror_ends_with_what_the_folder_has_and_nothing_else(here, there, url, store):
    job(here, url, lambda run, step: step.index == 4 and wait_for(run, checkpoint=4))
    assert reported(here) == {"url": str(store), "state": "current", "checkpoint": 12}
    assert saves(restored(there, url)) == saves(here)
    assert saves(here) == [("", 8), ("", 10), ("", 12), ("best", 7), ("best", 9)]
    assert Folder(there).read_manifest() == Folder(here).read_manifest()
    for name in ("journal.jsonl", "metrics.jsonl", "snapshots/best/state.pt"):
        assert (there / name).read_bytes() == (here / name).read_bytes()
    assert set(os.listdir(store / "paceline-parts")) == contents(url).digests()


def test_a_folder_deleted_under_a_live_run_is_restored(here, url, expected):
    def delete(run):
        wait_for(run, checkpoint=4, state="current")
        shutil.rmtree(here)

    with pytest.warns(UserWarning, match="may be behind"), pytest.raises(FolderGone):
        job(here, url, on_step(4, delete))
    steps = []
    assert_same(job(here, url, lambda run, step: steps.append(step.index)), expected)
    assert steps[0] == 4


@pytest.mark.parametrize("lost", ["snapshots", "checkpoints/step-000006", "superseded"])
def test_what_vanishes_from_the_folder_stays_in_the_mirror(here, there, url, lost):
    job(here, url, steps=8)
    before = saves(here)
    shutil.rmtree(here / lost)
    job(here, url, steps=0)
    assert saves(restored(there, url)) == before


def test_metrics_that_vanish_under_a_live_run_stay_in_the_mirror(here, url, monkeypatch):
    def delete(run):
        wait_for(run, checkpoint=4, state="current")
        (here / "metrics.jsonl").unlink()
        monkeypatch.setattr(followers, "_PATIENCE", 0.2)

    with pytest.warns(UserWarning, match="metrics.jsonl"):
        job(here, url, on_step(4, delete))
    assert contents(url).step == 4


def test_a_mirror_cut_off_in_mid_upload_resumes(tmp_path, url, store, expected, monkeypatch):
    copies = []

    def copying(method):
        def call(self, directory, name, *data):
            if directory == "paceline-index" and data:  # as if killed while writing it
                method(self, directory, name, data[0][:99])
                copies.append(shutil.copytree(store, tmp_path / f"torn-{len(copies)}"))
            method(self, directory, name, *data)
            if not data and directory == "paceline-index":
                copies.append(shutil.copytree(store, tmp_path / f"pruning-{len(copies)}"))

        return call

    with monkeypatch.context() as patch:
        patch.setattr(Remote, "_write", copying(Remote._write))
        patch.setattr(Remote, "_remove", copying(Remote._remove))
        job(tmp_path / "a", url, on_step(4, lambda run: wait_for(run, checkpoint=4)), keep=1)
    for copy in (copies[0], copies[len(copies) // 2], *copies[-2:]):
        assert_same(job(path := copy.with_suffix(".run"), str(copy), keep=1), expected)
        assert saves(path) == [("", 12), ("best", 9)]


def test_parts_that_the_store_deletes_or_a_kill_cuts_short_are_uploaded_again(
    here, there, url, store, monkeypatch
):
    def expire(run):
        wait_for(run, checkpoint=run.next_step // 2 * 2, state="current")
        for number, part in enumerate(sorted((store / "paceline-parts").iterdir())):
            part.unlink() if number % 2 else os.truncate(part, 1)

    def expire_while_idle(run):
        expire(run)
        monkeypatch.setattr(mirror, "_RECHECK", 0)
        wait_for(run, state="current")
        assert saves(restored(there.with_name("meanwhile"), url)) == saves(here)
        monkeypatch.setattr(mirror, "_RECHECK", 1000)
        expire(run)

    job(here, url, on_step(10, expire_while_idle))
    assert saves(restored(there, url)) == saves(here)
    for part in (store / "paceline-parts").iterdir():
        part.unlink()
    job(here, url)
    assert saves(restored(there.with_name("later"), url)) == saves(here)


@pytest.mark.filterwarnings("ignore:.*finite")
def test_the_newest_finite_checkpoint_is_kept(here, url):
    model, plan = torch.nn.Linear(1, 1), Plan(torch.arange(12), batch_size=1)
    with Run(here, plan, dict(model=model), checkpoint="2 steps", keep=1, mirror=url) as run:
        for step in run:
            model.weight.data.fill_(1 if step.index < 5 else torch.nan)
    assert [save.step for save in contents(url).saves] == [12, 4]


def test_source_code_and_debug_reports_stay_in_the_folder(here, url, store):
    def add(run):
        (here / "debug").mkdir()
        (here / "debug/report.json").write_text('"not to be sent"')

    job(here, url, on_step(0, add), steps=2)
    assert not any(name.startswith(("debug", "sources")) for name in contents(url).files)
    assert not any(
        b"def test_" in data or b"to be sent" in data for data in files_in(store).values()
    )


def test_runs_of_a_sweep_cannot_share_a_mirror_but_a_job_can_move(tmp_path, url):
    def start(name, lr, **options):
        path = tmp_path / name / "run"
        job(path, url, steps=2, config={"lr": lr, "out": str(path.parent)}, **options)
        return Control(path).status().next_step

    assert start("a", 0.1) == 2
    with pytest.raises(FileExistsError, match=r"config differs: lr \(0.1, now 0.2\); give each"):
        start("b", 0.2)
    with pytest.warns(UserWarning, match="out"):
        assert start("moved", 0.1) == 4
    with pytest.warns(UserWarning, match="lr"):
        assert start("b", 0.2, reopen=True) == 6


def test_without_a_config_the_optimizers_settings_tell_a_sweeps_runs_apart(tmp_path, url):
    def start(name, lr):
        job(tmp_path / name, url, steps=2, state=make_state(make_plan(), lr=lr))
        return Control(tmp_path / name).status().next_step

    assert start("a", 0.1) == 2
    with pytest.raises(FileExistsError, match=r"optimizer.lr \(0.1, now 0.2\)"):
        start("b", 0.2)
    assert start("moved", 0.1) == 4


def test_a_mirror_of_release_0_2_is_restored_and_goes_on(tmp_path, store, url):
    def start(name, steps):
        plan = Plan(torch.arange(8), batch_size=1)
        with Run(tmp_path / name, plan, {}, mirror=url, progress=False) as run:
            for step in run.take(steps):
                run.log(sample=step.batch[0])
        return [row["sample"] for row in run.history()]

    shutil.copytree(Path(__file__).with_name("mirror-0.2"), store)
    restored(tmp_path / "level", url)
    assert start("level", 1) == ORDER_IN_0_2[:5]
    assert start("empty", 3) == ORDER_IN_0_2


def test_metrics_are_not_uploaded_again_and_again(here, url, monkeypatch):
    sent, write = [], Remote._write

    def counting(self, directory, name, data):
        sent.append(len(data) if b'"loss"' in data[:99] else 0)
        write(self, directory, name, data)

    monkeypatch.setattr(Remote, "_write", counting)
    plan = Plan(torch.arange(32), batch_size=1)
    with Run(here, plan, {}, checkpoint="1 step", mirror=url, progress=False) as run:
        for _ in range(32):
            for _ in run.take(1):
                run.log(loss=0.5)
            wait_for(run, checkpoint=run.next_step)
    size = (here / "metrics.jsonl").stat().st_size
    assert size <= sum(sent) < 5 * size  # whole each time, it would be 16 times
    assert len(contents(url).files["metrics.jsonl"]) <= 5


def test_a_corrupt_newest_checkpoint_falls_back_to_an_older(here, there, url, store, expected):
    job(here, url, steps=10)
    for save in contents(url).saves[:2]:  # step 10, and the "best" of step 9
        corrupt(store, save.files["state.pt"])
    with pytest.warns(UserWarning, match="cannot be used.*valid checkpoint is of step 8"):
        job(there, url, steps=0)
    assert Control(there).status().next_step == 8
    assert checkpoints.read_index(there / "snapshots/best")["step"] == 7
    assert_same(job(there, url), expected)
    assert saves(restored(there.with_name("again"), url)) == saves(there)


@pytest.mark.parametrize("damage", ["checkpoints", "journal", "index"])
def test_a_mirror_that_cannot_be_restored_never_gives_a_fresh_start(here, url, store, damage):
    job(here, url, steps=2)
    job(here, url, steps=1)
    shutil.rmtree(here)
    held = contents(url)
    for save in held.saves if damage == "checkpoints" else ():
        corrupt(store, save.files["state.pt"])
    if damage == "journal":
        corrupt(store, held.files["journal.jsonl"])
    if damage == "index":
        next(store.glob("paceline-index/*")).write_text("{}")
    with pytest.raises(ValueError, match="cannot be restored, and nothing was changed"):
        job(here, url)
    assert os.listdir(here) == ["lock"]


def test_a_corrupt_local_checkpoint_is_not_mirrored(here, url):
    job(here, None, steps=6)
    (here / "checkpoints/step-000004/state.pt").write_bytes(b"rot")
    with pytest.warns(UserWarning, match="step-000004 is corrupt, and is not mirrored"):
        job(here, url, steps=0)
    assert [save.step for save in contents(url).saves] == [6, 3, 2]


@pytest.mark.parametrize("case", ["run", "fork", "seed", "batch_size", "files", "file"])
def test_a_url_that_holds_something_else_is_refused_untouched(tmp_path, here, url, store, case):
    plan = make_plan(**{case: 7} if case in ("seed", "batch_size") else {})
    if case == "file":
        store.write_text("mine")
    elif case == "files":
        store.mkdir()
        (store / "notes.txt").write_text("mine")
    else:
        job(tmp_path / "first", url, steps=2)
    if case == "run":
        job(here, None, steps=4)
    if case == "fork":
        branch.fork(tmp_path / "first", here, 2)
    before = files_in(tmp_path) | {here / "lock": b""}
    with pytest.raises(FileExistsError, match=r"another run|another plan|something other"):
        job(here, url, plan=plan, reopen=True)
    assert files_in(tmp_path) == before


def test_a_plan_that_reopen_accepts_is_restored(here, there, url):
    def run_for(path, epochs):
        plan = Plan(torch.arange(4), batch_size=2, epochs=epochs)
        with Run(path, plan, {}, mirror=url, reopen=True, progress=False) as run:
            return [step.index for step in run]

    assert (run_for(here, 1), run_for(there, 2), run_for(here, 2)) == ([0, 1], [2, 3], [])


def test_a_fork_gets_an_id_when_it_is_first_mirrored(here, there, url):
    job(here, None, steps=4)
    branch.fork(here, there, 4)
    job(there, url, steps=1)
    job(there, url, steps=1)
    assert contents(url).manifest["id"] == Folder(there).read_manifest()["id"]


def test_a_folder_that_is_behind_is_restored_and_one_ahead_is_not(here, there, url, expected):
    job(here, url, steps=4)
    job(there, url, steps=4)
    job(here, url, steps=0)
    assert saves(here) == saves(there)
    job(there, None, steps=2)
    job(there, url, steps=0)
    assert contents(url).step == 10
    assert_same(job(here, url), expected)


def test_an_offline_rewind_is_ahead_of_later_steps(here, there, url, expected):
    job(here, url, steps=10)
    shutil.copytree(here, there)
    Control(here).rewind(6)
    job(here, url, steps=0)
    job(there, url, steps=0)
    assert saves(there) == saves(here) == [("", 6), ("best", 3)]
    assert_same(job(there, url), expected)


def test_a_live_rewind_takes_the_mirror_back_with_it(here, there, url):
    def rewind_once(run):
        if not (here / "abandoned").exists():
            wait_for(run, checkpoint=10)
            run.rewind(6)
            run.set(lr_scale=0.5)

    result = job(here, url, on_step(10, rewind_once))
    assert_same(job(there, url), result)
    assert saves(there) == saves(here)


def test_copies_that_have_diverged_are_refused(here, there, url, store):
    job(here, url, steps=4)
    job(there, url, steps=4)
    Control(here).rewind(2)
    before = files_in(store)
    with pytest.raises(FileExistsError, match="have diverged"):
        job(here, url)
    assert files_in(store) == before


def test_arrays_and_configs_are_restored(here, there, url):
    def go(path, steps, mirror=url):
        plan = Plan(torch.arange(100), batch_size=50, epochs=3)
        with Run(path, plan, {}, mirror=mirror, progress=False) as run:
            (path / "config.yaml").touch()
            for step in run.take(steps):
                if step.index == 1:
                    run.replan(sampler=Weighted(torch.arange(100.0)))
                    (path / "config.yaml").write_text("seed: 0")
            return step.batch.tolist()

    go(here, 3)
    assert go(there, 2) == go(here, 2, mirror=None)
    assert os.listdir(there / "arrays") == os.listdir(here / "arrays")
    assert (there / "config.yaml").read_text() == "seed: 0"


@pytest.mark.parametrize("is_empty", [True, False])
def test_a_restore_that_is_cut_off_anywhere_is_finished_later(tmp_path, url, monkeypatch, is_empty):
    class Killed(BaseException):
        pass

    def dying(method):
        def call(*arguments):
            if next(left, None) is None:
                raise Killed
            return method(*arguments)

        return call

    job(old := tmp_path / "old", url, steps=4)
    job(new := tmp_path / "new", url, steps=4)
    for moves in range(1, 99):
        path, left = tmp_path / str(moves), iter(range(moves - 1))
        if not is_empty:
            shutil.copytree(old, path)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "rename", dying(Path.rename))
                patch.setattr(Path, "replace", dying(Path.replace))
                restored(path, url)
            break
        except Killed:
            assert Folder(path).is_vacant() or Folder(path).read_manifest()
            assert saves(restored(path, url)) == saves(new)
            assert journal.read(path / "journal.jsonl") == journal.read(new / "journal.jsonl")
            assert not list(path.glob(".*"))
    assert moves > 8


def test_a_second_live_process_is_noticed_and_one_of_them_stops_writing(here, there, url):
    def start_another(run):
        wait_for(run, checkpoint=4, state="current")
        job(there, url, steps=2)

    with pytest.warns(UserWarning, match=rf"process {os.getpid()} on .* only one writer"):
        job(here, url, on_step(4, start_another))
    assert (reported(here)["state"], contents(url).step) == ("refused", 6)


def test_a_mirror_that_is_emptied_is_filled_again(here, there, url, store):
    def empty(run):
        wait_for(run, checkpoint=10, state="current")
        shutil.rmtree(store)

    job(here, url, on_step(10, empty))
    assert saves(restored(there, url)) == saves(here)


def test_credentials_are_neither_printed_nor_stored(tmp_path, here, monkeypatch, capsys):
    def fail(self, *_):
        raise OSError(f"login as me with {password} failed")

    password = os.urandom(6).hex()  # the folder keeps this file's text
    url = f"memory://me:{password}@{tmp_path.name}"
    job(here, url, on_step(0, lambda run: (here / "config.yaml").write_text(url)), steps=2)
    shutil.rmtree(here)
    monkeypatch.setattr(Remote, "_write", fail)
    monkeypatch.setattr(followers, "_PATIENCE", 0.1)
    with pytest.warns(UserWarning, match=r"memory://\*\*\*@.* with \*\*\* failed") as given:
        job(here, url, steps=2)
    texts = [*files_in(here).values(), *capsys.readouterr(), *(each.message for each in given)]
    assert (here / "config.yaml").exists() and password not in str(texts)


@pytest.mark.parametrize(
    ("mirror", "text"),
    [
        ("", "must be a URL"),
        (3, "must be a URL"),
        ("s4://a", "s4"),
        (Path("s3://a"), "both slashes"),
        ("here/copy", "overlap"),
    ],
)
def test_a_url_that_cannot_work_is_refused_at_once(tmp_path, monkeypatch, mirror, text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=text):
        Run("here", make_plan(), {}, mirror=mirror)


def test_without_fsspec_the_error_names_the_extra(here, url, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match="'remote' extra"):
        Run(here, make_plan(), {}, mirror=url)
