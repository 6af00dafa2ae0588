"""`paceline export --code` and `--weights`."""

import shutil

import torch
from safetensors.torch import load_file
from support.projects import FILES, Project

from paceline import load


def test_exported_code_is_as_it_was_and_makes_the_same_run(cli, tmp_path):
    project = Project(tmp_path / "own")
    (project.path / "nets.py").write_bytes(
        odd := b"# coding: latin-1\r\n# \xe9\r\n" + FILES["nets.py"].encode()
    )
    run = project.train()
    (project.path / "nets.py").unlink()
    assert cli("export", run, "--code", "code").status == 0
    assert (tmp_path / "code/nets.py").read_bytes() == odd
    assert "\ntiny-tokenizer==1.0\n" in (tmp_path / "code/requirements.txt").read_text()
    assert (tmp_path / "code/command.txt").read_text().endswith("\npython train.py run 99\n")
    again = Project(tmp_path / "again")
    for name in FILES:
        shutil.copyfile(tmp_path / "code" / name, again.path / name)
    assert cli("diff", run, again.train()).status == 0
    assert "is not empty" in cli("export", run, "--code", "code").err


def test_exporting_writes_nothing_outside_its_folder(cli, tmp_path):
    Project(tmp_path / "own").train(tmp_path / "run")
    file = tmp_path / "run/provenance.json"
    file.write_text(file.read_text().replace('"nets.py"', '"../nets.py"'))
    assert "is corrupt" in cli("export", "run", "--code", "code").err
    assert not (tmp_path / "nets.py").exists()


def test_a_snapshot_gives_its_weights_and_the_code_that_made_them(cli, tmp_path):
    project = Project(tmp_path / "own")
    project.edit("(loss=loss)\n", "(loss=loss)\n        step.index == 2 and run.snapshot('best')\n")
    project.train(steps=3)
    run = project.edit("lr=0.1", "lr=1e-1").train()
    done = cli("export", run, "--weights", "w.safetensors", "--code", "code", "--at", "best")
    assert done.status == 0 and "3 tensors of 'model' at step 3" in done.out
    assert "lr=0.1" in (tmp_path / "code/train.py").read_text()
    exec(FILES["nets.py"], nets := {})
    load(run, {"model": (model := nets["make"]())}, at="best")
    torch.testing.assert_close(load_file("w.safetensors"), model.state_dict(), rtol=0, atol=0)
    assert "at step 8" in cli("export", run, "--weights", "w.safetensors", "--at", "8").out
    assert "no snapshot 'bets'" in cli("export", run, "--code", "new", "--at", "bets").err
