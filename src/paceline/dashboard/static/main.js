// Keeps the page in step with the server: the list of runs, the chosen ones, and their curves.
// Each is polled by itself, so the buttons work while a long log is still being read.

import { get } from "./api.js";
import { chartWidth, showCharts } from "./charts.js";
import { byId, write } from "./dom.js";
import { onCommand, showHeader } from "./header.js";
import { showJournal } from "./journal.js";
import { poll } from "./poll.js";
import { colorsFor, showRuns } from "./runs.js";
import { onSet, showSettings } from "./settings.js";
import { showTimeline } from "./timeline.js";
import { change, onChange, view } from "./view.js";
import { isLive } from "./words.js";

let overview = null;
let runs = []; // those that are drawn, with their details
let wantsParent = false; // whether the run in view was just opened
const fetched = new Map(); // by run: its curves, and what they were asked with
const troubles = new Map(); // by the poll that met them

const chosen = () => [...new Set([view.run, ...view.others])];

function open(name) {
  wantsParent = true;
  change({ run: name, others: view.others.filter((other) => other !== name), zoom: null });
}

function report(source, errors) {
  troubles.set(source, errors);
  const text = [...new Set([...troubles.values()].flat().map((error) => error.message))].join("\n");
  write(byId("trouble"), text);
  byId("trouble").hidden = !text;
}

/** Wait for all of a poll's requests. One run that fails does not hide the others. */
async function settle(source, requests) {
  const results = await Promise.allSettled(requests);
  report(source, results.map((result) => result.reason).filter(Boolean));
  return results.map((result) => result.value).filter(Boolean);
}

async function readOverview() {
  [overview = overview] = await settle("overview", [get("runs")]);
  if (!overview) return;
  byId("empty").hidden = overview.runs.length > 0;
  showRuns(overview, runs, open);
  const listed = (name) => overview.runs.some((run) => run.name === name);
  if (!view.others.every(listed)) change({ others: view.others.filter(listed) });
  if (listed(view.run)) return;
  const newest = overview.runs.toSorted(
    (a, b) => isLive(b.status) - isLive(a.status) || (b.updated ?? 0) - (a.updated ?? 0),
  )[0];
  if (newest) open(newest.name);
  else if (view.run !== null) change({ run: null });
}

async function readRuns() {
  if (!overview) return;
  const [name, names] = [view.run, view.run === null ? [] : chosen()];
  const answers = await settle("runs", names.map((run) => get("run", { run })));
  if (name !== view.run) return;
  if (troubles.get("overview").length && !answers.length) return; // keep what was last known
  const colors = colorsFor(names);
  const label = (name) => (name === "." ? overview.folder : name);
  runs = answers.map((run) => ({ ...run, label: label(run.name), color: colors.get(run.name) }));
  showRuns(overview, runs, open);
  const run = runs.find((each) => each.name === name);
  byId("run").hidden = !run;
  if (!run) return;
  for (const show of [showHeader, showTimeline, showSettings, showJournal]) show(run);
  const parent = wantsParent && run.parent;
  wantsParent = false;
  if (parent && !names.includes(parent)) change({ others: [...view.others, parent] });
  else refreshCurves();
}

async function readCurves() {
  const asked = runs;
  if (!asked.length) return;
  const end = Math.max(1, ...asked.map((run) => run.status.next_step));
  const [first, last] = view.zoom ?? [0, end];
  const query = { first, last, width: chartWidth(), smooth: view.smooth };
  const withCurves = async (run) => {
    const key = JSON.stringify([query, run.status.updated, run.status.status]);
    if (fetched.get(run.name)?.key !== key) {
      fetched.set(run.name, { key, curves: await get("curves", { run: run.name, ...query }) });
    }
    return { ...run, ...fetched.get(run.name) };
  };
  const drawn = await settle("curves", asked.map(withCurves));
  if (drawn.length || !troubles.get("overview").length) showCharts(drawn, [first, last]);
}

poll(async () => {
  const isFirst = !overview;
  await readOverview();
  if (isFirst) refreshRuns();
}, 2000);
const refreshRuns = poll(readRuns, 500);
const refreshCurves = poll(readCurves, 5000);

onChange(refreshRuns);
onSet(refreshRuns);
onCommand(refreshRuns);
