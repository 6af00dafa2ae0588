"""The stored results: for each benchmark, its tables and where they were measured."""

import json
import os
import platform
import re
import sys
from dataclasses import asdict, dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path

from benchmarks import GPU, NAMES
from benchmarks.timing import Table, Target

FILE = "benchmarks/results.json"
_PACKAGES = ["torch", "numpy", "lightning", "accelerate", "transformers"]
_PACKAGES += ["torchdata", "grain", "webdataset", "datasets", "litdata"]


@dataclass
class Result:
    date: str
    machine: str
    versions: list[str]
    tables: list[Table]


def load(path):
    """The results by name, in the order of the page."""
    stored = json.loads(path.read_text("utf-8"))
    return {name: _result(**stored[name]) for name in [*NAMES, GPU] if name in stored}


def store(path, name, tables):
    """Replace the results of one benchmark, which has just run in this process."""
    used = [package for package in _PACKAGES if package in sys.modules]
    versions = [f"{each} {version(each)}" for each in used]
    versions.insert(0, f"Python {platform.python_version()}")
    result = asdict(Result(str(date.today()), _machine(), versions, tables))
    stored = json.loads(path.read_text("utf-8")) if path.exists() else {}
    # A target may hold NumPy's bool. Each list of samples goes on one line, for a short diff.
    text = json.dumps(stored | {name: result}, indent=1, default=lambda scalar: scalar.item())
    text = re.sub(r"\[\n[-+.\de,\s]+\]", lambda found: _one_line(found[0]), text)
    draft = path.with_suffix(".tmp")
    draft.write_text(text + "\n", "utf-8")
    draft.replace(path)


def _one_line(samples):
    return json.dumps([float(f"{sample:.6g}") for sample in json.loads(samples)])


def _result(tables, **fields):
    tables = [
        Table(**each | {"targets": [Target(**t) for t in each["targets"]]}) for each in tables
    ]
    return Result(tables=tables, **fields)


def _machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} cores ({processor[1] if processor else platform.machine()})"
