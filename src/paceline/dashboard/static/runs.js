// The list of runs beside the open one: a click opens another, and a tick draws it on the same axes.

import { hasWaiting } from "./commands.js";
import { byId, el, keep, preset, write } from "./dom.js";
import { change, colors, linkTo, tick, view } from "./view.js";
import { count } from "./words.js";

const FEW = 10; // runs that need no search

/** Those that have every word of the search. "lr=0.1" asks for just that value in the config. */
export function matching({ runs, keys }) {
  const words = view.search.toLowerCase().split(/\s+/).filter(Boolean);
  return runs.filter(({ label, status, config }) => {
    const pairs = keys.flatMap((key, at) => (config[at] === null ? [] : `${key}=${config[at]}`));
    const texts = [label, status, ...pairs].map((text) => text.toLowerCase());
    const has = (word) => (text) => (/.=./.test(word) ? text.endsWith(word) : text.includes(word));
    return words.every((word) => texts.some(has(word)));
  });
}

export function showRuns(overview) {
  const [found, drawn] = [new Set(matching(overview)), colors()];
  const runs = overview.runs.filter((run) => found.has(run) || run.name === view.run);
  write(byId("run-count"), count(overview.runs.length));
  byId("find").hidden = overview.runs.length <= FEW && !view.search;
  const names = runs.map((run) => run.name);
  keep(byId("runs"), names, (name) => new Item(name)).forEach((item, place) => {
    item.show(runs[place], drawn);
  });
}

/** A run's tick, link and status, for this list and for the table. */
export class Parts {
  constructor(name) {
    this.box = el("input", { type: "checkbox", onchange: () => tick([name], this.box.checked) });
    this.tick = el("label.tick", {}, this.box);
    this.link = el("a", linkTo(name));
    this.label = el("strong");
    this.status = el("small.status");
  }

  show({ name, label, status, next_step, total_steps }, drawn) {
    this.box.checked = view.with.includes(name);
    this.box.ariaLabel = `Draw ${label}`;
    this.node.dataset.status = status;
    this.node.style.setProperty("--color", drawn.get(name) ?? "var(--accent)");
    write(this.label, label);
    const share = total_steps ? `${Math.floor((100 * next_step) / total_steps)}%` : null;
    const isPartWay = !["finished", "unreadable", "new"].includes(status);
    const words = [
      status,
      isPartWay && (share ?? `step ${count(next_step)}`),
      hasWaiting(name) && "a command waits",
    ];
    write(this.status, words.filter(Boolean).join(" · "));
  }
}

class Item extends Parts {
  constructor(name) {
    super(name);
    this.link.append(this.label, this.status);
    this.node = el("li", {}, this.tick, this.link);
  }

  show(run, drawn) {
    super.show(run, drawn);
    const [isOpen, wasOpen] = [run.name === view.run, this.link.ariaCurrent === "true"];
    this.link.ariaCurrent = String(isOpen);
    if (isOpen && !wasOpen) this.node.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
}

export function showSearch() {
  for (const id of ["find", "search"]) preset(byId(id), view.search);
}

for (const input of ["find", "search"].map(byId)) {
  input.oninput = () => change({ search: input.value }, { quietly: true });
}
Object.assign(byId("all-runs"), linkTo(null));
