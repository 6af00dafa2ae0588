"""How long a run of a million steps takes to open in the browser, and whether its spikes show."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

from benchmarks.timing import Table, Target
from paceline import Plan, Run

SPIKES = (0.123457, 0.500001, 0.876543)  # as shares of the run

SERVE = "import sys; from paceline.dashboard.server import serve; serve(sys.argv[1], port=0)"
DRAWN = """charts => new Promise(done => {
  const look = () => document.querySelectorAll(".chart canvas").length === charts
    ? requestAnimationFrame(() => setTimeout(done))
    : setTimeout(look, 10);
  look();
})"""
# Whether the line is in the top quarter of the loss chart, within 3 pixels of each share.
PEAKS = """shares => {
  const chart = document.querySelector('[aria-label="loss"]');
  const canvas = chart.querySelector("canvas");
  const [all, plot] = [canvas, chart.querySelector(".u-over")].map(n => n.getBoundingClientRect());
  return shares.map(share => {
    const [x, y] = [plot.left - all.left + share * plot.width, plot.top - all.top];
    const { data } = canvas.getContext("2d").getImageData(x - 3, y, 7, plot.height / 4);
    return data.some((red, i) => i % 4 === 0 && data[i + 3] > 100 && data[i + 2] - red > 100);
  });
}"""


def write_run(folder: Path, steps: int = 1_000_000) -> None:
    """Log what `fit` does: a loss and a rate at every step, and a validation now and then."""
    noise = np.random.default_rng(0).random(steps)
    losses = 2 * np.exp(-5 * np.arange(steps) / steps) + 0.3 * noise
    losses[[int(share * steps) for share in SPIKES]] = 9.0
    plan = Plan((np.arange(steps // 10),), batch_size=1, epochs=10)
    with Run(folder, plan, {}, progress=False) as run:
        for step in run:
            loss = float(losses[step.index])
            run.log(loss=loss, lr=0.1 * (1 - step.index / steps) ** 2)
            if step.index % 1000 == 999:
                run.log(val_loss=loss + 0.1)


def open_once(browser: Browser, folder: Path) -> tuple[float, float, int]:
    """Milliseconds for the server to print its link and to open it, and the spikes seen."""
    page = browser.new_page(viewport={"width": 1440, "height": 900}, color_scheme="light")
    launched = time.perf_counter()
    command = [sys.executable, "-c", SERVE, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, page:
        try:
            assert server.stdout is not None
            link = server.stdout.readline().split()[-1]
            start = time.perf_counter()
            page.goto(link, wait_until="commit")
            page.evaluate(DRAWN, 3)
            seconds = time.perf_counter() - start
            *spikes, where_none_is = page.evaluate(PEAKS, [*SPIKES, 0.3])
            assert not where_none_is, "the search for spikes finds them anywhere"
            return 1e3 * (start - launched), 1e3 * seconds, sum(spikes)
        finally:
            server.terminate()


def measure(data):
    chromium = os.environ.get("PACELINE_BROWSER") or shutil.which("chromium")
    if chromium is None:
        sys.exit("there is no chromium on PATH; install it, or set PACELINE_BROWSER to its path")
    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        folder = Path(temporary, "long")
        write_run(folder)
        browser = playwright.chromium.launch(executable_path=chromium)
        starts, opens, spikes = zip(*(open_once(browser, folder) for _ in range(5)), strict=True)
        shutil.rmtree(folder / "columns")
        uncached = [open_once(browser, folder)[1] for _ in range(5)]
    table = Table(
        "Opening a million steps in the browser",
        "Two metrics at every step. Each trial has a new server process, and a new page in a "
        "running Chromium. The link is followed as soon as it is printed, and timed until the "
        "frame after all charts are drawn. Three spikes, each one step wide, are looked for in the "
        "pixels.",
        "ms",
        {
            "paceline": list(opens),
            "with the folder's `columns/` deleted": uncached,
            "the server's start, before the link": list(starts),
        },
    )
    table.under(2000)
    seen = f"{min(spikes)} of {len(SPIKES)} in the worst trial"
    table.targets.append(Target("every spike is visible", seen, min(spikes) == len(SPIKES)))
    yield table
