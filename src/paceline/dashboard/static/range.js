// What the charts' x axis counts, and which part of it they show.

import { get } from "./api.js";
import { announce, byId, preset } from "./dom.js";
import { change, view } from "./view.js";
import { brief } from "./words.js";

const THOUSANDS = /^[1-9]\d{0,2}([,\s]\d{3})+$/;
const { x, from, to } = byId("range").elements;

const isCounted = () => view.x === "steps" || view.x === "samples";
const unit = () => (view.x === "time" ? "seconds" : view.x);

export const showAll = () => change({ from: "", to: "" });

export function zoomTo(low, high) {
  // Rounded outwards, to a hundredth of the range or to whole steps.
  const digits = isCounted() ? 0 : Math.min(Math.max(2 - Math.floor(Math.log10(high - low)), 0), 9);
  const scale = 10 ** digits;
  const first = Math.max(Math.floor(low * scale), 0);
  const last = Math.max(Math.ceil(high * scale), first + 1);
  change({ from: String(first / scale), to: String(last / scale) });
}

/** Zoom to these steps of a run, whatever the axis counts. */
export async function zoomToSteps(run, first, last) {
  const { x } = view;
  // A run that cannot be drawn by this axis says so above the charts.
  const ends = await get("positions", { run, x, first, last }).catch(() => null);
  if (ends && x === view.x) zoomTo(...ends);
}

/** The `first` and `last` that were asked for. With a `fault` in them, it is the whole axis. */
export function wanted() {
  const texts = [view.from.trim(), view.to.trim()];
  // Only in a count: as epochs or seconds, "1,500" may be one and a half.
  const plain = (text) => (isCounted() && THOUSANDS.test(text) ? text.replace(/\D/g, "") : text);
  const [first, last] = texts.map((text) => (text ? Number(plain(text)) : null));
  const whole = (fault) => ({ first: 0, last: null, fault: `${fault}, so all is shown.` });
  for (const [side, value] of [first, last].entries()) {
    if (!(value >= 0)) return whole(`“${texts[side]}” is not a number of ${unit()}`);
    if (value >= 1e15) return whole(`${texts[side]} is too large a number of ${unit()}`);
  }
  if (last !== null && last <= first) {
    return whole(`The range ${texts[0] || 0} to ${texts[1]} must end after it starts`);
  }
  return { first: first ?? 0, last, fault: "" };
}

/** The two ends of the axis for runs that reach `end`. It says if they lie beyond that. */
export function showRange(end) {
  const { first, last, fault } = wanted();
  const ends = `${isCounted() ? brief(Math.round(end)) : brief(end)} ${unit()}`;
  const beyond = Math.max(first, last) > end ? `Nothing is logged beyond ${ends}.` : "";
  announce(byId("range-fault"), fault || beyond);
  to.placeholder = isCounted() ? brief(Math.round(end)) : Number(end.toPrecision(3));
  return [first, last ?? (end > first ? end : first + 1)];
}

export function showFields() {
  x.value = view.x;
  preset(from, view.from);
  preset(to, view.to);
  byId("unzoom").ariaDisabled = String(!view.from && !view.to);
}

x.onchange = () => change({ x: x.value, from: "", to: "" });
from.onchange = to.onchange = () => change({ from: from.value, to: to.value });
byId("range").onsubmit = (event) => event.preventDefault();
byId("unzoom").onclick = showAll;
