"""The stored results as a page of the docs, its chart, and the README's table."""

import re
from collections import Counter, defaultdict
from itertools import groupby

from benchmarks import GPU, NAMES
from benchmarks.timing import HEATS, Estimate, figure

START, END = "<!-- measured: written by `make bench` -->", "<!-- end of measured -->"
INTRODUCTION = f"""# Benchmarks

`make bench` installs the peers in an environment of their own, stores every round in
`benchmarks/results.json`, and writes this page, its chart and the README's table from that file.
`make bench ONLY="loops ranks"` measures only those again, and `ONLY=--quick` tries all the code and
keeps nothing. It reads Fashion-MNIST from `FASHION=` (by default, where Debian's
`dataset-fashion-mnist` puts it).

Contenders take turns, timed by the wall clock, with torch on one thread. Where they are many, the
slower peers stop after {HEATS} rounds. A figure is the median of the rounds, and lower is better. A
ratio (x) is to the first row, and is the median of the ratios within each round. In brackets is the
median's 95% interval, or under six rounds the range. A target is judged by the median, and is
"within noise" if it lies inside that interval. Another machine may give other ratios."""
TARGETS = "| Target | Measured | Result |\n|---|--:|---|"
NO_GPU = f"""## A step on a GPU

This benchmark has not run on this code, and nothing on this page used a GPU. It is
`python -m benchmarks gpu`, which needs no peers.

{TARGETS}
| paceline takes at most 1.05 times as long as the bare updates | | **Not measured** |"""


def write(results, root):
    from benchmarks.chart import draw  # here, so that storing and testing need no matplotlib

    readme = root / "README.md"
    readme.write_text(with_headlines(readme.read_text("utf-8"), results), "utf-8")
    (root / "docs/benchmarks.md").write_text(page(results), "utf-8")
    draw(headlines(results), root / "docs/benchmarks.png")


def tables_of(results):
    return [table for result in results.values() for table in result.tables]


def headlines(results):
    """The README's rows: the work, paceline's cost, the fastest peer, and the speed-up."""
    rows = []
    for table in tables_of(results):
        if table.headline:
            cost, peer = f"{figure(table.cost('paceline'))} {table.unit}", table.best_peer()
            rows.append((table.headline, cost, peer, table.ratio(peer, "paceline")))
    return rows


def with_headlines(readme, results):
    before, start, rest = readme.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"the README needs the lines {START} and {END}, around its table")
    machines = " and ".join(dict.fromkeys(result.machine for result in results.values()))
    lines = [
        f"Measured on {machines}, against the fastest peer in each comparison. Above 1, paceline",
        "is faster; in brackets is a 95% interval. [The benchmarks](docs/benchmarks.md) have the",
        "methods, the other peers and the targets that were missed.",
        "",
        "| Work | paceline | Fastest peer | paceline's speed, times that peer's |",
        "|---|--:|---|--:|",
        *(row(*cells) for cells in headlines(results)),
    ]
    return "\n".join([before + START, "", *lines, "", END + after])


def page(results):
    tables = tables_of(results)
    chart = "![paceline's speed against the fastest peer in each comparison](benchmarks.png)"
    parts = [INTRODUCTION, *setups(results), chart, summary(tables), *sections(tables)]
    return "\n\n".join(parts + [NO_GPU] * (GPU not in results)) + "\n"


def setups(results):
    groups = defaultdict(dict)
    for name, result in results.items():
        groups[result.machine][name] = result
    for machine, group in groups.items():
        names = f" ({', '.join(group)})" * (len(groups) > 1)
        dates = " and ".join(sorted({result.date for result in group.values()}))
        versions = dict.fromkeys(each for result in group.values() for each in result.versions)
        yield f"Measured{names} on {dates}, on {machine}, with {', '.join(versions)}."
    if missing := [name for name in NAMES if name not in results]:
        yield f"**Not measured:** {', '.join(missing)}."


def summary(tables):
    """How many targets are met, with links to the others."""
    met = [target.met for table in tables for target in table.targets]
    missed = Counter(table.title for table in tables for t in table.targets if not t.met)
    lines = [f"Of {len(met)} targets, {sum(met)} are met and {missed.total()} missed.", ""]
    for title, count in missed.items():
        anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        lines.append(f"- [{title}](#{anchor}): {count} missed")
    return "\n".join(lines).rstrip()


def sections(tables):
    return [section(list(cases)) for _, cases in groupby(tables, lambda table: table.title)]


def section(cases):
    heads = [f"{table.case} ({table.unit})" if table.case else table.unit for table in cases]
    lines = [f"## {cases[0].title}", "", cases[0].method, ""]
    lines += [row("", *heads), "|---|" + "--:|" * len(cases)]
    for name in dict.fromkeys(name for table in cases for name in table.samples):
        lines.append(row(name, *(cell(table, name) for table in cases)))
    lines.append(row("*rounds*", *map(rounds, cases)))
    targets = [verdict(target, table.case) for table in cases for target in table.targets]
    return "\n".join(lines + ["", TARGETS, *targets] * bool(targets))


def rounds(table):
    counts = [len(costs) for costs in table.samples.values()]
    return " or ".join(map(str, sorted(set(counts), reverse=True)))


def verdict(target, case):
    result = ("Met" if target.met else "**Missed**") + ", within noise" * target.unsure
    return row(f"{case}: " * bool(case) + target.wanted, target.measured, result)


def cell(table, name):
    costs, first = table.samples.get(name), next(iter(table.samples))
    if costs is None:
        return ""
    if name == first or len(costs) == 1:
        return Estimate.of(costs)
    return f"{figure(table.cost(name))}, x {table.ratio(name, first)}"


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"
