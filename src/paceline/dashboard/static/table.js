// The table of all runs: how each stands, its last and best value of one metric, and the keys in
// which their configs differ.

import { announce, byId, el, fill, keep, write } from "./dom.js";
import { matching, Parts } from "./runs.js";
import { change, colors, tick, view } from "./view.js";
import { brief, count, duration, exact, plural } from "./words.js";

const LIKELY = [/^val.*loss/i, /^(val|eval)/i, /loss/i]; // to be the metric that ranks the runs
const RISING = /acc|f1|auc|score|reward|return|bleu|rouge|iou|dice|precision|recall|psnr|ssim/i;
const LONG = /^-?\d+\.\d{10,}(e-\d+)?$/;
const [metric, best, all] = ["metric", "best", "tick-all"].map(byId);
const byText = new Intl.Collator("en", { numeric: true }).compare;

let listed = []; // the names in the table

/** The one that was chosen, or else the likeliest. */
export function metricOf({ metrics }) {
  const likely = LIKELY.map((pattern) => metrics.find((name) => pattern.test(name)));
  return [view.metric, ...likely, metrics[0]].find((name) => metrics.includes(name)) ?? "";
}

/** `scores` has the `last`, `min` and `max` of the `runs` that have been read so far. */
export function showTable(overview, scores) {
  const name = metricOf(overview);
  const usual = RISING.test(name) && !/loss/i.test(name) ? "max" : "min";
  const mode = ["min", "max"].includes(view.best) ? view.best : usual;
  fill(metric, overview.metrics, () => overview.metrics.map((each) => new Option(each, each)));
  [metric.value, best.value] = [name, mode];
  byId("ranking").hidden = !name;

  const scored = new Map((scores?.metric === name ? scores.runs : []).map((s) => [s.name, s]));
  const columns = columnsOf(overview, name && ((run) => scored.get(run.name)), mode);
  const runs = sorted(matching(overview), columns);
  const ranking = columns.find(({ id }) => id === "best");
  const leader =
    ranking && runs.filter((run) => ranking.key(run) != null).sort(order(ranking, 1))[0];
  listed = runs.map((run) => run.name);

  const heads = keep(byId("columns"), ["", ...columns.map(({ id }) => id)], head);
  columns.forEach((column, place) => heads[place + 1].show(column));
  const drawn = colors();
  keep(byId("rows"), listed, (each) => new Row(each)).forEach((row, place) => {
    row.show(runs[place], drawn, columns.slice(2));
    row.node.classList.toggle("leader", runs.length > 1 && runs[place] === leader);
  });

  const ticked = listed.filter((each) => drawn.has(each)).length;
  all.checked = ticked > 0 && ticked === runs.length;
  all.indeterminate = ticked > 0 && !all.checked;
  byId("table").ariaBusy = String(Boolean(name) && (scores?.metric !== name || scores.more));
  const found = runs.length < overview.runs.length ? `${count(runs.length)} of ` : "";
  const shown = overview.runs.filter((run) => drawn.has(run.name)).length;
  const more = shown ? `, ${count(shown)} drawn` : "";
  write(byId("table-count"), `${found}${plural(overview.runs.length, "run")}${more}`);
  write(byId("folder"), overview.folder);
  announce(byId("no-rows"), runs.length ? "" : "No run has all of those words.");
  byId("untick").hidden = !shown;
}

/** A column sorts by its `key`, and shows its `text`. */
function columnsOf({ keys, runs }, scoreOf, mode) {
  const places = new Map(runs.map((run, place) => [run, place])); // they come sorted by name
  const sign = mode === "max" ? -1 : 1;
  const value = (id, label, which) => ({
    id,
    label,
    sign,
    key: (run) => [scoreOf(run)?.[which]?.value].find(Number.isFinite),
    text: (run) => (scoreOf(run)?.[which] ? brief(scoreOf(run)[which].value) : ""),
    title: (run) => (scoreOf(run)?.[which] ? exact(scoreOf(run)[which].value) : ""),
  });
  const number = (id, label, key, show) => ({
    id,
    label,
    key,
    text: (run) => (key(run) == null ? "" : show(key(run))),
  });
  const scores = [
    value("best", "Best", mode),
    number("at", "At step", (run) => scoreOf(run)?.[mode]?.step, count),
    value("last", "Last", "last"),
  ];
  return [
    { id: "name", label: "Run", isText: true, key: (run) => places.get(run) },
    { id: "status", label: "Status", isText: true, key: (run) => run.status },
    ...(scoreOf ? scores : []),
    ...keys.map((label, place) => {
      const key = (run) => run.config[place];
      const title = (run) => key(run) ?? "";
      // A sampled hyperparameter has more digits than anyone reads.
      const text = (run) => (LONG.test(key(run)) ? brief(Number(key(run))) : title(run));
      return { id: `config.${label}`, label, isText: true, key, text, title };
    }),
    number("steps", "Steps", (run) => run.next_step, count),
    number("time", "Time", (run) => run.seconds, duration),
  ];
}

/** Runs that tie keep the natural order of their names, and those with no value come last. */
function sorted(runs, columns) {
  const column = columns.find(({ id }) => id === view.sort.replace(/^-/, ""));
  return column ? runs.toSorted(order(column, view.sort.startsWith("-") ? -1 : 1)) : runs;
}

function order({ key, sign = 1 }, direction) {
  return (one, other) => {
    const [a, b] = [key(one), key(other)];
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * direction * (Number.isNaN(a - b) ? byText(a, b) : a - b);
  };
}

function head(id) {
  if (!id) return { node: byId("tick-column") };
  const onclick = () => change({ sort: view.sort === id ? `-${id}` : id });
  const button = el("button", { onclick });
  const node = el("th", { scope: "col" }, button);
  const show = ({ label, isText, sign = 1 }) => {
    const direction = sign * ({ [id]: 1, [`-${id}`]: -1 }[view.sort] ?? NaN);
    write(button, label);
    node.className = isText ? "" : "number";
    node.ariaSort = { 1: "ascending", "-1": "descending" }[direction] ?? null;
  };
  return { node, show };
}

class Row extends Parts {
  constructor(name) {
    super(name);
    this.link.append(this.label);
    this.node = el("tr");
    const heading = el("th", { scope: "row" }, this.link);
    this.fixed = [el("td", {}, this.tick), heading, el("td", {}, this.status)];
  }

  show(run, drawn, columns) {
    super.show(run, drawn);
    const make = (id) => ({ node: this.fixed[id] ?? el("td") });
    const cells = keep(this.node, [0, 1, 2, ...columns.map(({ id }) => `column ${id}`)], make);
    columns.forEach(({ id, isText, text, title = text }, place) => {
      const { node } = cells[place + 3];
      write(node, text(run));
      node.title = title(run);
      node.className ||= isText ? "config" : `number ${id}`;
    });
  }
}

metric.onchange = () => change({ metric: metric.value, best: "" });
best.onchange = () => change({ metric: metric.value, best: best.value });
all.onchange = () => tick(listed, all.checked);
byId("untick").onclick = () => {
  all.focus();
  change({ with: [] });
};
