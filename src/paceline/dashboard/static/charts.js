// A chart for each metric of the runs that are drawn, and the toolbar that they share.

import { get } from "./api.js";
import { Chart, FEW } from "./chart.js";
import { announce, byId, keep, preset, write } from "./dom.js";
import { showFields, showRange, wanted } from "./range.js";
import { showWindow } from "./timeline.js";
import { change, onChange, view } from "./view.js";
import { count, plural } from "./words.js";

const WINDOWS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 20000];
const UNFILTERED = 6; // charts that need no filter
const AT_ONCE = 50; // runs in a request, whose names must fit into a URL
const [grid, slider, filter] = ["charts", "smooth", "filter"].map(byId);

let fetched = new Map(); // by run: its curves, and the `key` of what they were asked with
let charts = [];

/**
 * Each run has a `name`, a `label`, a `color`, and a `stamp` that changes when its log does. A
 * group of runs has its `members` too.
 */
export async function drawRuns(runs) {
  const { first, last } = wanted();
  const [{ x, smooth }, marks] = [view, runs.length <= FEW];
  const query = { x, first, last, smooth, marks, width: width(runs.length) };
  const keyOf = (run) => JSON.stringify([run.name, run.stamp, query]);
  const remember = (run, answer) =>
    fetched.set(run.name, { ...answer, key: keyOf(run), isMean: smooth > 1 || "members" in run });
  const stale = runs.filter((run) => fetched.get(run.name)?.key !== keyOf(run));
  grid.ariaBusy = String(runs.some((run) => !fetched.has(run.name)));
  for (const group of stale.filter((run) => run.members)) {
    remember(group, await get("mean_curves", { ...query, run: group.members }));
  }
  for (const singles = stale.filter((run) => !run.members); singles.length; ) {
    const some = singles.splice(0, AT_ONCE);
    const answers = await get("curves", { ...query, run: some.map((run) => run.name) });
    some.forEach((run, at) => remember(run, answers[at]));
  }
  fetched = new Map(runs.map(({ name }) => [name, fetched.get(name)]));
  grid.ariaBusy = "false";
  if (x === view.x) show(runs.map((run) => ({ ...run, ...fetched.get(run.name) })));
}

/** In device pixels, and in coarse steps, so that resizing does not ask for new curves. */
function width(runs) {
  if (runs > FEW) return runs > 5 * FEW ? 100 : 250;
  const pixels = Math.min(grid.clientWidth, 1000) * Math.min(devicePixelRatio, 2);
  return Math.max(Math.ceil(pixels / 250) * 250, 250);
}

function show(runs) {
  const names = new Set(runs.flatMap((run) => run.curves.map((curve) => curve.name)));
  const range = showRange(Math.max(0, ...runs.map((run) => run.end)));
  charts = keep(grid, [...names], (name) => new Chart(name));
  applyFilter();
  for (const chart of charts) chart.show(runs, view.x, range);
  const { first, last } = wanted();
  showWindow((first || last) && runs[0]?.steps);

  const noticed = runs.filter((run) => run.notice);
  const notices = noticed.slice(0, 3).map((run) => `${run.label} ${run.notice}.`);
  if (noticed.length > 3) notices.push(`${count(noticed.length - 3)} more runs have such a note.`);
  announce(byId("notices"), notices.join("\n"));
}

function applyFilter() {
  filter.hidden = charts.length <= UNFILTERED && !view.filter;
  const text = view.filter.trim().toLowerCase();
  for (const { name, node } of charts) node.hidden = !name.toLowerCase().includes(text);
  const nothing = "Nothing has been logged yet. Each name given to run.log() gets a chart.";
  const why = charts.length ? "No metric has that in its name." : nothing;
  const isBlank = charts.every(({ node }) => node.hidden);
  const isExplained = !charts.length && [...fetched.values()].some((run) => run.notice);
  announce(byId("no-charts"), isBlank && !isExplained ? why : "");
}

function showToolbar() {
  slider.value = WINDOWS.findLastIndex((steps) => steps <= view.smooth);
  write(byId("smooth-steps"), view.smooth > 1 ? plural(view.smooth, "step") : "off");
  preset(filter, view.filter);
  showFields();
}

slider.max = WINDOWS.length - 1;
slider.oninput = () => change({ smooth: WINDOWS[slider.value] }, { quietly: true });
filter.oninput = () => {
  change({ filter: filter.value }, { quietly: true });
  applyFilter();
};
onChange(showToolbar);
showToolbar();
