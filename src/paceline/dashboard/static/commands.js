// Commands to a run. The server keeps them, so each belongs to its run, in every tab and after a
// reload. Each names the `widget` that shows its answer.

import { get, post, remembered } from "./api.js";
import { el, hide, write } from "./dom.js";

const WAITING = "Waiting for the step to end…";
const UNKNOWN =
  "The server has gone without an answer. If it was killed, the run may still take this command, " +
  "up to 60 s after it was sent; the journal will tell.";

const read = remembered("commands");
const unsent = new Map(); // by run and widget: why the server did not take a command
let commands = [];
let changes = 0; // that this page has made to the list
let isServerGone = false;
let afterChange = () => {};

const isWaiting = (command) => command.state === "waiting";

export const onCommand = (listener) => (afterChange = listener);

export const hasWaiting = (run) => commands.some((each) => each.run === run && isWaiting(each));

/** Fetch the list if any waits, or if the `stamps` from other answers have changed. */
export async function readCommands(stamps) {
  const [before, sent] = [JSON.stringify([commands, isServerGone]), changes];
  try {
    const { list } = await read({}, [stamps, changes, commands.some(isWaiting) && Date.now()]);
    if (sent === changes) commands = list;
    isServerGone = false;
  } catch {
    isServerGone = true; // the poll of the runs says so
  }
  if (JSON.stringify([commands, isServerGone]) !== before) afterChange();
}

/** The command as it stands, or the step of a snapshot that it `would_replace`. */
export async function send(run, widget, command) {
  const key = JSON.stringify([run, widget]);
  unsent.delete(key);
  try {
    const sent = await post("command", { run }, { ...command, widget });
    if ("would_replace" in sent) return sent;
    commands = [...commands.filter(({ id }) => id !== sent.id), sent];
    return sent;
  } catch (error) {
    unsent.set(key, { state: "refused", message: `Not sent: ${error.message}` });
    return {};
  } finally {
    changes += 1;
    afterChange();
  }
}

/** Gives the `answer` and the journal's count of `entries`. Unless `isWanted()`, it withdraws. */
export async function ask(run, question, isWanted) {
  let asked = await post("command", { run }, question);
  while (isWaiting(asked) && isWanted()) {
    await new Promise((resolve) => setTimeout(resolve, 200));
    asked = await get("answer", { number: asked.id });
  }
  if (isWaiting(asked)) await post("cancel", { number: asked.id });
  if (asked.state === "refused") throw new Error(asked.message.replace(/^\w+ was refused: /, ""));
  return asked;
}

/** How the last command of a widget stands, with a button that withdraws it while it waits. */
export class Answer {
  #own = [];
  #key = null;
  #dismissed = null;

  /** `heir` gets the focus when that button goes. */
  constructor(heir) {
    this.heir = heir;
    this.output = el("output");
    this.cancel = el("button.small", { type: "button", hidden: true }, "Cancel");
    this.cancel.onclick = async () => {
      const withdraw = ({ id }) => post("cancel", { number: id }).catch(() => {});
      await Promise.all(this.#own.filter(isWaiting).map(withdraw));
    };
    this.node = el("div.answer", {}, this.output, this.cancel);
  }

  /** An answer is stale if it is older than the journal's `lastEntry` or the run's `start`. */
  show(run, widget, textIfDone, { lastEntry, start } = {}) {
    this.#key = JSON.stringify([run, widget]);
    this.#own = commands.filter((each) => each.run === run && each.widget === widget);
    const isCurrent = ({ id, entries, started }) =>
      id !== this.#dismissed && !(entries <= lastEntry) && !(started < start);
    const last = unsent.get(this.#key) ?? this.#own.findLast(isWaiting) ?? this.#own.at(-1);
    const shown = last && (isWaiting(last) || isCurrent(last)) ? last : { state: "none" };
    const texts = {
      none: () => textIfDone(null),
      done: () => textIfDone(shown),
      waiting: () => (isServerGone ? UNKNOWN : WAITING),
      refused: () => shown.message,
    };
    this.output.className = shown.state;
    write(this.output, texts[shown.state]());
    hide(this.cancel, !isWaiting(shown) || isServerGone, this.heir);
    return shown;
  }

  /** Stop showing a refusal. */
  dismiss() {
    unsent.delete(this.#key);
    this.#dismissed = this.#own.at(-1)?.id ?? null;
  }
}
