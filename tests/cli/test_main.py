import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import paceline


def test_the_installed_command_prints_its_version():
    command = Path(sysconfig.get_path("scripts"), "paceline")
    printed = subprocess.check_output([command, "--version"], text=True)
    assert printed == f"paceline {paceline.__version__}\n"


def test_commands_on_a_folder_import_nothing_heavy(train):
    train()
    code = """
import contextlib, sys
from paceline.cli.main import main
counting = ["set run lr=1", "fork run b --step 9"]
for lines in (["status run", "pause run", "export run", "-h"], counting):
    for line in lines:
        with contextlib.suppress(SystemExit):
            main(line.split())
    print("heavy:", *{"torch", "numpy", "omegaconf", "pydantic"} & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert [line for line in printed.splitlines() if "heavy:" in line] == ["heavy:", "heavy: numpy"]


def test_a_refusal_is_one_line_with_control_characters_spelt_out(cli, project):
    result = cli("status", "\x1b[2J[bold]x")
    assert result.status == 1
    assert result.err == f"paceline: there is no run in {project}/\\x1b[2J[bold]x\n"


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.train={_target_: my_code.broken}"],
        ["model={_target_: my_code.broken}"],
        ["plan.batch_size=my_code.broken"],
        ["loss=my_code.broken"],
        ["plan.transform=my_code.broken", "validate={every: 3/epoch, transform: null}"],
    ],
)
def test_an_error_in_the_users_code_keeps_its_traceback(cli, overrides):
    with pytest.raises(ValueError, match="the user's own error") as caught:
        cli("train", "job.yaml", *overrides)
    assert caught.traceback[-1].name == "broken"


def test_an_error_in_a_worker_keeps_its_traceback(cli):
    broken = "plan.transform=my_code.broken", "validate={every: 3/epoch, transform: null}"
    with pytest.raises(ValueError, match="the user's own error") as caught:
        cli("train", "job.yaml", *broken, "run.workers=1")
    assert "in broken" in str(caught.value.__cause__)


def test_an_import_that_fails_inside_the_users_module_is_not_called_a_misspelling(cli):
    Path("needy.py").write_text("import not_installed_anywhere")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere") as caught:
        cli("plan", "job.yaml", "model._target_=needy.Net")
    assert caught.value.__notes__ == ["while making the config's `model._target_`"]


def test_an_end_of_file_in_the_users_code_is_not_taken_for_ctrl_d(cli):
    Path("torn.py").write_text("def load(split):\n    raise EOFError('truncated')")
    with pytest.raises(EOFError, match="truncated"):
        cli("plan", "job.yaml", "data.train._target_=torn.load")
