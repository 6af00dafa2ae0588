// The list of runs beside the open one: a click opens another, and a tick draws it too.

import { hasWaiting } from "./commands.js";
import { byId, el, keep, preset, write } from "./dom.js";
import { change, colors, linkTo, tick, view } from "./view.js";
import { count, shortened } from "./words.js";

const FEW = 10; // runs that need no search

/** Those that have every word of the search. "lr=1e-4" asks for that value of that config key. */
export function matching({ runs, keys, shared }) {
  const search = view.search.toLowerCase().replace(/\s*=\s*/g, "=");
  const words = search.split(/\s+/).filter(Boolean);
  const allKeys = [...keys, ...shared.map(([key]) => key)].map((key) => key.toLowerCase());
  const tests = words.map((word) => testFor(word, allKeys));
  return runs.filter(({ label, status, config }) => {
    const values = [...config, ...shared.map(([, text]) => text)];
    const own = keys.flatMap((key, at) => (config[at] === null ? [] : `${key}=${config[at]}`));
    const texts = [label, status, ...own].map((text) => text.toLowerCase());
    return tests.every((test) => test(texts, values));
  });
}

/** A key may be given by its last parts, as "lr" for "optimizer.lr", unless one has that name. */
function testFor(word, keys) {
  const [, name, wanted] = /^([^=]+)=(.*)$/.exec(word) ?? [];
  const isMeant = (key) => (keys.includes(name) ? key === name : key.endsWith(`.${name}`));
  const columns = name ? keys.flatMap((key, at) => (isMeant(key) ? at : [])) : [];
  if (!columns.length) return (texts) => texts.some((text) => text.includes(word));
  const asNumber = (text) => (text.trim() ? Number(text) : NaN);
  const equals = (text) => text.toLowerCase() === wanted || asNumber(text) === asNumber(wanted);
  const isWanted = (text) => text !== null && (!wanted || equals(text) || equals(shortened(text)));
  return (texts, values) => columns.some((at) => isWanted(values[at]));
}

export function showRuns(overview) {
  const [found, drawn] = [new Set(matching(overview)), colors()];
  const runs = overview.runs.filter((run) => found.has(run) || run.name === view.run);
  write(byId("run-count"), count(overview.runs.length));
  byId("find").hidden = overview.runs.length <= FEW && !view.search;
  const names = runs.map((run) => run.name);
  keep(byId("runs"), names, (name) => new Item(name)).forEach((item, at) => {
    item.show(runs[at], drawn);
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

  show({ name, label, status, next_step, total_steps, ...more }, drawn) {
    this.box.checked = view.with.includes(name);
    this.box.ariaLabel = `Draw ${label}`;
    this.node.dataset.status = more.not_finite_since == null ? status : "not finite";
    this.status.classList.toggle("status", !more.members);
    this.node.style.setProperty("--color", drawn.get(name) ?? "var(--accent)");
    write(this.label, label);
    const share = total_steps ? `${Math.floor((100 * next_step) / total_steps)}%` : null;
    const isPartWay = !more.members && !["finished", "unreadable", "new"].includes(status);
    const words = [
      status,
      isPartWay && (share ?? `step ${count(next_step)}`),
      more.not_finite_since != null && `not finite since step ${count(more.not_finite_since)}`,
      more.is_replaced && "replaced by a restart",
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
