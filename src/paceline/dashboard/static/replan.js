// Changing the batch size, the length or a mixture's weights. The run works out the new plan, which
// is shown before it can be confirmed.

import { Answer, ask, send } from "./commands.js";
import { announce, byId, el, hide, keep, write } from "./dom.js";
import { blocks, stepsOf, summary } from "./timeline.js";
import { count, isLive } from "./words.js";

const CHANGES = ["replan", "rewind", "reopen"]; // the events that make a preview stale
const [opener, form, preview, apply] = ["change-plan", "replan", "preview", "apply"].map(byId);
const { batch_size: size, length_given: length, unit } = form.elements;
const answer = new Answer(opener);

let run = null;
let weights = [];
let asked = null; // the values of the preview, for as long as they are those in the form
let previewed = null; // the plan's `revision`, and the journal's count of `entries`, at the preview
let confirmed = null; // the id of the command that Confirm has sent

export function showReplan(latest) {
  const isOther = latest.name !== run?.name;
  run = latest;
  const { plan, total_steps, started } = run.status;
  if (isOther) close();
  size.placeholder = plan.batch_size ?? "varies";
  const now = { epochs: plan.epochs, steps: total_steps }[unit.value];
  length.placeholder = now ? count(now) : "";
  weights = keep(byId("weights"), Object.keys(plan.weights ?? {}), weight);
  for (const { name, input } of weights) input.placeholder = plan.weights[name];

  const lastEntry = run.journal.entries.findLast(({ event }) => CHANGES.includes(event))?.number;
  const told = (done) => (done ? `Plan changed at step ${count(done.answer.step)}` : "");
  const last = answer.show(run.name, "plan", told, { lastEntry, start: started });
  if (last.id === confirmed && last.state === "done") close();
  if (lastEntry >= previewed?.entries) {
    forget();
    say("refused", "The plan has changed since the preview. Preview again.");
  }
}

function weight(name) {
  const input = el("input", { inputMode: "decimal", autocomplete: "off" });
  return { name, input, node: el("label", {}, el("span", {}, `Weight of ${name}`), input) };
}

function given() {
  const fields = [
    ["batch_size", size],
    [unit.value, length],
  ];
  fields.push(...weights.map(({ name, input }) => [`weights.${name}`, input]));
  const pairs = fields.map(([key, input]) => [key, input.value.trim()]);
  return Object.fromEntries(pairs.filter(([, text]) => text));
}

function say(kind, text) {
  byId("replan-state").className = kind;
  announce(byId("replan-state"), text);
}

function forget() {
  asked = previewed = confirmed = null;
  say("", "");
  hide(preview, true, size);
}

function close() {
  forget();
  form.reset();
  hide(form, true, opener);
  opener.ariaExpanded = "false";
}

function showPreview({ step, epochs, text, warnings }) {
  const steps = Math.max(stepsOf(epochs), stepsOf(run.journal.epochs));
  for (const [id, rows] of [
    ["old-plan", run.journal.epochs],
    ["new-plan", epochs],
  ]) {
    write(byId(id).querySelector("small"), summary(rows));
    byId(id).lastElementChild.replaceChildren(...blocks(rows, steps, "div"));
  }
  write(preview.querySelector("pre"), text);
  announce(byId("plan-warnings"), warnings.map((each) => `Warning: ${each}.`).join("\n"));
  const drift = " The run goes on meanwhile, so the counts will shift; pause it to get just these.";
  const isRunning = run.status.status === "running";
  write(byId("as-of"), `If it is changed at step ${count(step)}.${isRunning ? drift : ""}`);
  preview.hidden = false;
}

byId("plan").append(answer.node);

opener.onclick = () => {
  if (!form.hidden) return close();
  form.hidden = false;
  opener.ariaExpanded = "true";
  size.focus();
};
form.oninput = () => {
  forget();
  showReplan(run);
};
form.onkeydown = ({ key }) => void (key === "Escape" && close());
form.onsubmit = async (event) => {
  event.preventDefault();
  if (JSON.stringify(given()) === JSON.stringify(asked) && preview.hidden) return; // it waits
  forget();
  const values = (asked = given());
  answer.dismiss();
  say("waiting", isLive(run.status.status) ? "Waiting for the step to end…" : "Counting…");
  try {
    const found = await ask(run.name, { command: "preview", values }, () => asked === values);
    if (asked !== values) return;
    say("", "");
    previewed = { revision: found.answer.revision, entries: found.entries };
    showPreview(found.answer);
  } catch (error) {
    if (asked !== values) return;
    asked = null;
    say("refused", error.message);
  }
};
apply.onclick = async () => {
  const command = { command: "replan", values: asked, revision: previewed.revision };
  forget(); // the form stays until the run has agreed
  confirmed = (await send(run.name, "plan", command)).id ?? null;
  showReplan(run);
};
