"""What `debug` says and keeps, whatever the run's data and history, and where its advice leads."""

import json
from pathlib import Path

import pytest
import torch
from support import until
from support.planted import PLAN, STEP, A
from support.reruns import Forked

from paceline import Control, load_plan
from paceline.rerun.debug.wording import as_text
from paceline.rerun.launch import Failed
from paceline.store import debug_reports
from paceline.store.folder import Folder

NAN = "x[A, 0, 3, 4] = nan\n"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit(old, new):
    text = Path("train.py").read_text()
    assert old in text
    Path("train.py").write_text(text.replace(old, new))


def test_the_report_is_kept_with_the_batch_and_nothing_else_changes(planted):
    planted(NAN)
    before = contents("run")
    report, kept = Forked().debug(), Path(f"run/debug/step-{STEP}")
    assert contents("run") == before | contents(kept)
    assert (report["step"], report["start"], report["samples"]) == (STEP, 10, [A])
    assert debug_reports.read(Folder.at("run"), STEP)["logged"][0]["loss"] == "nan"
    assert torch.load(kept / "batch.pt")[0][5].isnan().sum() == 1
    assert (kept / report["previews"][0]["images"][0]).read_bytes().startswith(b"\x89PNG")
    assert f"Replacing sample {A}, of the batch's 32, cures the step." in as_text(report)


def test_a_healthy_range_has_no_culprit_and_logs_new_names(planted):
    planted()
    assert Forked().debug()["step"] is None and not Path("run/debug").exists()
    edit("run.log(loss=total)", "run.log(loss=total, bias=model.head.bias.grad.norm())")
    report = Forked().debug(range(11, 14))
    assert (report["repeats"], report["origin"], report["samples"]) == (True, None, [])
    assert [row["step"] for row in report["logged"] if row["bias"] > 0] == [11, 12, 13]
    assert report["changed"] == ["train.py is edited"]


def test_tracing_changes_no_bit_and_gradient_norms_are_those_before_clipping(planted):
    planted("""
        def update(step):
            optimizer.zero_grad()
            (loss := loss_of(step.batch)).backward()
            norm = torch.cat([p.grad.flatten() for p in model.head.parameters()]).norm()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            run.log(loss=loss, norm=norm)
            weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
            if step.index == STEP:
                import zlib
                print(loss.item(), zlib.crc32(weights), file=open("seen.txt", "a"))
    """)
    report, rows = Forked().debug(range(STEP, STEP + 1)), Control("run").metrics()
    run, rerun, traced = Path("seen.txt").read_text().splitlines()
    assert run == rerun == traced
    norms = [pytest.approx(rows[step]["norm"]) for step in (STEP, STEP - 1)]
    assert report["gradients"][-1] == dict(layer="model.head", norm=norms[0], before=norms[1])


def test_an_edit_that_changes_the_training_is_named_and_no_culprit(planted):
    planted(NAN)
    edit("nn.Dropout(0.1)", "nn.Dropout(0.2)")
    report = Forked().debug()
    assert (report["repeats"], report["origin"], report["samples"]) == (False, None, [])
    assert "train.py is edited" in report["changed"] and report["differs"][0]["step"] == 10


def test_a_logged_time_does_not_hide_the_culprit(planted):
    planted(
        NAN + "import time; usual = update\ndef update(step): usual(step); run.log(now=time.time())"
    )
    report = Forked().debug()
    assert (report["repeats"], report["samples"]) == (False, [A])
    assert Forked().debug(ignore=["now"])["repeats"]


def test_a_step_after_the_fault_leads_back_to_it(planted):
    planted(NAN)
    report = Forked().debug(range(16, 17))
    assert "not finite even before step 16" in report["headline"] and not report["samples"]
    assert report["next"] == ["paceline debug run -- python train.py"]


def test_replans_skips_settings_and_rewinds_are_made_again(planted):
    planted("options['checkpoint'] = '8 steps'")
    control = Control("run")
    control.rewind(8), control.replan(batch_size=20), control.set(lr=0.01), control.skip([9])
    sample = int(load_plan("run", PLAN).indices(11)[3])
    control.rewind(0)
    edit("options['checkpoint'] = '8 steps'", f"options['checkpoint'], x[{sample}] = None, nan")
    Forked().train()
    report = Forked().debug()
    assert (report["start"], report["step"], report["repeats"]) == (0, 11, True)
    assert report["samples"] == [sample] and "of the batch's 20" in as_text(report)


