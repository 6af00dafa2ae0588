// What the reader has chosen to look at. It lives in the link, so a reload or a copy keeps it,
// and Back undoes it.

const AXES = ["steps", "epochs", "samples", "time"];
const COLORS = 8; // --run-0 to --run-7 in base.css
// A run's place in `with` gives its colour, so one that is unticked leaves a gap.
const GAP = "";
const OPEN = "/"; // the place of the open run, if that is not ticked
const DEFAULTS = {
  run: null, // the one that is open; with none, the table is
  with: [], // the runs that are ticked
  log: [], // the metrics on a log scale
  smooth: 1,
  x: "steps",
  from: "", // the range on the x axis, as it was typed
  to: "",
  search: "", // from here on, the table's
  metric: "",
  best: "", // "min" or "max"
  sort: "best", // a column, after a "-" for the reverse order
};

const listeners = [];

export const view = {};

function read() {
  const query = new URLSearchParams(location.hash.slice(1));
  const given = Object.entries(DEFAULTS).map(([key, usual]) => [
    key,
    Array.isArray(usual) ? query.getAll(key) : (query.get(key) ?? usual),
  ]);
  const found = Object.fromEntries(given);
  const smooth = Number(String(found.smooth).match(/^[1-9]\d{0,4}$/) ?? 1);
  return { ...found, smooth, x: AXES.includes(found.x) ? found.x : "steps" };
}

/** With `quietly`, Back passes over it, as it should over each letter of a search. */
export function change(changes, { quietly = false } = {}) {
  Object.assign(view, changes);
  view.with = withOpenRun(view.with);
  const pairs = Object.entries(view)
    .filter(([key, value]) => value !== DEFAULTS[key] && `${key} ${value}` !== `with ${OPEN}`)
    .flatMap(([key, value]) => [value].flat().map((each) => [key, each]));
  const hash = `#${new URLSearchParams(pairs)}`.replaceAll("%2F", "/");
  if (hash !== (location.hash || "#")) {
    history[quietly ? "replaceState" : "pushState"](null, "", hash);
  }
  for (const listener of listeners) listener();
}

export const onChange = (listener) => listeners.push(listener);

function withOpenRun(places) {
  const needsPlace = view.run !== null && !places.includes(view.run);
  if (!needsPlace) places = places.map((name) => (name === OPEN ? GAP : name));
  else if (!places.includes(OPEN)) places = added(places, OPEN);
  return places.slice(0, places.findLastIndex(Boolean) + 1);
}

function added(places, name) {
  return places.includes(GAP) ? places.with(places.indexOf(GAP), name) : [...places, name];
}

/** The colour of each run that is drawn, the open one first. */
export function colors() {
  const pairs = view.with.map((name, place) => [name === OPEN ? view.run : name, colorAt(place)]);
  const isOpen = ([name]) => name === view.run;
  return new Map(pairs.filter(([name]) => name).sort((a, b) => isOpen(b) - isOpen(a)));
}

/** Beyond the palette, each hue lies a golden angle from the last, so none comes twice. */
function colorAt(place) {
  if (place < COLORS) return `var(--run-${place})`;
  return `oklch(var(--lightness-${place % 3}) 0.15 ${((place * 137.508) % 360).toFixed(1)})`;
}

/** Going to a ticked run is comparing, so the one that was open stays drawn. */
export function open(run) {
  const stays = (name) => (name === OPEN && view.with.includes(run) ? view.run : name);
  const range = view.with.includes(run) ? {} : { from: "", to: "" };
  if (run !== view.run) change({ run, with: view.with.map(stays), ...range });
}

export function tick(names, isTicked, options) {
  let places = view.with;
  for (const name of names.filter((name) => places.includes(name) !== isTicked)) {
    const unticked = name === view.run ? OPEN : GAP;
    if (!isTicked) places = places.with(places.indexOf(name), unticked);
    else if (unticked === OPEN) places = places.with(places.indexOf(OPEN), name);
    else places = added(places, name);
  }
  change({ with: places }, options);
}

export function toggleLog(name) {
  const rest = view.log.filter((each) => each !== name);
  change({ log: rest.length < view.log.length ? rest : [...rest, name] });
}

/** A link that opens a run, or the table for null. With Ctrl or Cmd, it gets a tab of its own. */
export function linkTo(run) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    open(run);
  };
  return { href: run === null ? "#" : `#${new URLSearchParams({ run })}`, onclick };
}

addEventListener("popstate", () => change(read(), { quietly: true }));
change(read(), { quietly: true });
