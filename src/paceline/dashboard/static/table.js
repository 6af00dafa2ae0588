// The table of all runs: how each stands, its last and best value of one metric, and the keys in
// which their configs differ. Averaged over some of those keys, it has a row for each group.

import { announce, byId, el, fill, keep, write } from "./dom.js";
import { matching, Parts } from "./runs.js";
import { change, colors, linkFor, tick, view } from "./view.js";
import { brief, count, duration, exact, plural, plusMinus, shortened } from "./words.js";

const [metric, best, all] = ["metric", "best", "tick-all"].map(byId);
const byText = new Intl.Collator("en", { numeric: true }).compare;

let listed = []; // the names in the table
let isNewGrouping = false; // then all groups are ticked as soon as they are known

/** `ranking` has the `runs` that have been read so far, best first, and any `groups` of them. */
export function showTable(overview, ranking) {
  const groups = ranking?.groups;
  const [rows, noun] = groups ? [groups, "group"] : [overview, "run"];
  const columns = groups ? groupColumns(ranking) : runColumns(overview, ranking);
  const runs = sorted(matching({ ...overview, ...rows }), columns);
  const rank = columns.find(({ id }) => id === "best");
  const leader = rank && runs.filter((run) => rank.key(run) != null).sort(order(rank, 1))[0];
  listed = runs.map((run) => run.name);
  if (groups && isNewGrouping) {
    isNewGrouping = false;
    return tick(listed, true, { quietly: true });
  }

  const heads = keep(byId("columns"), ["", ...columns.map(({ id }) => id)], head);
  columns.forEach((column, at) => heads[at + 1].show(column));
  const drawn = colors();
  keep(byId("rows"), listed, (each) => new Row(each)).forEach((row, at) => {
    row.show(runs[at], drawn, columns.slice(2));
    row.node.classList.toggle("leader", runs.length > 1 && runs[at] === leader);
  });

  const ticked = listed.filter((each) => drawn.has(each)).length;
  all.checked = ticked > 0 && ticked === runs.length;
  all.indeterminate = ticked > 0 && !all.checked;
  byId("table").ariaBusy = String(!ranking || ranking.more);
  const found = runs.length < rows.runs.length ? `${count(runs.length)} of ` : "";
  const drawnCount = rows.runs.filter((run) => drawn.has(run.name)).length;
  const more = drawnCount ? `, ${count(drawnCount)} drawn` : "";
  write(byId("table-count"), `${found}${plural(rows.runs.length, noun)}${more}`);
  write(byId("folder"), overview.folder);
  announce(byId("no-rows"), runs.length ? "" : `No ${noun} has all of those words.`);
  announce(byId("table-notes"), ranking?.notes.join("\n") ?? "");
  byId("untick").hidden = !drawnCount;
  showChoices(overview, ranking);
}

function showChoices({ metrics, keys }, ranking) {
  fill(metric, metrics, () => metrics.map((each) => new Option(each, each)));
  if (ranking) metric.value = ranking.metric;
  if (ranking) best.value = { true: "max", false: "min" }[ranking.highest] ?? "";
  byId("ranking").hidden = !metrics.length;
  const offered = [...new Set([...keys, ...view.over])];
  byId("over").hidden = !metrics.length || !offered.length;
  write(byId("over").querySelector("strong"), view.over.join(", "));
  for (const { key, box } of keep(byId("over-keys"), offered, overKey)) {
    box.checked = view.over.includes(key);
  }
}

function overKey(key) {
  const box = el("input", { type: "checkbox" });
  box.onchange = () => {
    const others = view.over.filter((each) => each !== key);
    isNewGrouping = true;
    change({ over: box.checked ? [...others, key] : others, with: [], sort: "best" });
  };
  return { key, box, node: el("label", {}, el("span.tick", {}, box), key) };
}

/** A column sorts by its `key`, and shows its `text`. */
function column(id, label, key, show, title = show) {
  const as = (format) => (run) => (key(run) == null ? "" : format(key(run)));
  return { id, label, key, text: as(show), title: as(title) };
}

