// What the reader has chosen to look at. It lives in the link, so a reload or a copy keeps it,
// and Back undoes it.

const AXES = ["steps", "epochs", "samples", "time"];
const COLORS = 8; // --run-0 to --run-7 in base.css
// A run's index in `with` gives its colour, so one that is unticked leaves a gap.
const GAP = "";
const OPEN = "/"; // stands for the open run, if that is not ticked
const DEFAULTS = {
  run: null, // the one that is open; with none, the table is
  with: [], // the runs that are ticked
  step: "", // whose panel is open
  of: "", // the run of that step, if it is not the open one
  group: "", // the optimizer or parameter group whose settings are shown
  item: [], // "3 picture": the slider of the image or text of that name is at its item 3
  filter: "", // of the metrics' names
  log: [], // the metrics on a log scale
  smooth: 1,
  x: "steps",
  from: "", // the range on the x axis, as it was typed
  to: "",
  search: "", // from here on, the table's
  metric: "",
  best: "", // "min" or "max"
  over: [], // the config keys to average over
  sort: "best", // a column, after a "-" for the reverse order
};

const listeners = [];
let clicked = null; // the `run` that a link has opened, and the one that it came `from`

export const view = {};

function read() {
  const query = new URLSearchParams(location.hash.slice(1));
  const given = Object.entries(DEFAULTS).map(([key, usual]) => [
    key,
    Array.isArray(usual) ? query.getAll(key) : (query.get(key) ?? usual),
  ]);
  const found = Object.fromEntries(given);
  const smooth = Number(String(found.smooth).match(/^[1-9]\d{0,4}$/) ?? 1);
  const step = /^\d{1,15}$/.test(found.step) ? found.step : "";
  return { ...found, smooth, step, x: AXES.includes(found.x) ? found.x : "steps" };
}

function hashOf(choices) {
  const pairs = Object.entries(choices)
    .filter(([key, value]) => value !== DEFAULTS[key] && `${key} ${value}` !== `with ${OPEN}`)
    .flatMap(([key, value]) => [value].flat().map((each) => [key, each]));
  return `#${new URLSearchParams(pairs)}`.replaceAll("%2F", "/");
}

/** With `quietly`, Back passes over it, as it should over each letter of a search. */
export function change(changes, { quietly = false } = {}) {
  Object.assign(view, changes);
  view.with = withOpenRun(view.with);
  const hash = hashOf(view);
  if (hash !== (location.hash || "#")) {
    history[quietly ? "replaceState" : "pushState"](null, "", hash);
  }
  for (const listener of listeners) listener();
}

export const onChange = (listener) => listeners.push(listener);

function withOpenRun(slots) {
  const needsSlot = view.run !== null && !slots.includes(view.run);
  if (!needsSlot) slots = slots.map((name) => (name === OPEN ? GAP : name));
  else if (!slots.includes(OPEN)) slots = added(slots, OPEN);
  return slots.slice(0, slots.findLastIndex(Boolean) + 1);
}

function added(slots, name) {
  return slots.includes(GAP) ? slots.with(slots.indexOf(GAP), name) : [...slots, name];
}

/** The colour of each run that is drawn, the open one first. */
export function colors() {
  const pairs = view.with.map((name, index) => [name === OPEN ? view.run : name, colorAt(index)]);
  const isOpen = ([name]) => name === view.run;
  return new Map(pairs.filter(([name]) => name).sort((a, b) => isOpen(b) - isOpen(a)));
}

/** Beyond the palette, each hue lies a golden angle from the last, so none comes twice. */
function colorAt(index) {
  if (index < COLORS) return `var(--run-${index})`;
  return `oklch(var(--lightness-${index % 3}) 0.15 ${((index * 137.508) % 360).toFixed(1)})`;
}

/** Going to a ticked run is comparing, so the one that was open stays drawn. */
function open(run) {
  const stays = (name) => (name === OPEN && view.with.includes(run) ? view.run : name);
  const range = view.with.includes(run) ? {} : { from: "", to: "" };
  if (run === view.run) return;
  clicked = { run, from: view.run };
  change({ run, with: view.with.map(stays), step: "", of: "", group: "", item: [], ...range });
}

/** The click that has just opened this run, or the table. A reload and Back have none. */
export function takeClick(run) {
  const found = clicked?.run === run && clicked;
  if (found) clicked = null;
  return found;
}

export function openStep(run, step) {
  change({ step: String(step), of: run === view.run ? "" : run }, { quietly: true });
}

export function tick(names, isTicked, options) {
  let slots = view.with;
  for (const name of names.filter((name) => slots.includes(name) !== isTicked)) {
    const unticked = name === view.run ? OPEN : GAP;
    if (!isTicked) slots = slots.with(slots.indexOf(name), unticked);
    else if (unticked === OPEN) slots = slots.with(slots.indexOf(OPEN), name);
    else slots = added(slots, name);
  }
  change({ with: slots }, options);
}

export function toggleLog(name) {
  const rest = view.log.filter((each) => each !== name);
  change({ log: rest.length < view.log.length ? rest : [...rest, name] });
}

/** A link to a view, which `go` reaches from this one. With Ctrl or Cmd it opens in a tab. */
export function linkFor(changes, go = () => change(changes)) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go();
  };
  return { href: hashOf(changes), onclick };
}

/** A link that opens a run, or the table for null. */
export const linkTo = (run) => linkFor({ run }, () => open(run));

addEventListener("popstate", () => change(read(), { quietly: true }));
change(read(), { quietly: true });
