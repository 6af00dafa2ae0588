"""The machinery of benchmarks/, on made-up costs. Nothing here measures speed."""

import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
from support import TESTS

ROOT = TESTS.parent
sys.path.append(str(ROOT))
from benchmarks import report, results  # noqa: E402
from benchmarks.timing import FEWEST, HEATS, Estimate, Table, in_turns  # noqa: E402

TWICE_AS_FAST = """
from benchmarks.timing import Table

def measure(data):
    costs = {"paceline": [1, 2], "bare": [1, 1], "slow": [9, 18], "fast": [2, 4]}
    table = Table("New", "How.", "ms", costs, headline="New work", floor="bare")
    table.faster(3, table.best_peer())
    yield table
"""


def assert_the_docs_agree(root):
    stored, remedy = results.load(root / results.FILE), "run python -m benchmarks --docs"
    readme = (root / "README.md").read_text("utf-8")
    assert readme == report.with_headlines(readme, stored), remedy
    assert (root / "docs/benchmarks.md").read_text("utf-8") == report.page(stored), remedy
    return stored


def test_the_readme_and_the_page_show_the_stored_results():
    assert assert_the_docs_agree(ROOT)


@pytest.fixture
def checkout(tmp_path):
    """In it steps raises, images works, and shards never ends."""
    skipped = shutil.ignore_patterns("results.json", "__pycache__")
    folder = shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks", ignore=skipped)
    (folder / "steps.py").write_text("raise ValueError('no such peer')")
    (folder / "images.py").write_text(TWICE_AS_FAST)
    (folder / "shards.py").write_text("import time; time.sleep(600)")
    (tmp_path / "README.md").write_text(f"Above\n{report.START}\nstale\n{report.END}\nBelow\n")
    (tmp_path / "docs").mkdir()
    return tmp_path


def bench(root, *arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_a_pass_goes_on_after_a_failure_and_keeps_the_other_results(checkout):
    for name in ("steps", "images", "scaling"):
        results.store(checkout / results.FILE, name, [Table(f"Old {name}", "", "s", {"a": [1]})])
    done = bench(checkout, "steps", "images")
    assert done.returncode == 1
    assert "no such peer" in done.stderr and "Failed: steps." in done.stderr
    tables = report.tables_of(assert_the_docs_agree(checkout))
    assert [table.title for table in tables] == ["Old steps", "New", "Old scaling"]

    readme, page = ((checkout / name).read_text() for name in ("README.md", "docs/benchmarks.md"))
    assert "| New work | at least 3 times the speed of fast | 2.00 | **Missed** |" in readme
    assert "| **Not run** |" in readme and "stale" not in readme
    assert readme.startswith("Above\n") and readme.endswith("\nBelow\n")
    assert "| ms | 1.50 | 1.000 | 13.5 | 3.00 |" in page and "- **Missed**: at least 3" in page
    assert "**Not measured:** ranks," in page and "**Not run:**" in page


def test_a_quick_pass_writes_nothing(checkout):
    done = bench(checkout, "--quick", "images")
    assert done.returncode == 0 and "## New" in done.stdout
    assert "stale" in (checkout / "README.md").read_text()
    assert not (checkout / results.FILE).exists() and not list(checkout.glob("docs/*"))


def test_a_benchmark_that_hangs_is_ended(checkout):
    done = bench(checkout, "shards", "--timeout", "0.2")
    assert done.returncode == 1 and "shards hit --timeout" in done.stdout


@pytest.mark.parametrize("count, low, high", [(3, 1, 3), (8, 1, 8), (9, 2, 8), (21, 6, 16)])
def test_the_interval_of_a_median_is_that_of_the_sign_tests_tables(count, low, high):
    assert Estimate.of(range(count, 0, -1)) == ((count + 1) / 2, low, high)


@pytest.mark.parametrize(
    "limit, result",
    [
        (0.9, "**Missed**"),
        (1.1, "**Missed**, within noise"),
        (1.3, "Met, within noise"),
        (2, "Met"),
    ],
)
def test_a_target_is_judged_by_the_ratios_within_rounds(limit, result):
    table = Table("", "", "ms", {"paceline": [10, 6, 1.4], "bare": [10, 5, 1]})
    table.at_most(limit, "bare")
    assert report.section([table]).endswith(
        f"- {result}: at most {limit} times the time of bare. It is 1.20 (1.000 to 1.40)."
    )


@pytest.mark.parametrize("seconds, rounds", [(1000, 12), (0, FEWEST)])
def test_the_fastest_peer_goes_on_until_the_rounds_or_the_time_are_used_up(
    seconds, rounds, monkeypatch
):
    monkeypatch.setattr("benchmarks.timing.gc", Mock())  # it would unfreeze the suite's objects
    contenders = {"paceline": lambda: 2.0, "slow": lambda: 3.0, "fast": lambda: 1.0}
    samples = in_turns(contenders, 12, 10, keep=["paceline"], seconds=seconds)
    assert samples == {"paceline": [20] * rounds, "slow": [30] * HEATS, "fast": [10] * rounds}
