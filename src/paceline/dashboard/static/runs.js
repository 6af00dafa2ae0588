// The list of runs: a click opens one, and a tick draws it on the same axes.

import { byId, el, fill, write } from "./dom.js";
import { toggle, view } from "./view.js";
import { count } from "./words.js";

const COLORS = 8; // --run-0 to --run-7 in base.css
const slots = new Map();

/** A CSS variable for each name. A run keeps its colour for as long as it is drawn. */
export function colorsFor(names) {
  for (const name of slots.keys()) if (!names.includes(name)) slots.delete(name);
  for (const name of names.filter((name) => !slots.has(name))) {
    const taken = new Set(slots.values());
    slots.set(
      name,
      [...Array(taken.size + 1).keys()].find((slot) => !taken.has(slot)),
    );
  }
  return new Map([...slots].map(([name, slot]) => [name, `--run-${slot % COLORS}`]));
}

export function showRuns({ folder, runs }, drawn, open) {
  const list = byId("runs");
  const names = runs.map((run) => run.name);
  write(byId("folder"), folder);
  document.body.classList.toggle(
    "solo",
    names.every((name) => name === "."),
  );
  fill(list, names, () => names.map((name) => item(name, name === "." ? folder : name, open)));
  runs.forEach((brief, place) => {
    const details = drawn.find((run) => run.name === brief.name);
    update(list.children[place], brief.name, details?.status ?? brief, details?.color);
  });
}

function item(name, label, open) {
  const ariaLabel = `Compare with ${label}`;
  return el(
    "li",
    {},
    el("input", { type: "checkbox", ariaLabel, onchange: () => toggle("others", name) }),
    el("button", { onclick: () => open(name) }, el("strong", {}, label), el("small")),
  );
}

function update(node, name, { status, next_step, total_steps }, color = "--accent") {
  const [box, button] = node.children;
  const isOpen = name === view.run;
  box.checked = isOpen || view.others.includes(name);
  box.inert = isOpen;
  button.ariaCurrent = String(isOpen);
  node.dataset.status = status;
  node.style.setProperty("--color", `var(${color})`);
  const share = total_steps ? `${Math.floor((100 * next_step) / total_steps)}%` : null;
  const progress = share ?? `step ${count(next_step ?? 0)}`;
  const isPartWay = !["finished", "unreadable"].includes(status);
  write(button.lastChild, isPartWay ? `${status} · ${progress}` : status);
}
