"""The stored results as a page of the docs, its chart, and the README's table."""

import re
from collections import Counter, defaultdict
from itertools import groupby

from benchmarks import GPU, NAMES
from benchmarks.timing import HEATS, Estimate, figure

START, END = "<!-- measured: written by `make bench` -->", "<!-- end of measured -->"
VERDICTS = {  # by whether the median meets the target, and whether the interval straddles it
    (True, False): "Met",
    (True, True): "Too close to call, met by the median",
    (False, True): "Too close to call, **missed** by the median",
    (False, False): "**Missed**",
}
INTRODUCTION = f"""# Benchmarks

`make bench` installs the peers in an environment of their own, stores every round in
`benchmarks/results.json`, and writes this page and the README's table from that file.
`make bench ONLY="loops ranks"` measures only those again. It reads Fashion-MNIST from `FASHION=`
(by default, where Debian's `dataset-fashion-mnist` puts it).

Contenders take turns, timed by the wall clock, with torch on one thread. Where they are many, only
the closest go on after {HEATS} rounds. A figure is the median of the rounds. A ratio (x) is to the
first row, and is the median of the ratios within each round. In brackets is the median's 95%
interval, or under six rounds the range. A target inside that interval is too close to call.
The intervals cover this machine's noise, and not what another machine would give."""
NO_GPU = """## A step on a GPU

**This has not been run**, and nothing on this page used a GPU. `python -m benchmarks gpu` measures
it. The target for a step from arrays in main memory is at most 1.05 times the bare updates."""


def write(results, root):
    from benchmarks.chart import draw  # here, so that storing and testing need no matplotlib

    readme = root / "README.md"
    readme.write_text(with_headlines(readme.read_text("utf-8"), results), "utf-8")
    (root / "docs/benchmarks.md").write_text(page(results), "utf-8")
    draw([t for t in tables_of(results) if t.headline], root / "docs/benchmarks.png")


def tables_of(results):
    return [table for result in results.values() for table in result.tables]


def with_headlines(readme, results):
    before, start, rest = readme.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"the README needs the lines {START} and {END}, around its table")
    headlined = {name: r for name, r in results.items() if any(t.headline for t in r.tables)}
    machines = " and ".join(dict.fromkeys(result.machine for result in headlined.values()))
    lines = [
        f"On {machines}, against the fastest peer in each comparison. Above 1, paceline",
        "is faster; in brackets is a 95% interval. [The benchmarks](docs/benchmarks.md) have the",
        "methods, the other peers and the targets that were missed.",
        "",
        "| Work | paceline | Fastest peer | paceline's speed, times that peer's |",
        "|---|--:|---|--:|",
    ]
    for table in tables_of(headlined):
        if table.headline:
            peer = table.best_peer()
            cost = f"{figure(table.cost('paceline'))} {table.unit}"
            lines.append(row(table.headline, cost, peer, table.ratio(peer, "paceline")))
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
    """How many targets hold, with links to the others."""
    counts, titles = Counter(), defaultdict(dict)
    for table in tables:
        for target in table.targets:
            kind = "too close to call" if target.unsure else "met" if target.met else "missed"
            counts[kind] += 1
            anchor = re.sub(r"[^\w -]", "", table.title).lower().replace(" ", "-")
            titles[kind][table.title] = f"[{table.title}](#{anchor})"
    lines = [f"Of {counts.total()} targets, {counts['met']} are met.", ""]
    for kind in ("missed", "too close to call"):
        if counts[kind]:
            lines.append(f"- {counts[kind]} {kind}, in: {'; '.join(titles[kind].values())}")
    return "\n".join(lines).rstrip()


def sections(tables):
    return [section(list(cases)) for _, cases in groupby(tables, lambda table: table.title)]


def section(cases):
    heads = [f"{table.case} ({table.unit})" if table.case else table.unit for table in cases]
    lines = [f"## {cases[0].title}", "", cases[0].method, ""]
    lines += [row("", *heads), "|---|" + "--:|" * len(cases)]
    for name in dict.fromkeys(name for table in cases for name in table.samples):
        lines.append(row(name, *(cell(table, name) for table in cases)))
    lines.append("")
    for table in cases:
        for target in table.targets:
            case = f" ({table.case})" * bool(table.case)
            verdict = VERDICTS[target.met, target.unsure]
            lines.append(f"- {verdict}{case}: {target.wanted}: {target.measured}")
    return "\n".join(lines).rstrip()


def cell(table, name):
    costs, first = table.samples.get(name), next(iter(table.samples))
    if costs is None:
        return ""
    if name == first or len(costs) == 1:
        return Estimate.of(costs)
    return f"{figure(table.cost(name))}, x {table.ratio(name, first)}"


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"
