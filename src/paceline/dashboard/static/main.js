// Keeps the page in step with the server. Each part is polled by itself, so the buttons work while
// a long log is being read. A poll asks nothing unless a stamp has changed, so an idle page asks only
// whether the list of runs has.

import { get, remembered } from "./api.js";
import { dark } from "./chart.js";
import { drawRuns } from "./charts.js";
import { onCommand, readCommands } from "./commands.js";
import { showDebugged } from "./debug.js";
import { readDiff } from "./diff.js";
import { byId, el, fill, write } from "./dom.js";
import { showGallery } from "./gallery.js";
import { showHeader } from "./header.js";
import { readJournal, showJournal } from "./journal.js";
import { poll } from "./poll.js";
import { showProvenance } from "./provenance.js";
import { showReplan } from "./replan.js";
import { showRuns, showSearch } from "./runs.js";
import { showSettings } from "./settings.js";
import { readStep, showStep } from "./step-panel.js";
import { showTable } from "./table.js";
import { showTimeline } from "./timeline.js";
import { change, colors, onChange, takeClick, tick, view } from "./view.js";

const PACE = { running: 1, paused: 2000 }; // ms for which the details of a live run are fresh
const ROUTES = ["run", "config", "provenance", "debugged", "gallery", "ranking"];
const read = Object.fromEntries(ROUTES.map((route) => [route, remembered(route)]));

let overview = null;
let ranking = null; // with the `query` that it answers
let run = null; // the open one, with its details
let answers = 0; // to commands, each of which may have changed it

const listed = (name) => overview?.runs.find((each) => each.name === name);
const opened = () => (run?.name === view.run && listed(run.name) ? run : null);
const rankingQuery = () => ({
  name: view.metric,
  highest: { max: true, min: false }[view.best],
  over: view.over,
});
const ranked = () => (ranking?.query === JSON.stringify(rankingQuery()) ? ranking : null);
const group = (name) => ranked()?.groups?.runs.find((each) => each.name === name);

/** The runs and the groups of runs that are drawn, each with its `color`. */
function drawn() {
  const found = (name) => listed(name) ?? group(name);
  const known = [...colors()].filter(([name]) => found(name));
  return known.map(([name, color]) => ({ ...upToDate(found(name)), color }));
}

/** The open run's details are newer than the list's. */
function upToDate(brief) {
  if (brief.name !== opened()?.name) return brief;
  return { ...brief, ...run.status, stamp: `${run.stamps.curves} ${run.stamps.debug}` };
}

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

async function readRanking() {
  if (!overview || listed(view.run)) return;
  const query = rankingQuery();
  const fresh = await read.ranking(query, [overview.version, ranking?.more && Date.now()]);
  if (fresh.runs === ranking?.runs) return;
  ranking = { ...fresh, query: JSON.stringify(query) };
  refresh();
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
  const start = [details.status.started, details.stamps.journal];
  const [journal, config, provenance, debugged] = await Promise.all([
    readJournal(details),
    read.config(query, start),
    read.provenance(query, details.stamps.provenance),
    read.debugged(query, details.stamps.debug),
  ]);
  if (brief.name !== view.run || details.status === run?.status) return;
  run = { ...details, journal, config, provenance, debugged, label: brief.label };
  showPage();
  for (const again of [refreshCurves, refreshGallery, refreshStep]) again();
}

async function readCurves() {
  if (overview && (opened() || !listed(view.run))) await drawRuns(drawn());
}

async function readGallery() {
  const asked = opened();
  const lasts = asked && (await read.gallery({ run: asked.name }, asked.stamps.media));
  if (asked?.name === opened()?.name) showGallery(asked?.name, lasts ?? []);
}

function showPage() {
  if (!overview) return;
  const page = !overview.runs.length ? "empty" : listed(view.run) ? "run" : "table";
  document.body.dataset.page = page;
  document.body.classList.toggle("solo", page !== "run" || overview.runs.every(isRoot));
  byId("empty").hidden = page !== "empty";
  byId("table").hidden = page !== "table";
  const isDrawing = drawn().length > 0;
  byId("metrics").hidden = page === "run" ? !opened() : !isDrawing;
  byId("tick-hint").hidden = isDrawing;
  for (const part of document.querySelectorAll(".of-run")) part.hidden = !opened();
  const isKnown = (name) => listed(name) || group(name) || (view.over.length && !ranked());
  showMissing([...colors().keys()].filter((name) => !isKnown(name)));
  document.title = `${overview.folder} · paceline`;
  showSearch();
  if (page === "table") showTable(overview, ranked());
  if (page === "run") showRuns({ ...overview, runs: overview.runs.map(upToDate) });
  if (opened()) showRun(colors().get(run.name));
  showStep(drawn().find(({ name }) => name === (view.of || view.run)));
  if (opened() || page === "table") followClick();
}

/** The link that was followed may be gone from the page, and the focus would go with it. */
function followClick() {
  const click = takeClick(view.run);
  if (!click) return;
  if (view.run === null || click.from === null) byId(view.run === null ? "folder" : "name").focus();
  // A fork opens beside its parent, unless other runs have been chosen.
  if (listed(opened()?.parent) && colors().size === 1) tick([run.parent], true, { quietly: true });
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

function showRun(color) {
  document.title = `${run.label} · ${run.status.status} · paceline`;
  byId("content").style.setProperty("--color", color);
  for (const show of [showHeader, showTimeline, showReplan, showSettings, showJournal]) show(run);
  showDebugged(run);
  showProvenance(run.provenance);
  byId("config").hidden = !run.config.length;
  fill(byId("config").lastElementChild, run.config, () =>
    run.config.flatMap(([key, text]) => [el("dt", {}, key), el("dd", {}, text)]),
  );
}

function refresh() {
  // The server can work on these while the page is being built.
  for (const again of [refreshRanking, refreshRun]) again();
  showPage();
  for (const again of [refreshCurves, refreshGallery, refreshStep, refreshDiff]) again();
}

const refreshOverview = poll(readOverview, 2000);
const refreshRanking = poll(readRanking, 2000);
const refreshRun = poll(readRun, 500);
const refreshCurves = poll(readCurves, 2000);
const refreshGallery = poll(readGallery, 2000);
const refreshStep = poll(readStep, 2000);
const refreshDiff = poll(() => overview && readDiff(drawn()), 2000);
poll(() => overview && readCommands([overview.commands, run?.commands]), 200);

onChange(refresh);
dark.addEventListener("change", refresh);
onCommand(() => {
  answers += 1;
  refresh();
  refreshOverview();
});
