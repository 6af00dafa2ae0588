// What happened to the open run, newest first.

import { byId, el, fill, write } from "./dom.js";
import { count, describe } from "./words.js";

const MOST = 500;
const BY = { loop: "by the loop", signal: "by a signal" };

export function showJournal({ name, journal, status }) {
  const shown = journal.slice(-MOST).reverse();
  // After a resume from an earlier checkpoint, or in a replay, settings wait for their step.
  const ahead = shown.map(
    ({ event, by, step }) =>
      ["set", "replan"].includes(event) && by === "outside" && step > status.next_step,
  );
  const rows = () => shown.map((entry, place) => row(entry, ahead[place]));
  fill(byId("journal"), [name, shown, ahead], rows);
  write(
    byId("journal-count"),
    journal.length > MOST ? `last ${MOST} of ${count(journal.length)}` : "",
  );
}

function row(entry, isAhead) {
  const date = new Date(entry.time * 1000);
  const time = date.toLocaleTimeString([], {
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
  });
  const note = isAhead ? "still ahead" : BY[entry.by];
  return el(
    entry.event === "set" ? "li.set" : "li",
    {},
    el("span.step", { title: "step" }, count(entry.step)),
    el("span.what", {}, describe(entry), note && el("small", {}, ` ${note}`)),
    el("time", { title: date.toLocaleString(), dateTime: date.toISOString() }, time),
  );
}
