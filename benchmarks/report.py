"""The stored results as a page of the docs, and as the README's table."""

from collections import defaultdict
from itertools import groupby

from benchmarks import GPU, NAMES
from benchmarks.timing import figure

START, END = "<!-- measured: written by `make bench` -->", "<!-- end of measured -->"
INTRODUCTION = """# Benchmarks

`make bench` installs the peers, measures everything, and writes this page and the README's table
from the rounds that it stores in `benchmarks/results.json`. `make bench ONLY="steps job"` measures
only those modules of `benchmarks/` again. It reads Fashion-MNIST from `FASHION=` (by default, where
Debian's `dataset-fashion-mnist` puts it).

Contenders take turns, with torch on one thread. A cost is the median of the rounds by the wall
clock, and lower is better. A ratio is the median of the ratios within each round. In brackets is
its 95% interval, or under six rounds the range; a result is "within noise" if the target lies
inside. Another machine may give other ratios."""
NO_GPU = "A GPU step from main memory", "at most 1.05 times the time of the bare updates", ""
NOT_RUN = f"""## {NO_GPU[0]}

**Not run:** nothing on this page used a GPU. The target is {NO_GPU[1]},
and `make bench ONLY=gpu` measures it."""


def write(results, root):
    readme = root / "README.md"
    readme.write_text(with_headlines(readme.read_text("utf-8"), results), "utf-8")
    (root / "docs/benchmarks.md").write_text(page(results), "utf-8")


def tables_of(results):
    return [table for result in results.values() for table in result.tables]


def with_headlines(readme, results):
    """The README, with the first target of each table that has a headline."""
    before, start, rest = readme.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"the README needs the lines {START} and {END}, around its table")
    machines = " and ".join(dict.fromkeys(result.machine for result in results.values()))
    rows = [headline(t) for t in tables_of(results) if t.headline]
    lines = [
        f"Measured on {machines}. In brackets is the spread over the rounds.",
        "[The benchmarks](docs/benchmarks.md) have the methods and the other peers.",
        "",
        targets(rows + [(*NO_GPU, "**Not run**")] * (GPU not in results)),
    ]
    return "\n".join([before + START, "", *lines, "", END + after])


def page(results):
    parts = [INTRODUCTION, *setups(results), *sections(tables_of(results))]
    return "\n\n".join(parts + [NOT_RUN] * (GPU not in results)) + "\n"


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


def sections(tables):
    return [section(list(cases)) for _, cases in groupby(tables, lambda table: table.title)]


def section(cases):
    """The tables of one title: a row of costs for each, and then their targets."""
    names = list(dict.fromkeys(name for each in cases for name in each.samples))
    rows = []
    for each in cases:
        costs = (figure(each.cost(name)) if name in each.samples else "" for name in names)
        rows.append((f"{each.case} ({each.unit})" if each.case else each.unit, *costs))
        rows += [(fact, *(own.get(n, "") for n in names)) for fact, own in each.facts.items()]
    verdicts = [
        f"- {result(t)}: {f'{each.case}, ' * bool(each.case)}{t.wanted}. It is {t.measured}."
        for each in cases
        for t in each.targets
    ]
    parts = f"## {cases[0].title}", cases[0].method, grid(["", *names], rows), "\n".join(verdicts)
    return "\n\n".join(filter(None, parts))


def result(target):
    return ("Met" if target.met else "**Missed**") + ", within noise" * target.unsure


def headline(table):
    """The first target or, if there is none, the cost beside the best peer's."""
    if not table.targets:
        ours, theirs = (figure(table.cost(name)) for name in ("paceline", table.best_peer()))
        measured = f"{ours} {table.unit}, and {theirs} in {table.best_peer()}"
        return table.headline, "none", measured, ""
    first = table.targets[0]
    facts = (
        f"; {fact}: {', '.join(f'{name} {words}' for name, words in own.items())}"
        for fact, own in table.facts.items()
    )
    return table.headline, first.wanted, first.measured + "".join(facts), result(first)


def targets(rows):
    return grid(["Work", "Target", "Measured", "Result"], rows)


def grid(heads, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])
