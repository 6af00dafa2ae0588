import re
import runpy

import pytest
import torch
from support import TESTS
from support.docs import blocks

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]
TESTED_ELSEWHERE = {"README.md", "configs.md", "integrations.md", "recipes.md"}


def given():
    """What the README and the diff take for granted."""
    x = torch.randn(1797, 4)
    model, dataset = torch.nn.Linear(4, 2), torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
    return {
        "dataset": dataset,
        "held_out": torch.utils.data.Subset(dataset, range(99)),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "cross_entropy": torch.nn.functional.cross_entropy,
        "OneCycleLR": torch.optim.lr_scheduler.OneCycleLR,
        "score": lambda batch: {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()},
    }


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p.name not in TESTED_ELSEWHERE], ids=lambda p: p.name
)
def test_the_code_of_a_page_runs_and_its_own_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page)), page.name, "exec"), {})


def test_the_readmes_loop_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks(ROOT / "README.md")[0], names := given())
    assert names["run"].next_step == 214 and names["run"].history()[-1]["accuracy"] > 0.9


@pytest.mark.parametrize("side", "-+")
def test_both_sides_of_the_diff_train_for_as_many_steps(side, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (diff,) = blocks(ROOT / "docs/from-dataloader.md", "diff")
    lines = [line[1:] for line in diff.splitlines() if line[:1] in (side, " ")]
    exec("\n".join(lines), names := given())
    assert names["scheduler"].last_epoch == 171


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_architecture_names_real_files_and_a_path_of_about_3000_lines():
    text, source = (ROOT / "docs/architecture.md").read_text("utf-8"), ROOT / "src/paceline"
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", text.replace("`commands/`", "")):
        assert (source / name).exists() or (ROOT / name).exists(), name
    path = re.findall(r"^\| `(\S+)`", text.split("\n## ")[1], re.M)
    assert 2_500 < sum(len((source / name).read_bytes().splitlines()) for name in path) < 3_300


def test_the_readmes_report_is_the_one_that_the_debugging_page_is_tested_for():
    (report,) = blocks(ROOT / "README.md", "console")
    assert report in (ROOT / "docs/debugging.md").read_text("utf-8")


def test_the_api_reference_is_current():
    reference = runpy.run_path(str(ROOT / "scripts/reference.py"))
    assert reference["PAGE"].read_text("utf-8") == reference["page"](), "run scripts/reference.py"
