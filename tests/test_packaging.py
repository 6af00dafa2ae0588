import shutil
import subprocess
import sys
import zipfile

import pytest
from support import TESTS


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(
    not shutil.which("git") or not (TESTS.parent / ".git").exists(), reason="needs git"
)
def test_a_wheel_built_from_a_git_url_runs_the_demo_outside_the_checkout(tmp_path):
    url = f"git+{TESTS.parent.as_uri()}"
    run(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", url, cwd=tmp_path
    )
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "paceline/py.typed" in names and any(name.endswith("index.html") for name in names)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", ".", wheel, cwd=tmp_path)
    found = run(sys.executable, "-c", "import paceline; print(paceline.__file__)", cwd=tmp_path)
    assert found.startswith(str(tmp_path))
    assert "steps" in run(sys.executable, "-m", "paceline", "demo", cwd=tmp_path)
