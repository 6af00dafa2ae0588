"""The tables as a page of the docs, and a chart."""

import multiprocessing
import os
import platform
import re
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from matplotlib.figure import Figure

_PACKAGES = ["torch", "numpy", "lightning", "pytorch-ignite", "transformers"]
_PACKAGES += ["tensordict", "torchdata", "grain", "spdl", "webdataset", "datasets", "litdata"]


def measured(name, data):
    """Run one benchmark, and print its tables as they come."""
    multiprocessing.set_start_method("fork", force=True)
    tables = []
    for table in import_module(f"benchmarks.{name}").measure(data):
        print(section(table), end="\n\n", flush=True)
        tables.append(table)
    return tables


def section(table):
    first = next(iter(table.samples))
    lines = [f"## {table.title}", "", table.method, ""]
    lines += [f"| | {table.unit} | range | times the first |", "|---|--:|--:|--:|"]
    for name, costs in table.samples.items():
        spread = f"{figure(min(costs))} to {figure(max(costs))}" if len(costs) > 1 else ""
        ratio = table.ratio(name, first)
        lines.append(f"| {name} | {figure(table.cost(name))} | {spread} | {ratio:.2f} |")
    lines += [""] * bool(table.targets)
    for target in table.targets:
        verdict = "Met" if target.met else "**Missed**"
        lines.append(f"- {verdict}: {target.wanted} ({target.measured})")
    return "\n".join(lines)


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def write(tables, docs):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    missed = [table.title for table in tables if not all(target.met for target in table.targets)]
    head = f"""# Benchmarks

`make bench` writes this page. It installs the peers in an environment of their own, and reads
Fashion-MNIST from `FASHION=` (by default, where Debian's `dataset-fashion-mnist` puts it).

Contenders take turns, after a round to warm up. A figure is the median of the rounds, and a ratio
is the median of the ratios within each round. Lower is better. Nothing here uses a GPU; for
that, see [devices](ranks.md#devices).

Measured on {os.cpu_count()} shared cores ({processor[1] if processor else platform.machine()}), \
with Python {platform.python_version()}, {versions}.

Targets missed: {"; ".join(missed) or "none"}.

![Time taken by paceline and its peers](benchmarks.png)"""
    (docs / "benchmarks.md").write_text("\n\n".join([head, *map(section, tables)]) + "\n", "utf-8")
    draw([table for table in tables if table.charted], docs / "benchmarks.png")


def draw(charted, path):
    chart = Figure(figsize=(12, 6), layout="constrained")
    for axes, table in zip(chart.subplots(2, 2).flat, charted, strict=True):
        names = sorted(table.samples, key=table.cost, reverse=True)
        costs = [table.cost(name) for name in names]
        colours = ["#2563eb" if name == "paceline" else "#b6bcc6" for name in names]
        axes.bar_label(axes.barh(names, costs, color=colours), map(figure, costs), padding=3)
        axes.set_title(f"{table.title}\n{table.unit}", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.12 * max(costs)))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    chart.savefig(path, dpi=110)
