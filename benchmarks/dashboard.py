"""How long a run of a million steps takes to open in the browser, and whether its spikes show.

A real Run writes the folder. Each trial then starts a new server process, which has read nothing
of the run, and a new page with an empty cache in a Chromium that is already running. Timed: from
navigating to the printed link until the frame after every chart is drawn. The files are in the
operating system's cache. Each spike is one step wide, and is looked for in the canvas's pixels.
Writing the run takes a minute or more.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

from paceline import Plan, Run

TARGET = 2.0  # seconds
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


def write_run(folder: Path, steps: int, extra: int) -> None:
    """Log what `fit` does: a loss and a rate at every step, and a validation now and then."""
    noise = np.random.default_rng(0).random(steps)
    losses = 2 * np.exp(-5 * np.arange(steps) / steps) + 0.3 * noise
    losses[[int(share * steps) for share in SPIKES]] = 9.0
    plan = Plan((np.arange(steps // 10),), batch_size=1, epochs=10)
    with Run(folder, plan, {}, progress=False) as run:
        for step in run:
            loss = float(losses[step.index])
            run.log(loss=loss, lr=0.1 * (1 - step.index / steps) ** 2)
            run.log(**{f"extra_{number}": loss / (number + 3) for number in range(extra)})
            if step.index % 1000 == 999:
                run.log(val_loss=loss + 0.1)


def open_once(browser: Browser, folder: Path, charts: int) -> tuple[float, float, int]:
    """Seconds for the server to print its link, seconds to open it, and the spikes seen."""
    page = browser.new_page(viewport={"width": 1440, "height": 900}, color_scheme="light")
    launched = time.perf_counter()
    command = [sys.executable, "-c", SERVE, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, page:
        try:
            assert server.stdout is not None
            link = server.stdout.readline().split()[-1]
            start = time.perf_counter()
            page.goto(link, wait_until="commit")
            page.evaluate(DRAWN, charts)
            seconds = time.perf_counter() - start
            *spikes, where_none_is = page.evaluate(PEAKS, [*SPIKES, 0.3])
            assert not where_none_is, "the search for spikes finds them anywhere"
            return start - launched, seconds, sum(spikes)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--extra", type=int, default=0, help="more metrics at every step")
    parser.add_argument("--trials", type=int, default=5)
    options = parser.parse_args()
    chromium = os.environ.get("PACELINE_BROWSER") or shutil.which("chromium")
    if chromium is None:
        sys.exit("there is no chromium on PATH; install it, or set PACELINE_BROWSER to its path")

    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        folder = Path(temporary, "long")
        write_run(folder, options.steps, options.extra)
        size = (folder / "metrics.jsonl").stat().st_size
        browser = playwright.chromium.launch(executable_path=chromium)
        trials = [open_once(browser, folder, 3 + options.extra) for _ in range(options.trials)]

    starts, opens, spikes = zip(*trials, strict=True)
    median = statistics.median(opens)
    met = median < TARGET and min(spikes) == len(SPIKES)
    print(f"{options.steps:,} steps, {2 + options.extra} metrics at each: {size / 1e6:.0f} MB")
    print(f"link to charts, cold server: median {median:.2f} s", end=" ")
    print(f"({min(opens):.2f} to {max(opens):.2f} in {options.trials} trials)")
    print(f"not included, the server's start up to its link: {statistics.median(starts):.2f} s")
    print(f"spikes visible in every trial: {min(spikes)} of {len(SPIKES)}")
    print(f"target of {TARGET:g} s with all spikes: {'met' if met else 'MISSED'}")


if __name__ == "__main__":
    main()
