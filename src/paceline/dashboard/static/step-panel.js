// The panel for one step of one run: its exact values, its samples, what `paceline debug` found
// there, and a way to skip it.

import { get, remembered } from "./api.js";
import { Answer, ask, send } from "./commands.js";
import { debugReport } from "./debug.js";
import { announce, byId, copyable, el, fill, hide, write } from "./dom.js";
import { change, openStep, view } from "./view.js";
import { count, isLive, plural } from "./words.js";

const [panel, rewind] = ["step", "rewind"].map(byId);
const [values, samples, debug] = ["step-values", "step-samples", "step-debug"].map(byId);
const answer = new Answer(byId("step-close"));
const read = remembered("step");
const hint = (text) => el("p.hint", {}, text);

let current = null; // the `run` and the `step`
let samplesOf = null; // what the samples were asked for

/** Open the panel at the link's step of a run, which has a `label` and a `color`, or close it. */
export function showStep(run) {
  const step = Number(view.step);
  if (!run || !view.step) {
    current = samplesOf = null;
    return panel.close();
  }
  if (run.name !== current?.run.name || step !== current.step) {
    for (const part of [values, debug]) fill(part, null, () => []);
    samples.replaceChildren();
    samplesOf = null;
    hide(rewind, true, byId("step-close"));
    announce(byId("step-note"), "");
  }
  current = { run, step };
  panel.style.setProperty("--color", run.color);
  write(byId("step-title"), `Step ${count(step)}`);
  write(byId("step-run"), run.label);
  const told = (done) => `Rewound to step ${count(done.answer.step)}, to skip step ${count(step)}`;
  answer.show(run.name, `step ${step}`, (done) => (done ? told(done) : ""));
  if (!panel.open) panel.show();
}

export async function readStep() {
  if (!current) return;
  const { run, step } = current;
  const found = await read({ run: run.name, number: step }, run.stamp);
  if (run.name !== current?.run.name || step !== current.step) return;
  fill(values, found.values, () =>
    found.values.length
      ? found.values.map(([name, text]) => copyable(name, text))
      : [hint("Nothing was logged at this step.")],
  );
  fill(debug, found.debug, () => (found.debug ? debugReport(run.name, step, found.debug) : []));
  hide(rewind, Boolean(found.refusal), byId("step-close"));
  announce(byId("step-note"), found.refusal ?? "");
  showSamples(run, step, [isLive(run.status), found.refusal]);
}

/** They are asked for again only if their `state` changes, as it does when the step is skipped. */
async function showSamples(run, step, state) {
  const key = JSON.stringify([run.name, step, state]);
  if (key === samplesOf) return;
  samplesOf = key;
  const show = (...nodes) => key === samplesOf && samples.replaceChildren(...nodes);
  if (!isLive(run.status)) {
    const how = `In Python, paceline.load_plan(path, plan).indices(${step}) gives them.`;
    return show(hint(`Only a live run can list a step’s dataset indices. ${how}`));
  }
  show(hint("Asking the run for its samples…"));
  try {
    const asked = await ask(run.name, { command: "samples", step }, () => key === samplesOf);
    if (asked.answer) show(...listOf(asked.answer));
  } catch (error) {
    show(hint(error.message));
  }
}

function listOf({ sources, count: total }) {
  const listed = sources.reduce((sum, [, indices]) => sum + indices.length, 0);
  const part = listed < total ? `, the first ${count(listed)}` : "";
  return [
    el("h3", {}, `Indices of its ${plural(total, "sample")}${part}`),
    ...sources.map(([source, indices]) =>
      copyable(source ? `${source} (${count(indices.length)})` : "", indices.join(", "), "indices"),
    ),
  ];
}

function question(label, step, { status, checkpoint, snapshots }) {
  const then = {
    running: "It trains on from there",
    paused: "It stays paused. Once resumed, it trains on from there",
  };
  const names = snapshots.map((name) => `“${name}”`).join(", ");
  const among = names && `, with the snapshot${snapshots.length > 1 ? "s" : ""} ${names},`;
  const to = checkpoint ? `its checkpoint at step ${count(checkpoint)}` : "its very start, step 0";
  return (
    `Rewind ${label} to ${to}?\n\n` +
    `${then[status] ?? "Started again, it trains from there"}, ` +
    `with other samples in step ${count(step)}. ` +
    `Its later metrics and checkpoints${among} move to the folder “abandoned”.`
  );
}

rewind.after(answer.node);
rewind.onclick = async () => {
  const { run, step } = current;
  // The panel may have been open for long. The run goes to just this checkpoint, or refuses.
  const found = await get("step", { run: run.name, number: step }).catch((error) => ({
    refusal: error.message,
  }));
  announce(byId("step-note"), found.refusal ?? "");
  if (found.refusal || !confirm(question(run.label, step, found))) return;
  await send(run.name, `step ${step}`, { command: "rewind", step, checkpoint: found.checkpoint });
};
const close = () => change({ step: "", of: "" }, { quietly: true });
byId("step-before").onclick = () => openStep(current.run.name, Math.max(current.step - 1, 0));
byId("step-after").onclick = () => openStep(current.run.name, current.step + 1);
byId("step-close").onclick = close;
addEventListener("keydown", ({ key }) => key === "Escape" && panel.open && close());
