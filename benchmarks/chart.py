"""paceline's speed against the fastest peer, for each headline."""

from matplotlib.figure import Figure

from benchmarks.timing import figure

FASTER, SLOWER, UNSURE = "#2563eb", "#c2410c", "#6b7280"


def draw(headlines, path):
    chart = Figure(figsize=(10, 1 + 0.48 * len(headlines)), layout="constrained")
    axes, labels = chart.subplots(), []
    for place, (work, _, peer, (ratio, low, high)) in enumerate(headlines):
        colour = FASTER if low > 1 else SLOWER if high < 1 else UNSURE
        axes.plot([low, high], [place, place], color=colour, linewidth=2)
        axes.plot(ratio, place, "o", color=colour)
        axes.annotate(figure(ratio), (high, place), (7, -3), textcoords="offset points")
        labels.append(f"{work}\nagainst {peer}".replace("`", ""))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.12)
    axes.set_xlabel("paceline's speed, times the fastest peer's (95% interval)")
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    # The file says what it shows, so that a test can tell when it is out of date.
    chart.savefig(path, dpi=110, metadata={"Description": repr(headlines)})
