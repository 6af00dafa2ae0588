// A chart for each metric, and the toolbar that they share.

import { Chart } from "./chart.js";
import { byId, write } from "./dom.js";
import { change, onChange, view, zoomTo } from "./view.js";
import { count, plural } from "./words.js";

const WINDOWS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 20000];
const FEW = 6; // charts that need no filter
const [grid, slider, filter] = ["charts", "smooth", "filter"].map(byId);
const { first, last } = byId("zoom").elements;
const charts = new Map();
let drawn = []; // the names of the runs in them

/** In device pixels, and in coarse steps, so that resizing does not ask for new curves. */
export function chartWidth() {
  const pixels = Math.min(grid.clientWidth, 1000) * Math.min(devicePixelRatio, 2);
  return Math.max(Math.ceil(pixels / 250) * 250, 250);
}

/** Fade the charts while they are still those of other runs. */
export function expectRuns(runs) {
  grid.ariaBusy = String(runs.some((run) => !drawn.includes(run.name)));
}

export function showCharts(runs, steps) {
  drawn = runs.map((run) => run.name);
  expectRuns(runs);
  const names = new Set(runs.flatMap((run) => run.curves.map((curve) => curve.name)));
  for (const [name, chart] of charts) {
    if (names.has(name)) continue;
    chart.remove();
    charts.delete(name);
  }
  for (const name of names) if (!charts.has(name)) charts.set(name, new Chart(name, grid));
  applyFilter();
  for (const chart of charts.values()) chart.show(runs, steps);

  byId("unzoom").disabled = !view.zoom;
  [first, last].forEach((input, side) => {
    input.placeholder = count(steps[side]);
    if (input !== document.activeElement) input.value = view.zoom?.[side] ?? "";
  });
}

function applyFilter() {
  filter.hidden = charts.size <= FEW && !filter.value;
  const matches = (name) => name.toLowerCase().includes(filter.value.toLowerCase());
  for (const [name, chart] of charts) chart.node.hidden = !matches(name);
  byId("no-charts").hidden = [...charts.keys()].some(matches);
  const nothing = "Nothing has been logged yet. Each name given to run.log() gets a chart.";
  write(byId("no-charts"), charts.size ? "No metric has that in its name." : nothing);
}

function showSmoothing() {
  slider.value = WINDOWS.findLastIndex((steps) => steps <= view.smooth);
  write(byId("smooth-steps"), view.smooth > 1 ? plural(view.smooth, "step") : "off");
}

slider.max = WINDOWS.length - 1;
slider.oninput = () => change({ smooth: WINDOWS[slider.value] });
first.onchange = last.onchange = () => {
  if (!first.value && !last.value) return change({ zoom: null });
  zoomTo(Number(first.value), Number(last.value || last.placeholder.replaceAll(",", "")));
};
byId("zoom").onsubmit = (event) => event.preventDefault();
byId("unzoom").onclick = () => change({ zoom: null });
filter.oninput = applyFilter;
onChange(showSmoothing);
showSmoothing();
write(byId("no-charts"), "Reading the metrics…");
