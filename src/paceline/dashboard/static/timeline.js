// The plan from end to end: epochs at their true lengths, what was changed, skipped and abandoned,
// the checkpoints, and where the run is.

import { byId, el, fill, write } from "./dom.js";
import { zoomToSteps } from "./range.js";
import { view } from "./view.js";
import { count, describeMark, percent, plural } from "./words.js";

const MOST_BLOCKS = 100; // with more epochs than this, equal ones share a block
const MOST_LANES = 4; // of snapshots' names; any that finds no room is left to its tooltip
const KINDS = { set: "setting", replan: "plan changed", skip: "skipped", abandoned: "abandoned" };
const saves = byId("saves");

let total = 1;

const at = (step) => percent(Math.min(step, total), total);
const sum = (rows, term) => rows.reduce((all, row) => all + term(row), 0);

export const stepsOf = (epochs) => sum(epochs, (row) => row.epochs * row.steps);

export function summary(epochs) {
  if (!epochs.length) return "of unknown length";
  const number = sum(epochs, (row) => row.epochs);
  return `${plural(number, "epoch")}, ${plural(stepsOf(epochs), "step")}`;
}

export function showTimeline({ journal: { epochs, marks }, checkpoints, status }) {
  // A stream of unknown length has no end to draw, so the track leaves some room ahead.
  total = stepsOf(epochs) || (status.total_steps ?? Math.ceil(status.next_step * 1.25));
  write(byId("plan-summary"), summary(epochs));
  byId("timeline").classList.toggle("endless", !epochs.length);
  byId("timeline").style.setProperty("--now", at(status.next_step));
  write(byId("now").firstChild, count(status.next_step));
  fill(byId("epochs"), epochs, () => blocks(epochs, total, "button"));

  const changes = marks.filter(({ kind }) => Object.hasOwn(KINDS, kind));
  const kinds = Object.keys(KINDS).filter((kind) => changes.some((mark) => mark.kind === kind));
  fill(byId("changes"), [changes, total], () => changes.map(changeMark));
  fill(byId("key"), kinds, () => kinds.map((kind) => el("li", {}, el(`i.${kind}`), KINDS[kind])));
  fill(saves, [checkpoints, total], () => {
    queueMicrotask(arrangeNames);
    return [...Map.groupBy(checkpoints.toReversed(), (each) => each.step)].map(save);
  });
}

/** Frame the steps that the charts show, or none. */
export function showWindow(steps) {
  byId("window").hidden = !steps;
  if (!steps) return;
  byId("window").style.left = at(steps[0]);
  byId("window").style.right = `calc(100% - ${at(steps[1])})`;
}

/** An element for each epoch, as wide as its share of `steps`. A "button" zooms to it. */
export function blocks(rows, steps, tag) {
  if (sum(rows, (row) => row.epochs) <= MOST_BLOCKS) {
    rows = rows.flatMap((row) => Array(row.epochs).fill({ ...row, epochs: 1 }));
  }
  let [epoch, first] = [0, 0];
  return rows.map((row) => {
    const node = block(tag, row, epoch, first);
    node.style.width = percent(row.epochs * row.steps, steps);
    epoch += row.epochs;
    first += row.epochs * row.steps;
    return node;
  });
}

function block(tag, { epochs, steps, samples, batch_size }, epoch, first) {
  const last = first + epochs * steps - 1;
  const numbers = epochs > 1 ? `${count(epoch)}–${count(epoch + epochs - 1)}` : count(epoch);
  const word = epochs > 1 ? "epochs " : "epoch ";
  const size = batch_size === null ? "varies" : count(batch_size);
  const each = `${plural(steps, "step")}, ${plural(samples, "sample")}${epochs > 1 ? " each" : ""}`;
  const range = `steps ${count(first)} to ${count(last)}`;
  const title = `${word}${numbers}: ${each}, batch size ${size}\n${range}`;
  const zoom = () => zoomToSteps(view.run, first, last);
  return el(
    `${tag}.epoch`,
    { title, onclick: tag === "button" ? zoom : null },
    el("strong", {}, el("span", {}, word), numbers),
    el("small", {}, el("span", {}, "batch "), size),
  );
}

function changeMark(mark) {
  const isStretch = mark.kind === "skip" || mark.kind === "abandoned";
  const width = `calc(${at(mark.stop)} - ${at(mark.step)})`;
  const style = { left: at(mark.step), ...(isStretch && { width }) };
  return el(`i.${mark.kind}`, { title: describeMark(mark), role: "img", style });
}

function save([step, saved]) {
  const inOrder = new Intl.Collator("en", { numeric: true }).compare;
  const names = saved.flatMap(({ name }) => name ?? []).sort(inOrder);
  const isKept = saved.some(({ snapshot }) => snapshot);
  const quoted = names.map((name) => ` “${name}”`).join(",");
  const title = `${isKept ? "snapshot" : "checkpoint"}${quoted} at step ${count(step)}`;
  const label = names.length > 0 && el("span", {}, names.join(", "));
  const properties = { title, role: "img", style: { "--at": at(step) } };
  return el(isKept ? "div.save.kept" : "div.save", properties, label);
}

/** Put each name in the first lane in which it covers no other. */
function arrangeNames() {
  const labels = [...saves.querySelectorAll("span")];
  const boxes = labels.map((label) => label.getBoundingClientRect());
  const ends = [];
  labels.forEach((label, index) => {
    const free = ends.findIndex((end) => end + 8 < boxes[index].left);
    const lane = free < 0 ? ends.length : free;
    if (lane < MOST_LANES) ends[lane] = boxes[index].right;
    label.style.visibility = lane < MOST_LANES ? "" : "hidden";
    label.style.setProperty("--lane", lane);
  });
  saves.style.setProperty("--lanes", ends.length);
}

new ResizeObserver(arrangeNames).observe(byId("track"));
