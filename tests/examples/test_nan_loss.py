"""docs/debugging.md, from the broken run to the cured one."""

import os
import shutil
from pathlib import Path

import pytest
from support import TESTS
from support.docs import blocks
from support.reruns import Forked

from paceline.cli.main import main
from paceline.rerun.debug.wording import as_text

SST = Path(os.environ.get("PACELINE_DATA", TESTS.parents[1] / "shared/data"), "sst").absolute()


@pytest.mark.skipif(not SST.is_dir(), reason="SST is missing; docs/examples.md says where it is")
def test_the_page_shows_the_real_report_and_its_advice_cures_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SST, "data/sst")
    shutil.copytree(TESTS.parent / "examples", "examples")
    script = Forked(words=("examples/nan_loss.py", "data/sst"))
    script.train()
    report = script.debug(run="runs/sst")
    (shown,) = blocks(TESTS.parent / "docs/debugging.md", "console")
    assert as_text(report).partition("Gradients")[0] in shown
    assert as_text(report).partition("Next")[2] in shown
    for command in report["next"][:-1]:
        main(command.split()[1:])
    script.train()
    assert float(Path("output.txt").read_text().split()[-1]) > 0.74
