// Keeps the page in step with the server. Each part is polled by itself, so the buttons work while a
// long log is being read. A poll asks nothing unless a stamp has changed, so an idle page asks only
// whether the list of runs has.

import { get, remembered } from "./api.js";
import { dark } from "./chart.js";
import { drawRuns } from "./charts.js";
import { onCommand, readCommands } from "./commands.js";
import { byId, el, fill, write } from "./dom.js";
import { showGallery } from "./gallery.js";
import { showHeader } from "./header.js";
import { readStory, showJournal } from "./journal.js";
import { poll } from "./poll.js";
import { showReplan } from "./replan.js";
import { showRuns, showSearch } from "./runs.js";
import { showSettings } from "./settings.js";
import { metricOf, showTable } from "./table.js";
import { showTimeline } from "./timeline.js";
import { change, colors, onChange, tick, view } from "./view.js";

const PACE = { running: 1, paused: 2000 }; // ms for which the details of a live run are fresh
const read = Object.fromEntries(
  ["run", "config", "gallery", "scores"].map((route) => [route, remembered(route)]),
);

let overview = null;
let scores = null;
let run = null; // the open one, with its details
let answers = 0; // to commands, each of which may have changed it

const listed = (name) => overview?.runs.find((each) => each.name === name);
const opened = () => (run?.name === view.run && listed(run.name) ? run : null);

async function readOverview() {
  const fresh = await get("runs", { version: overview?.version });
  if (!fresh) return;
  const isFirst = !overview?.runs.length;
  const labelled = (each) => ({ ...each, label: each.name === "." ? fresh.folder : each.name });
  overview = { ...fresh, runs: fresh.runs.map(labelled) };
  if (isFirst && fresh.runs.length === 1 && view.run === null) {
    change({ run: fresh.runs[0].name }, { quietly: true });
  }
  refresh();
}

async function readScores() {
  const metric = overview && !listed(view.run) && metricOf(overview);
  if (!metric) return;
  const fresh = await read.scores({ name: metric }, [overview.version, scores?.more && Date.now()]);
  if (fresh.runs === scores?.runs) return;
  scores = { ...fresh, metric };
  showPage();
  if (scores.more) refreshScores();
}

async function readRun() {
  const brief = listed(view.run);
  if (!brief) return;
  const [query, pace] = [{ run: brief.name }, PACE[opened()?.status.status]];
  const stamp = [brief.stamp, answers, pace && Math.floor(Date.now() / pace)];
  const details = await read.run(query, stamp).catch((error) => {
    if (brief.name !== run?.name || brief.status === "unreadable") run = null;
    showPage();
    throw error;
  });
  const [story, config] = await Promise.all([
    readStory(details),
    read.config(query, [details.status.started, details.stamps.story]),
  ]);
  if (brief.name !== view.run || details.status === run?.status) return;
  const isNew = brief.name !== run?.name;
  run = { ...details, story, config, label: brief.label };
  // A fork opens beside its parent, unless other runs have been chosen.
  if (isNew && listed(run.parent) && colors().size === 1)
    tick([run.parent], true, { quietly: true });
  showPage();
  refreshCurves();
  refreshGallery();
}

async function readCurves() {
  if (!overview || (listed(view.run) && !opened())) return;
  const drawn = [...colors()].filter(([name]) => listed(name));
  const runs = drawn.map(([name, color]) => {
    const own = name === opened()?.name && { status: run.status.status, stamp: run.stamps.curves };
    return { ...listed(name), ...own, color };
  });
  await drawRuns(runs);
}

async function readGallery() {
  const asked = opened();
  const lasts = asked && (await read.gallery({ run: asked.name }, asked.stamps.shown));
  if (asked?.name === opened()?.name) showGallery(asked?.name, lasts ?? []);
}

function showPage() {
  if (!overview) return;
  const [brief, drawn] = [listed(view.run), colors()];
  const page = !overview.runs.length ? "empty" : brief ? "run" : "table";
  document.body.dataset.page = page;
  document.body.classList.toggle("solo", page !== "run" || overview.runs.every(isRoot));
  byId("empty").hidden = page !== "empty";
  byId("table").hidden = page !== "table";
  const isDrawing = [...drawn.keys()].some(listed);
  byId("metrics").hidden = page === "run" ? !opened() : !isDrawing;
  byId("tick-hint").hidden = isDrawing;
  for (const part of document.querySelectorAll(".of-run")) part.hidden = !opened();
  showMissing([...drawn.keys()].filter((name) => !listed(name)));
  document.title = `${overview.folder} · paceline`;
  showSearch();
  if (page === "table") showTable(overview, scores);
  if (page === "run") showRuns({ ...overview, runs: overview.runs.map(upToDate) });
  if (opened()) showRun(drawn.get(run.name));
}

/** They stay in the link, for a run may be only about to start. */
function showMissing(names) {
  const quoted = names.map((name) => `“${name}”`).join(" or ");
  write(
    byId("missing").firstElementChild,
    `There is no run named ${quoted} in ${overview.folder}.`,
  );
  byId("missing").hidden = !names.length;
  byId("forget").onclick = () => {
    tick(names, false, { quietly: true });
    if (names.includes(view.run)) change({ run: null }, { quietly: true });
  };
}

const isRoot = ({ name }) => name === ".";
const upToDate = (brief) => (brief.name === opened()?.name ? { ...brief, ...run.status } : brief);

function showRun(color) {
  document.title = `${run.label} · ${run.status.status} · paceline`;
  byId("content").style.setProperty("--color", color);
  for (const show of [showHeader, showTimeline, showReplan, showSettings, showJournal]) show(run);
  byId("config").hidden = !run.config.length;
  fill(byId("config").lastElementChild, run.config, () =>
    run.config.flatMap(([key, text]) => [el("dt", {}, key), el("dd", {}, text)]),
  );
}

function refresh() {
  // The server can work on these while the page is being built.
  for (const again of [refreshScores, refreshRun]) again();
  showPage();
  for (const again of [refreshCurves, refreshGallery]) again();
}

const refreshOverview = poll(readOverview, 2000);
const refreshScores = poll(readScores, 2000);
const refreshRun = poll(readRun, 500);
const refreshCurves = poll(readCurves, 2000);
const refreshGallery = poll(readGallery, 2000);
poll(() => overview && readCommands([overview.commands, run?.commands]), 200);

onChange(refresh);
dark.addEventListener("change", refresh);
onCommand(() => {
  answers += 1;
  refresh();
  refreshOverview();
});