const textColumn = (...parts) => ({ ...column(...parts), isText: true });

/** It sorts by the server's ranking, so that the order is that of `paceline compare`. */
function rankColumn(label, ranked, valueOf, highest) {
  const ranks = new Map(ranked.map(({ name }, rank) => [name, rank]));
  const key = (run) => (valueOf(run) == null ? null : ranks.get(run.name));
  return { ...column("best", label, valueOf, brief, exact), key, isFalling: highest };
}

function runColumns({ keys, runs, metrics }, ranking) {
  const indices = new Map(runs.map((run, index) => [run, index])); // they come sorted by name
  const scores = new Map(ranking?.runs.map((score) => [score.name, score]));
  const score = (field) => (run) => scores.get(run.name)?.[field];
  const ofMetric = [
    rankColumn("Best", ranking?.runs ?? [], score("best"), ranking?.highest),
    column("at", "At step", score("step"), count),
    column("last", "Last", score("last"), brief, exact),
  ];
  const ofConfig = (key, at) =>
    textColumn(`config.${key}`, key, (run) => run.config[at], shortened, String);
  return [
    textColumn("name", "Run", (run) => indices.get(run)),
    textColumn("status", "Status", (run) => run.status),
    ...(metrics.length ? ofMetric : []),
    ...keys.map(ofConfig),
    column("steps", "Steps", (run) => run.next_step, count),
    column("time", "Time", (run) => run.seconds, duration),
  ];
}

function groupColumns({ groups, highest }) {
  return [
    textColumn("name", "Config", (group) => group.label),
    textColumn("status", "Runs", (group) => group.members.length),
    {
      ...rankColumn("Mean of best", groups.runs, (group) => group.mean, highest),
      text: ({ mean, std }) => (mean === null ? "" : plusMinus(mean, std)),
    },
    textColumn("members", "Names", (group) => group.members.join(", "), String),
  ];
}

/** Runs that tie keep the natural order of their names, and those with no value come last. */
function sorted(runs, columns) {
  const column = columns.find(({ id }) => id === view.sort.replace(/^-/, ""));
  return column ? runs.toSorted(order(column, view.sort.startsWith("-") ? -1 : 1)) : runs;
}

function order({ key }, direction) {
  return (one, other) => {
    const [a, b] = [key(one), key(other)];
    if (a == null || b == null) return (a == null) - (b == null);
    return direction * (Number.isNaN(a - b) ? byText(a, b) : a - b);
  };
}

function head(id) {
  if (!id) return { node: byId("tick-column") };
  const onclick = () => change({ sort: view.sort === id ? `-${id}` : id });
  const button = el("button", { onclick });
  const node = el("th", { scope: "col" }, button);
  const show = ({ label, isText, isFalling }) => {
    const direction = (isFalling ? -1 : 1) * ({ [id]: 1, [`-${id}`]: -1 }[view.sort] ?? NaN);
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
    // A group's link draws its runs one by one.
    if (run.members) Object.assign(this.link, linkFor({ over: [], with: run.members }));
    const make = (id) => ({ node: this.fixed[id] ?? el("td") });
    const cells = keep(this.node, [0, 1, 2, ...columns.map(({ id }) => `column ${id}`)], make);
    columns.forEach(({ id, isText, text, title }, at) => {
      const { node } = cells[at + 3];
      write(node, text(run));
      node.title = title(run);
      node.className ||= isText ? id.split(".")[0] : `number ${id}`;
    });
  }
}

metric.onchange = () => change({ metric: metric.value, best: "" });
best.onchange = () => change({ metric: metric.value, best: best.value });
byId("over").addEventListener("focusout", ({ currentTarget: menu, relatedTarget }) => {
  if (relatedTarget && !menu.contains(relatedTarget)) menu.open = false;
});
addEventListener("click", ({ target }) => (byId("over").open &&= byId("over").contains(target)));
all.onchange = () => tick(listed, all.checked);
byId("untick").onclick = () => {
  all.focus();
  change({ with: [] });
};
