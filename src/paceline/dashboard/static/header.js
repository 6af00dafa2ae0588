// How the open run stands, and the buttons that pause, resume, save and stop it.

import { send, url } from "./api.js";
import { byId, tell, write } from "./dom.js";
import { count, duration, isLive, plural } from "./words.js";

const DONE = { pause: "Paused", resume: "Resumed", snapshot: "Saved", stop: "Stopped" };
const SLOW = 15; // seconds without a report, before the page says so
const [snapshotName, snapshotButton] = byId("snapshot").elements;

let name = null;
let afterCommand = () => {};

export const onCommand = (listener) => (afterCommand = listener);

export function showHeader(run) {
  const { status } = run.status;
  if (run.name !== name) tell(byId("answer"), "", "");
  name = run.name;
  document.title = `${run.label} · ${status} · paceline`;
  byId("run").style.setProperty("--color", `var(${run.color})`);
  write(byId("name"), run.label);
  write(byId("status"), status);
  write(byId("facts"), facts(run));
  write(byId("ending"), ending(run));
  byId("ending").hidden = !byId("ending").textContent;
  byId("status").dataset.status = byId("ending").dataset.status = status;
  byId("pause").hidden = status !== "running";
  byId("resume").hidden = status !== "paused";
  byId("stop").hidden = byId("snapshot").hidden = !isLive(status);
  byId("csv").href = url("csv", { run: name });
}

function facts({ status: { status, next_step, total_steps, epoch, ...times }, parent }) {
  const silence = Date.now() / 1000 - times.updated;
  const isRunning = status === "running";
  const step = `Step ${count(next_step)}${total_steps ? ` of ${count(total_steps)}` : ""}`;
  const parts = [
    status === "finished" ? plural(next_step, "step") : step,
    epoch !== null && status !== "finished" && `epoch ${count(epoch)}`,
    times.seconds > 0 && `${duration(times.seconds)} of training`,
    isRunning && times.seconds_left !== null && `about ${duration(times.seconds_left)} left`,
    isRunning && times.updated && silence > SLOW && `last report ${duration(silence)} ago`,
    parent && `from ${parent}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Why a run that has not finished is not running, and what to do about it. */
function ending({ status: { status, reason, next_step, checkpoint } }) {
  if (isLive(status) || status === "finished") return "";
  if (status === "new") {
    return `Nothing has run here yet. Point your script at this folder, and it starts from step ${count(next_step)}.`;
  }
  const what =
    status === "dead"
      ? `Its process vanished after step ${count(next_step)}, without a word.`
      : `${status[0].toUpperCase()}${status.slice(1)} at step ${count(next_step)} (${reason}).`;
  if (status === "stopped" && reason !== "from outside") {
    return `${what} With reopen=True it can go on.`;
  }
  return `${what} Start it again, and it goes on from step ${count(checkpoint ?? 0)}.`;
}

async function command(button, command, details = {}) {
  const run = name;
  const say = (kind, text) => run === name && tell(byId("answer"), kind, text);
  button.disabled = true;
  say("waiting", "Waiting for the step to end…");
  try {
    say("done", `${DONE[command]} at step ${count(await send(run, { command, ...details }))}`);
  } catch (error) {
    say("refused", error.message);
  }
  button.disabled = false;
  afterCommand();
}

byId("pause").onclick = () => command(byId("pause"), "pause");
byId("resume").onclick = () => command(byId("resume"), "resume");
byId("stop").onclick = () => {
  // The page cannot start a run again, and on a cluster that means queueing.
  if (confirm(`Save and stop ${byId("name").textContent}?`)) command(byId("stop"), "stop");
};
byId("snapshot").onsubmit = (event) => {
  event.preventDefault();
  command(snapshotButton, "snapshot", { name: snapshotName.value.trim() || null });
};
