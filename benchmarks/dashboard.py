"""How long a run of a million steps, and a sweep of 200 runs, take to open in the browser."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.timing import Table, Target, sized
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
RANKED = """runs => new Promise(done => {
  const look = () => document.querySelectorAll("td.best:not(:empty)").length === runs
    ? requestAnimationFrame(() => setTimeout(done))
    : setTimeout(look, 10);
  look();
})"""
IDLE = 5  # seconds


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


def write_sweep(folder: Path, runs: int, steps: int = 1000) -> None:
    plan = Plan((np.arange(steps // 10),), batch_size=1, epochs=10)
    for number in range(runs):
        random = np.random.default_rng(number)
        config = {"lr": 10 ** random.uniform(-4, -1), "width": 2 ** (5 + number % 4), "depth": 3}
        losses = np.exp(-np.arange(steps) * config["lr"]) + 0.1 * random.random(steps)
        with Run(folder / f"trial-{number}", plan, {}, config=config, progress=False) as run:
            for step in run:
                run.log(loss=float(losses[step.index]), lr=config["lr"])
                if step.ends_epoch:
                    run.log(val_loss=float(losses[step.index]) + 0.1)


@contextmanager
def served(browser: Browser, folder: Path) -> Iterator[tuple[Page, str, float]]:
    """A new page, the link of a new server, and the milliseconds that took to print it."""
    page = browser.new_page(viewport={"width": 1440, "height": 900}, color_scheme="light")
    launched = time.perf_counter()
    command = [sys.executable, "-c", SERVE, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, page:
        try:
            assert server.stdout is not None
            yield page, server.stdout.readline().split()[-1], since(launched)
        finally:
            server.terminate()


def since(start: float) -> float:
    return 1e3 * (time.perf_counter() - start)


def open_run(browser: Browser, folder: Path) -> tuple[float, float, int]:
    """Milliseconds for the server to print its link and to open it, and the spikes seen."""
    with served(browser, folder) as (page, link, launch):
        start = time.perf_counter()
        page.goto(link, wait_until="commit")
        page.evaluate(DRAWN, 3)
        opening = since(start)
        *spikes, where_none_is = page.evaluate(PEAKS, [*SPIKES, 0.3])
        assert not where_none_is, "the search for spikes finds them anywhere"
        return launch, opening, sum(spikes)


def open_sweep(browser: Browser, folder: Path, runs: int) -> tuple[float, float, int]:
    """Milliseconds to rank the runs and to draw them all, and the requests of the idle page."""
    with served(browser, folder) as (page, link, _):
        start = time.perf_counter()
        page.goto(link, wait_until="commit")
        page.evaluate(RANKED, runs)
        ranking, start = since(start), time.perf_counter()
        page.evaluate("document.getElementById('tick-all').click()")
        page.evaluate(DRAWN, 3)
        drawing, requests = since(start), []
        page.on("request", lambda request: requests.append(request))
        page.wait_for_timeout(1e3 * sized(IDLE, 0))
        return ranking, drawing, len(requests)


def long_run(browser: Browser, folder: Path) -> Table:
    write_run(folder)
    starts, opens, spikes = zip(*(open_run(browser, folder) for _ in range(5)), strict=True)
    shutil.rmtree(folder / "columns")
    uncached = [open_run(browser, folder)[1] for _ in range(5)]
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
    return table


def sweep(browser: Browser, folder: Path) -> Table:
    write_sweep(folder, runs := sized(200, 10))
    trials = [open_sweep(browser, folder, runs) for _ in range(sized(7, 1))]
    rankings, drawings, requests = zip(*trials, strict=True)
    table = Table(
        "Opening 200 runs in the browser",
        "Finished runs of 1,000 steps, each with a config, two metrics at every step and a third "
        "in each epoch. Each trial has a new server process, and a new page in a running Chromium. "
        "It is timed from following the link until the frame after the table has every run's best "
        "value. Then all runs are ticked, and then the page is left alone.",
        "ms",
        {"paceline": list(rankings), "then drawing all of them, in three charts": list(drawings)},
    )
    table.under(2000)
    asked = f"{max(requests)} in the worst trial"
    wanted = f"an idle page makes at most 3 requests in {IDLE} s"
    table.targets.append(Target(wanted, asked, max(requests) <= 3))
    return table


def measure(data):
    chromium = os.environ.get("PACELINE_BROWSER") or shutil.which("chromium")
    if chromium is None:
        sys.exit("there is no chromium on PATH; install it, or set PACELINE_BROWSER to its path")
    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield long_run(browser, Path(temporary, "long"))
        yield sweep(browser, Path(temporary, "sweep"))
