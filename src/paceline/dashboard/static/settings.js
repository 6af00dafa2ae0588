// A field for each rate, scale, weight decay and knob, with what the run is really using.

import { Answer, send } from "./commands.js";
import { byId, el, fill, hide, keep, write } from "./dom.js";
import { change, view } from "./view.js";
import { brief, count, typed } from "./words.js";

const LABELS = { lr: "Learning rate", lr_scale: "Rate scale", weight_decay: "Weight decay" };
const target = byId("target");

let run = null;

target.onchange = () => change({ group: target.value }, { quietly: true });

export function showSettings(latest) {
  run = latest;
  const targets = Object.keys(run.status.optimizers).flatMap((name) =>
    groupsOf(name).length > 1 ? [name, ...groupsOf(name)] : [name],
  );
  fill(target, targets, () => targets.map((name) => new Option(name, name)));
  target.value = targets.includes(view.group) ? view.group : targets[0];
  target.hidden = targets.length < 2;

  const own = targets.length ? Object.entries(LABELS) : [];
  const specs = [
    ...own.map(([field, label]) => override(target.value, field, label)),
    ...run.knobs.map(([key, , usual]) => knob(key, usual)),
  ];
  const keys = specs.map(({ key }) => JSON.stringify([run.name, key]));
  const fields = keep(byId("fields"), keys, (key) => new Field(specs[keys.indexOf(key)]));
  fields.forEach((field, at) => field.show(specs[at]));
  byId("no-fields").hidden = specs.length > 0;
}

const setting = (key) =>
  Object.hasOwn(run.status.settings, key) ? run.status.settings[key] : undefined;
const isOptimizer = (name) => Object.hasOwn(run.status.optimizers, name);
const optimizerOf = (name) => (isOptimizer(name) ? name : name.replace(/\.\d+$/, ""));

function groupsOf(name) {
  if (!isOptimizer(name)) return [name];
  return Array.from({ length: run.status.optimizers[name] }, (_, group) => `${name}.${group}`);
}

/** What the journal will still set, as after a rewind: "5 from step 99". */
function ahead(key) {
  const told = ({ step, values: { [key]: value } }) =>
    `${value === null ? "Lifted" : typed(value)} from step ${count(step)}`;
  const isOwn = ({ event, values }) => event === "set" && Object.hasOwn(values, key);
  return run.status.ahead.filter(isOwn).map(told);
}

function knob(key, usual) {
  const canLift = (setting(key) ?? null) !== null || ahead(key).length > 0;
  return { key, label: key, unset: typed(usual), notes: ahead(key), canLift };
}

/** What is set for a group. Its own key wins over its optimizer's, even if that lifts it. */
function inForce(group, field) {
  const own = setting(`${group}.${field}`);
  return (own === undefined ? setting(`${optimizerOf(group)}.${field}`) : own) ?? null;
}

/** What a group trains with, as text. */
function inUse(group, field) {
  const { rates, groups } = run.status;
  // A first group's rate goes by the optimizer's name, or by "lr" if there is one optimizer.
  const rate = rates[`${group}.lr`] ?? rates[`${optimizerOf(group)}.lr`] ?? rates.lr;
  const own = { lr: rate, lr_scale: 1, weight_decay: groups[group]?.weight_decay }[field];
  return inForce(group, field) ?? (own === undefined ? "script’s" : brief(own));
}

