// The panel for one step of one run: its exact values, its samples, and a way to skip it.

import { get } from "./api.js";
import { ask, send } from "./commands.js";
import { announce, byId, el, write } from "./dom.js";
import { onChange, open, view } from "./view.js";
import { count, isLive, plural } from "./words.js";

const [panel, values, samples, redo] = ["step", "step-values", "step-samples", "redo"].map(byId);

let shown = null; // {run, step}, and the `checkpoint` before it

/** `run` has a `name`, a `label`, a `color`, a `status` and a `next_step`. */
export async function inspect(run, step) {
  const asked = (shown = { run, step, opened: view.run });
  const isWanted = () => shown === asked && panel.open;
  panel.style.setProperty("--color", run.color);
  write(byId("step-title"), `Step ${count(step)}`);
  write(byId("step-run"), run.label);
  values.replaceChildren();
  redo.hidden = true;
  note("");
  samples.replaceChildren();
  if (!panel.open) panel.show();
  try {
    const row = await get("row", { run: run.name, number: step });
    if (!isWanted()) return;
    values.replaceChildren(...row.values.map(([name, text]) => copyable(name, text)));
    if (!row.values.length) values.append(el("p.hint", {}, "Nothing was logged at this step."));
    asked.checkpoint = row.checkpoint;
    redo.hidden = row.checkpoint === null;
    if (redo.hidden) note("It cannot be skipped, as no checkpoint from before it is left.");
    await showSamples(asked, isWanted);
  } catch (error) {
    if (isWanted()) samples.replaceChildren(el("p.hint", {}, error.message));
  }
}

const note = (text) => announce(byId("step-note"), text);

async function showSamples({ run, step }, isWanted) {
  if (!isLive(run.status)) {
    const text = `Only a live run can name its samples. In Python, run.plan.batch(${step}) reads them.`;
    return samples.append(el("p.hint", {}, text));
  }
  samples.append(el("p.hint", {}, "Asking the run for its samples…"));
  const found = await ask(run.name, { command: "samples", step }, isWanted);
  if (!isWanted()) return;
  const listed = found.sources.reduce((total, [, indices]) => total + indices.length, 0);
  const part = listed < found.count ? `, the first ${count(listed)}` : "";
  samples.replaceChildren(
    el("h3", {}, `Indices of its ${plural(found.count, "sample")}${part}`),
    ...found.sources.map(([source, indices]) =>
      copyable(source ? `${source} (${count(indices.length)})` : "", indices.join(", ")),
    ),
  );
  if (found.skipped) {
    redo.hidden = true;
    note("This step is skipped already: these samples took the place of its own.");
  }
}

function copyable(name, text) {
  const code = el("code", {}, text);
  const button = el("button.small", { ariaLabel: `Copy ${name || "indices"}` }, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(code); // which is all that a page served over HTTP may do
    await navigator.clipboard?.writeText(text).then(
      () => write(button, "Copied"),
      () => {},
    );
  };
  return el("div.copyable", {}, name && el("span", {}, name), code, button);
}

redo.onclick = () => {
  const { run, step, checkpoint } = shown;
  const then = isLive(run.status)
    ? "It trains on from there"
    : "Started again, it trains from there";
  const question =
    `Rewind ${run.label} to its checkpoint at step ${count(checkpoint)}?\n\n` +
    `${then}, with other samples in step ${count(step)}. ` +
    "Its later metrics and checkpoints move to the folder “abandoned”.";
  if (!confirm(question)) return;
  panel.close();
  open(run.name);
  send(run.name, "header", { command: "redo", step });
};
byId("step-before").onclick = () => inspect(shown.run, Math.max(shown.step - 1, 0));
byId("step-after").onclick = () => inspect(shown.run, shown.step + 1);
byId("step-close").onclick = () => panel.close();
addEventListener("keydown", ({ key }) => key === "Escape" && panel.close());
onChange(() => shown?.opened !== view.run && panel.close());
