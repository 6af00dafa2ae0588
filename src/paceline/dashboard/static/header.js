// How the open run stands, and the buttons that pause, resume, save and stop it.

import { url } from "./api.js";
import { Answer, send } from "./commands.js";
import { byId, hide, write } from "./dom.js";
import { openStep } from "./view.js";
import { count, duration, isLive, plural } from "./words.js";

const DONE = { pause: "Paused", resume: "Resumed", snapshot: "Saved", stop: "Stopped" };
const SLOW = 15; // seconds without a report, before the page says so
const [title, toggle, stop, snapshot] = ["name", "toggle", "stop", "snapshot"].map(byId);
const [snapshotName] = snapshot.elements;
const answer = new Answer(toggle);

let run = null;

export function showHeader(latest) {
  if (latest.name !== run?.name) snapshotName.value = "";
  run = latest;
  const { status } = run.status;
  write(title, run.label);
  write(byId("status"), status);
  write(byId("facts"), facts(run));
  const { not_finite_since: since, next_step } = run.status;
  const notFinite = `The weights have not been finite since step ${count(since)}.`;
  showNotice("not-finite", since === null ? "" : notFinite, since);
  showNotice("ending", ending(run), status === "failed" ? next_step : null);
  byId("status").dataset.status = byId("ending").dataset.status = status;
  write(toggle, status === "paused" ? "Resume" : "Pause");
  const staleness = { lastEntry: run.last_status_change, start: run.status.started };
  const textIfDone = (done) => (done && status !== "dead" ? told(done) : "");
  answer.show(run.name, "header", textIfDone, staleness);
  for (const control of [toggle, stop, snapshot]) hide(control, !isLive(status), title);
  byId("csv").href = url("page/csv", { run: run.name });
}

/** Its button opens the `step`, if there is one. */
function showNotice(id, text, step) {
  const [output, button] = byId(id).children;
  byId(id).hidden = !text;
  write(output, text);
  button.hidden = step === null;
  button.onclick = () => openStep(run.name, step);
}

function told({ command, name, answer }) {
  return `${DONE[command]}${name ? ` “${name}”` : ""} at step ${count(answer.step)}`;
}

const parentOf = ({ parent, origin }) => parent ?? origin.parent.replace(/^(\.\.\/)+/, "");

function facts(run) {
  const { status, next_step, total_steps, epoch, ...times } = run.status;
  const silence = Date.now() / 1000 - times.updated;
  const isRunning = status === "running";
  const word = status === "new" ? "Starts at step" : "Step";
  const step = `${word} ${count(next_step)}${total_steps ? ` of ${count(total_steps)}` : ""}`;
  const parts = [
    status === "finished" ? plural(next_step, "step") : step,
    epoch !== null && status !== "finished" && `epoch ${count(epoch)}`,
    times.seconds > 0 && `${duration(times.seconds)} of training`,
    isRunning && times.seconds_left !== null && `about ${duration(times.seconds_left)} left`,
    isRunning && times.updated && silence > SLOW && `last report ${duration(silence)} ago`,
    run.origin && `${run.origin.event} of ${parentOf(run)}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Why a run that has not finished is not running, and what to do about it. */
function ending(run) {
  const { status, reason, next_step, checkpoint } = run.status;
  if (isLive(status) || status === "finished") return "";
  if (status === "new") return unstarted(run);
  const what =
    status === "dead"
      ? `Its process vanished after step ${count(next_step)}, without a word.`
      : `${status[0].toUpperCase()}${status.slice(1)} at step ${count(next_step)} (${reason}).`;
  if (run.is_complete) return `${what} With reopen=True it can go on.`;
  return `${what} Start it again, and it goes on from step ${count(checkpoint ?? 0)}.`;
}

function unstarted(run) {
  const [start, { event, step }] = [run.status.next_step, run.origin ?? {}];
  const how = `Run your script on this folder, and it starts from step ${count(start)}`;
  if (!event || run.last_status_change >= 0) return `No process has reported on this run. ${how}.`;
  const what = `This ${event} has not been started.`;
  if (event === "replay") return `${what} ${how}, with all changes of ${parentOf(run)}.`;
  const copied = start ? ` Its metrics so far are those of ${parentOf(run)}.` : "";
  const repeats = step > start ? `. Up to step ${count(step)} it repeats that run` : "";
  return `${what}${copied} ${how}${repeats}.`;
}

answer.output.id = "answer";
byId("commands").append(answer.node);

toggle.onclick = (event) => {
  // The second click of a double click would find the button changed, and undo the first.
  if (event.detail < 2) send(run.name, "header", { command: toggle.textContent.toLowerCase() });
};
toggle.onkeydown = (event) => !(event.repeat && event.key === "Enter");
stop.onclick = () => {
  // The page cannot start a run again, and on a cluster that means queueing.
  if (confirm(`Save and stop ${run.label}?`)) send(run.name, "header", { command: "stop" });
};
snapshot.onsubmit = async (event) => {
  event.preventDefault();
  const [{ name }, command] = [
    run,
    { command: "snapshot", name: snapshotName.value.trim() || null },
  ];
  const { would_replace: step } = await send(name, "header", command);
  if (step === undefined) return;
  if (confirm(`Replace the snapshot “${command.name}” of step ${count(step)}?`)) {
    send(name, "header", { ...command, replace: true });
  }
};
