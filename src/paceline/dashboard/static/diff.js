// What `paceline diff` says of two runs, whenever just two are drawn.

import { remembered } from "./api.js";
import { byId, copyable, el, fill } from "./dom.js";
import { count, isLive } from "./words.js";

const LIVE_PACE = 30_000; // ms; it reads both runs' logs from their start
const MOST_ROWS = 12; // of a section
const read = remembered("diff");
const card = byId("diff");

export async function readDiff(runs) {
  card.hidden = runs.length !== 2 || runs.some((run) => run.members);
  byId("to-diff").hidden = card.hidden;
  if (card.hidden) return;
  const names = runs.map((run) => run.name);
  const title = el("h2", {}, `How ${runs[0].label} and ${runs[1].label} differ`);
  if (card.firstChild?.textContent !== title.textContent) {
    fill(card, names, () => [title, el("p.hint", {}, "Comparing…")]);
  }
  const now = Math.floor(Date.now() / LIVE_PACE);
  const stamps = runs.map((run) => (isLive(run.status) ? now : run.stamp));
  const found = await read({ run: names }, stamps).catch(({ message }) => ({ message }));
  const colors = runs.map((run) => run.color);
  fill(card, [names, colors, found], () => [title, ...report(runs, found)]);
}

function report(runs, { message, headline, sections = [], code = [], remarks, advice = [] }) {
  // An indented line is a command.
  const step = (line) =>
    line.startsWith(" ") ? copyable("", line.trim(), "debug command") : el("p", {}, line);
  const sides = `− ${runs[0].label}, + ${runs[1].label}`;
  const file = ([title, ...lines]) =>
    el("div", {}, el("h3", {}, title, lines.length > 0 && el("small", {}, sides)), listing(lines));
  return [
    el("p", {}, message ?? headline),
    ...code.map(file),
    sections.length > 0 && table(runs, sections),
    remarks && el("p.hint", {}, remarks),
    ...advice.map(step),
  ].filter(Boolean);
}

function table(runs, sections) {
  const heading = ({ label, color }) =>
    el("th", { scope: "col", style: { "--color": color } }, label);
  const row = ([name, ...values]) =>
    el("tr", {}, el("th", { scope: "row" }, name), ...values.map((text) => el("td", {}, text)));
  const section = ([title, rows]) => {
    const top = el("tr", {}, el("th", { scope: "rowgroup", colSpan: 3 }, title));
    const more = `and ${count(rows.length - MOST_ROWS)} more, which paceline diff --json gives`;
    const end = rows.length > MOST_ROWS && el("tr", {}, el("td.hint", { colSpan: 3 }, more));
    return el("tbody", {}, top, ...rows.slice(0, MOST_ROWS).map(row), end);
  };
  const head = el("thead", {}, el("tr", {}, el("td"), ...runs.map(heading)));
  return el("table", {}, head, ...sections.map(section));
}

function listing(lines) {
  const kinds = { "+": "ins", "-": "del", "@": "small" };
  const nodes = lines.map((line) => el(kinds[line[0]] ?? "span", {}, line));
  return nodes.length > 0 && el("pre", { tabIndex: 0 }, ...nodes);
}

byId("to-diff").onclick = () => card.scrollIntoView({ behavior: "smooth" });
