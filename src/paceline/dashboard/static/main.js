// Keeps the page in step with the server: the list of runs, the chosen ones, and their curves.
// Each is polled by itself, so the buttons work while a long log is still being read.

import { get, Unreachable } from "./api.js";
import { chartWidth, expectRuns, showCharts } from "./charts.js";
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

/**
 * The answers to a poll's requests, so that one run that fails does not hide the others.
 * With the server gone it is null, and the page keeps what it last knew.
 */
async function settle(source, requests) {
  const results = await Promise.allSettled(requests);
  const errors = results.map((result) => result.reason).filter(Boolean);
  report(source, errors);
  if (errors.some((error) => error instanceof Unreachable)) return null;
  return results.map((result) => result.value).filter(Boolean);
}

async function readOverview() {
  const answers = await settle("overview", [get("runs")]);
  if (!answers?.length) return;
  if (!overview) queueMicrotask(refreshRuns);
  [overview] = answers;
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
  const answers = await settle(
    "runs",
    names.map((run) => get("run", { run })),
  );
  if (!answers || name !== view.run) return;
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
  expectRuns(asked);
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
  if (drawn) showCharts(drawn, [first, last]);
}

poll(readOverview, 2000);
const refreshRuns = poll(readRuns, 500);
const refreshCurves = poll(readCurves, 5000);

onChange(refreshRuns);
onSet(refreshRuns);
onCommand(refreshRuns);