/** The field of an optimizer or of a group, with notes on all that its value alone would hide. */
function override(name, field, label) {
  const [key, groups, wider] = [`${name}.${field}`, groupsOf(name), optimizerOf(name)];
  const inherited = name === wider ? undefined : setting(`${wider}.${field}`);
  const listed = (some) => some.map((group) => group.split(".").at(-1)).join(", ");
  const values = groups.map((group) => inUse(group, field));
  const isUniform = new Set(values).size === 1;
  const notes = groups.map((group, at) => {
    const own = group === name ? undefined : setting(`${group}.${field}`);
    const why = own === undefined ? "" : own === null ? " (exempt)" : " (set for this group)";
    const differs = setting(key) === undefined && !isUniform;
    return (why || differs) && `Group ${listed([group])}: ${values[at]}${why}`;
  });
  if (inherited !== undefined && setting(key) === undefined) notes.push(`Set for all of ${wider}`);
  if (inherited !== undefined && setting(key) === null) {
    notes.push(`Exempt from the ${inherited} of ${wider}`);
  }
  const isScaled = (group) => inForce(group, "lr_scale") !== null;
  const hidden = groups.filter((group) => isScaled(group) && inForce(group, "lr") !== null);
  const where = hidden.length < groups.length ? ` in group ${listed(hidden)}` : "";
  const { lr, configured_lr } = run.status.groups[groups[0]] ?? {};
  if (field === "lr_scale" && hidden.length) notes.push(`Ignored${where} while the rate is set`);
  if (field === "lr" && hidden.length) notes.push(`It hides the rate scale${where}`);
  if (field === "lr" && isUniform) {
    const isChanged = inForce(groups[0], "lr") !== null || isScaled(groups[0]);
    if (isChanged && lr !== undefined) notes.push(`The script’s is ${brief(lr)}`);
    if ((configured_lr ?? lr) !== lr) notes.push(`Configured as ${brief(configured_lr)}`);
  }
  notes.push(...ahead(key));
  for (const other of [wider, ...groups].filter((each) => each !== name)) {
    notes.push(...ahead(`${other}.${field}`).map((note) => `${note}, for ${other}`));
  }
  const canLift =
    groups.some((group) => inForce(group, field) !== null) ||
    [name, ...groups].some((each) => ahead(`${each}.${field}`).length);
  return {
    key,
    label,
    unset: isUniform ? values[0] : "by group",
    notes: notes.filter(Boolean),
    canLift,
  };
}

class Field {
  #sent = null; // the `id` of the last command, and the `text` that it took from the input

  constructor({ key, label }) {
    this.key = key;
    this.input = el("input", { autocomplete: "off", spellcheck: false });
    this.input.oninput = () => {
      this.answer.dismiss();
      showSettings(run);
    };
    this.lift = el("button", { type: "button", onclick: () => this.#send(null) }, "Lift");
    this.lift.title = "Give this setting back to the script";
    this.answer = new Answer(this.input);
    this.notes = el("small.notes");
    const parts = [el("label", {}, el("span", {}, label), this.input), el("button", {}, "Set")];
    const row = el("fieldset", {}, ...parts, this.lift);
    this.node = el("form.field", { ariaLabel: label }, row, this.answer.node, this.notes);
    this.node.onsubmit = (event) => {
      event.preventDefault();
      this.#send(this.input.value);
    };
  }

  show({ unset, notes, canLift }) {
    const value = setting(this.key) ?? null;
    const entries = new Map(run.last_set).get(this.key) ?? [];
    const lastEntry = Math.max(-1, ...entries.map((entry) => entry.number));
    const [widget, staleness] = [`set ${this.key}`, { lastEntry, start: run.status.started }];
    const last = this.answer.show(run.name, widget, () => this.#since(entries), staleness);
    if (last.state === "done" && last.id === this.#sent?.id) {
      if (this.input.value === this.#sent.text) this.input.value = "";
      this.#sent = null;
    }
    this.node.classList.toggle("set", value !== null);
    hide(this.lift, !canLift, this.input);
    this.input.placeholder = value === null ? unset : typed(value);
    // Only a knob of text can be set to nothing.
    this.input.required = !run.knobs.some(([key, kind]) => key === this.key && kind === "text");
    write(this.notes, notes.join("\n"));
  }

  /** From the journal, so that it also tells of changes made in a shell or by the loop. */
  #since(entries) {
    const value = setting(this.key) ?? null;
    const last = entries.findLast(({ values }) => values[this.key] === value);
    if (value === null)
      return last && last === entries.at(-1) ? `Lifted at step ${count(last.step)}` : "";
    return last ? `${typed(value)} since step ${count(last.step)}` : typed(value);
  }

  /** It travels as text, and the run says what is wrong with it. */
  async #send(text) {
    const command = { command: "set", values: { [this.key]: text } };
    this.#sent = { text, id: (await send(run.name, `set ${this.key}`, command)).id };
    showSettings(run);
  }
}