@pytest.mark.parametrize(
    ("code", "index"),
    [
        ("data = Mix({'a': (x[:500], y[:500]), 'b': (x[500:], y[500:])})", 700),
        (
            "data = Zip(dict(a=(x[:500], y[:500]), b=(x[500:], y[500:]))); usual = loss_of\n"
            "def loss_of(batch): return sum(map(usual, batch.values()))",
            700,
        ),
        (
            "from torch.utils.data import BatchSampler\n"
            "planned |= dict(batch_size=None, sampler=BatchSampler(range(1024), 50, False))",
            700,
        ),
        ("data = Stream(lambda epoch: zip(x, y))", 700),
    ],
    ids=["Mix", "Zip", "batch sampler", "stream"],
)
def test_the_sample_is_found_in_other_kinds_of_data(planted, code, index):
    planted(f"x[{index}] = nan; planned['steps'] = 32\n{code}")
    assert Forked().debug()["samples"] == [index]


@pytest.mark.parametrize(
    "code",
    [
        NAN + "options['checkpoint'] = None",
        NAN + "def train(): fit(run, loss_of)",
        "y[A] = 10",
        "optimizer.param_groups[0]['lr'] = 0.3\n"
        "def loss_of(batch): return model(batch[0]).square().sum(1).mean()",
    ],
    ids=["no checkpoint", "fit has stopped", "error", "too high a rate"],
)
def test_the_advice_cures_the_run(planted, followed, code):
    planted(code)
    assert "paceline debug" in Path("output.txt").read_text()
    losses = followed(Forked().debug()["next"])
    assert len(losses) == 18 and losses.isfinite().all()


def test_a_live_run_is_debugged_and_cured(planted, followed):
    planted(NAN + "planned['steps'] = 1")
    edit(
        "planned['steps'] = 1",
        """options["reopen"], planned["steps"], usual = True, 10**6, update
def update(step):
    import time
    usual(step), time.sleep(0.02 * (step.index > 15))""",
    )
    control = Control("run")
    with Forked().training():
        until(lambda: control.status().next_step > 15)
        report = Forked().debug()
        assert report["samples"] == [A] and control.status().status == "running"
        followed(report["next"])
        until(lambda: control.status().next_step > 15)
        assert followed([]).isfinite().all()


def test_a_step_that_makes_the_state_grow_is_no_fault(planted):
    planted("""
        usual = update
        def update(step):
            usual(step)
            if step.index == 3:
                model.head = nn.Linear(288, 12)
                optimizer.add_param_group(dict(params=model.head.parameters()))
    """)
    report = Forked().debug(range(3, 4))
    assert report["repeats"] and report["problem"] is None


def test_a_config_is_debugged_and_its_folder_left_alone(project):
    words = ["train", "job.yaml", "--dir", "run", "run.device=cpu"]
    Path("train.py").write_text(f"from paceline.cli.main import main; main({words})")
    Forked().train()
    before = contents("run")
    report = Forked().debug(range(2, 3))
    assert report["repeats"] and report["gradients"] and report["problem"] is None
    assert contents("run") == before | contents("run/debug")


def test_diff_names_the_first_thing_that_differs_once_both_are_debugged(planted, cli):
    planted()
    Forked().debug(range(STEP, STEP + 1))
    Path("run").rename("other")
    planted("y[A] = (y[A] + 1) % 10")
    Forked().debug(range(STEP, STEP + 1))
    origin = json.loads(cli("diff", "run", "other", "--json").out)["origin"]
    assert (origin["step"], origin["kind"], origin["name"]) == (STEP, "batch", "1")


def test_a_script_cannot_delete_the_run_that_is_debugged(planted):
    planted(NAN + "import shutil; shutil.rmtree('run', ignore_errors=True)")
    before = contents("run")
    with pytest.raises(Failed) as failed:
        Forked().debug()
    assert "would delete" in failed.value.output and contents("run") == before


def test_a_command_that_trains_another_run_is_refused(planted):
    planted(NAN + "planned['steps'] = 14")
    Path("run").rename("first")
    planted("def update(step): 1 / (step.index - 2)")
    with pytest.raises(Failed) as failed:
        Forked().debug(run="first")
    assert "this command trains" in failed.value.output


def test_the_debugger_stops_in_the_loop_with_the_real_batch(planted):
    planted(NAN)
    Path("typed").write_text("p 'at', step.index, step.batch[0].isnan().sum().item()\nwhere\nq\n")
    Forked(typed="typed").stop_at(STEP)
    seen = Path("terminal.txt").read_text()
    assert f"('at', {STEP}, 1)" in seen and "-> update(step)" in seen and "Traceback" not in seen
