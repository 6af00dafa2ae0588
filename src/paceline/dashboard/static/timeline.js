// The plan from end to end: epochs at their true lengths, checkpoints, and where the run is.

import { byId, el, fill, write } from "./dom.js";
import { view, zoomTo } from "./view.js";
import { count, percent, plural } from "./words.js";

const MOST_BLOCKS = 100; // with more epochs than this, equal ones share a block

export function showTimeline({ epochs, checkpoints, status }) {
  const planned = sum(epochs, (row) => row.epochs * row.steps);
  // A stream of unknown length has no end to draw, so the track leaves some room ahead.
  const total = planned || (status.total_steps ?? Math.ceil(status.next_step * 1.25));
  const at = (step) => percent(Math.min(step, total), total);
  const length = `${plural(
    sum(epochs, (row) => row.epochs),
    "epoch",
  )}, ${plural(total, "step")}`;

  write(byId("plan-summary"), planned ? length : "a stream of unknown length");
  byId("timeline").classList.toggle("endless", !planned);
  byId("timeline").style.setProperty("--now", at(status.next_step));
  write(byId("now").firstChild, count(status.next_step));
  fill(byId("epochs"), epochs, () => blocks(epochs).map((each) => block(each, at)));
  fill(byId("saves"), [checkpoints, total], () => checkpoints.map((each) => save(each, at)));
  byId("window").hidden = !view.zoom;
  if (view.zoom) {
    byId("window").style.left = at(view.zoom[0]);
    byId("window").style.right = `calc(100% - ${at(view.zoom[1])})`;
  }
}

const sum = (rows, term) => rows.reduce((total, row) => total + term(row), 0);

/** Each row with its first `epoch` and its `first` step. */
function blocks(rows) {
  if (sum(rows, (row) => row.epochs) <= MOST_BLOCKS) {
    rows = rows.flatMap((row) => Array(row.epochs).fill({ ...row, epochs: 1 }));
  }
  let [epoch, first] = [0, 0];
  return rows.map((row) => {
    const placed = { ...row, epoch, first };
    epoch += row.epochs;
    first += row.epochs * row.steps;
    return placed;
  });
}

function block({ epoch, epochs, first, steps, samples, batch_size }, at) {
  const last = first + epochs * steps - 1;
  const numbers = epochs > 1 ? `${count(epoch)}–${count(epoch + epochs - 1)}` : count(epoch);
  const word = epochs > 1 ? "epochs " : "epoch ";
  const size = batch_size === null ? "varies" : count(batch_size);
  const each = `${plural(steps, "step")}, ${plural(samples, "sample")}${epochs > 1 ? " each" : ""}`;
  const title = `${word}${numbers}: ${each}, batch size ${size}\nsteps ${count(first)} to ${count(last)}`;
  return el(
    "button.epoch",
    { title, style: { width: at(epochs * steps) }, onclick: () => zoomTo(first, last) },
    el("strong", {}, el("span", {}, word), numbers),
    el("small", {}, el("span", {}, "batch "), size),
  );
}

function save({ step, name, snapshot }, at) {
  const title = `${snapshot ? "snapshot" : "checkpoint"}${name ? ` “${name}”` : ""} at step ${count(step)}`;
  const properties = { title, role: "img", style: { "--at": at(step) } };
  return el(snapshot ? "div.save.kept" : "div.save", properties, name && el("span", {}, name));
}
