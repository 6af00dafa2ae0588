"""docs/recipes.md, as it is written."""

import csv
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from PIL import Image
from sklearn.datasets import load_breast_cancer, load_digits
from support import TESTS
from support.docs import blocks, commands
from traitlets.config import Config

PAGE = TESTS.parent / "docs/recipes.md"
CODE, CONFIGS, SHELL = (blocks(PAGE, language) for language in ("python", "yaml", "sh"))


def follow(cli, number, name, predictions):
    """Save a recipe's two files and run its commands. Return the rows of its predictions."""
    Path(f"{name}.py").write_text(CODE[number])
    Path(f"{name}.yaml").write_text(CONFIGS[number])
    for command in commands(SHELL[number]):
        result = cli(*command)
        assert result.status == 0, result.err
    sys.modules.pop(name)
    return list(csv.DictReader(Path(predictions).read_text().splitlines()))


def test_a_folder_of_images_is_learnt_and_its_predictions_have_names(cli):
    digits = load_digits(n_class=2)
    for index, (pixels, label) in enumerate(zip(digits.images[:100], digits.target, strict=False)):
        (folder := Path("photos", ["zero", "one"][label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(15 * pixels)).save(folder / f"{index}.{['png', 'JPG'][index % 2]}")
    Path("photos/one/._1.png").write_text("what macOS leaves behind")
    rows = follow(cli, 0, "images", "photos.csv")
    assert len(rows) == 20 and rows == sorted(rows, key=lambda row: int(row["index"]))
    assert all(
        Path(r["name"]).parent.name == r["target_name"] == r["prediction_name"] for r in rows
    )


def test_a_spreadsheet_is_split_by_patient_and_its_wrong_labels_are_found(cli):
    cancer, wrong = load_breast_cancer(as_frame=True), range(7, 569, 56)
    labels = cancer.target.to_numpy() ^ cancer.target.index.isin(wrong)
    names = np.array(["Malignant", "benign "])[labels]
    table = cancer.data.assign(Patient=[f"P{n // 3}" for n in range(569)], Diagnosis=names)
    text = table.to_csv(sep=";", index=False) + ";" * 31 + "\n"
    Path("visits.csv").write_text(text, "utf-8-sig", newline="\r\n")
    rows = follow(cli, 1, "visits", "out-of-fold.csv")
    assert [row["target_name"] for row in rows] == [name.strip().lower() for name in names]
    assert len({(int(row["index"]) // 3, row["data.fold"]) for row in rows}) == 190
    right = [row["prediction"] == row["target"] for row in rows]
    assert np.mean(right) > 0.92

    exec(CODE[2], found := {})
    assert len(set(found["suspects"]["index"]) & set(wrong)) >= 9  # of 11


INTERRUPT = """
import os, signal
log = Run.log

def interrupt(run, **values):
    log(run, **values)
    if run.next_step == 30:
        Run.log = log
        os.kill(os.getpid(), signal.SIGINT)

Run.log = interrupt
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs signals and Unix sockets")
def test_a_notebook_shows_its_run_and_an_interrupted_cell_resumes():
    setup, train = CODE[3:]
    unbroken = train.replace('"runs/notebook"', "None")
    same = "assert model.weight.equal(resumed) and run.history()[-1]['loss'] < 0.5"
    sources = [setup, INTERRUPT, train, train, train, "resumed = model.weight", unbroken, same]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    plan, _, interrupted, resumed, again, *_ = notebook.cells
    interrupted.metadata["tags"] = ["raises-exception"]
    NotebookClient(notebook, config=Config(KernelManager={"transport": "ipc"})).execute()

    assert "<table" in plan.outputs[-1].data["text/html"]
    assert interrupted.outputs[-1].ename == "KeyboardInterrupt"
    assert "resuming at step 31" in str(resumed.outputs)
    assert all("<svg" in cell.outputs[-1].data["text/html"] for cell in (resumed, again))
