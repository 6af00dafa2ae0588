// A field for each rate, scale, weight decay and knob, with the step at which it took effect.

import { send } from "./api.js";
import { byId, el, fill, tell } from "./dom.js";
import { count, isLive, number } from "./words.js";

const LABELS = { lr: "Learning rate", lr_scale: "Rate scale", weight_decay: "Weight decay" };
const target = byId("target");

let run = null;
let fields = [];
let afterSet = () => {};

export const onSet = (listener) => (afterSet = listener);

target.onchange = () => showSettings(run);

export function showSettings(latest) {
  run = latest;
  const { optimizers, knobs } = run.status;
  const targets = Object.entries(optimizers).flatMap(([name, groups]) => [
    name,
    ...Array.from({ length: groups > 1 ? groups : 0 }, (_, group) => `${name}.${group}`),
  ]);
  fill(target, targets, () => targets.map((name) => new Option(name, name)));
  target.hidden = targets.length < 2;

  const own = targets.length ? Object.entries(LABELS) : [];
  const specs = [
    ...own.map(([field, label]) => ({ key: `${target.value}.${field}`, label, field })),
    ...Object.entries(knobs).map(([key, value]) => ({ key, label: key, kind: typeof value })),
  ];
  fill(byId("fields"), [run.name, specs], () => {
    fields = specs.map((spec) => new Field(spec));
    return fields.map((field) => field.form);
  });
  byId("no-fields").hidden = specs.length > 0;
  for (const field of fields) field.show();
}

class Field {
  #answer = null; // [kind, text] while a command waits, and after it was refused

  constructor({ key, label, field, kind = "number" }) {
    Object.assign(this, { key, field, kind });
    this.input = el("input", { autocomplete: "off", spellcheck: false, required: true });
    this.input.oninput = () => this.#say(null);
    this.lift = el("button", { type: "button", onclick: () => this.#send(null) }, "Lift");
    this.lift.title = "Give this setting back to the script";
    this.output = el("output");
    const parts = [el("label", {}, el("span", {}, label), this.input), el("button", {}, "Set")];
    this.fieldset = el("fieldset", {}, ...parts, this.lift);
    this.form = el("form.field", { ariaLabel: label }, this.fieldset, this.output);
    this.form.onsubmit = (event) => {
      event.preventDefault();
      this.#send(this.#typed());
    };
  }

  show() {
    const { status, settings } = run.status;
    const value = settings[this.key];
    this.fieldset.disabled = !isLive(status);
    this.form.classList.toggle("set", value !== undefined);
    this.lift.hidden = value === undefined;
    this.input.placeholder = String(value ?? this.#unset());
    tell(this.output, ...(this.#answer ?? ["done", this.#history(value)]));
  }

  /** The value in use while this key is not set, where the run reports it. */
  #unset() {
    const { rates, knobs, settings, optimizers } = run.status;
    if (!this.field) return knobs[this.key];
    const isGroup = !Object.hasOwn(optimizers, target.value);
    const optimizer = isGroup ? target.value.replace(/\.\d+$/, "") : target.value;
    if (this.field !== "lr") {
      return settings[`${optimizer}.${this.field}`] ?? (this.field === "lr_scale" ? 1 : "script’s");
    }
    // A first group's rate goes by the optimizer's name, or by "lr" if there is one optimizer.
    const rate = rates[this.key] ?? rates[`${optimizer}.lr`] ?? rates.lr;
    return rate === undefined ? "script’s" : number(rate);
  }

  /** From the journal, so that it also tells of changes made in a shell or by the loop. */
  #history(value) {
    const changes = run.journal.filter(
      ({ event, step, values }) =>
        event === "set" && step <= run.status.next_step && Object.hasOwn(values, this.key),
    );
    const last = changes.findLast(({ values }) => values[this.key] === (value ?? null));
    if (value === undefined) {
      return last && last === changes.at(-1) ? `Lifted at step ${count(last.step)}` : "";
    }
    return last ? `${value} since step ${count(last.step)}` : String(value);
  }

  /** Text that is not of the field's kind is sent as it is, and the run says what is wrong. */
  #typed() {
    const text = this.input.value;
    const word = text.trim().toLowerCase();
    if (this.kind === "number" && word && Number.isFinite(Number(word))) return Number(word);
    if (this.kind === "boolean" && ["true", "false"].includes(word)) return word === "true";
    return text;
  }

  async #send(value) {
    this.#say(["waiting", "Waiting for the step to end…"]);
    try {
      const step = await send(run.name, { command: "set", values: { [this.key]: value } });
      this.#answer = null;
      this.input.value = "";
      const what = value === null ? "Lifted at" : `${value} since`;
      tell(this.output, "done", `${what} step ${count(step)}`);
    } catch (error) {
      this.#say(["refused", error.message]);
    }
    afterSet();
  }

  #say(answer) {
    this.#answer = answer;
    this.show();
  }
}
