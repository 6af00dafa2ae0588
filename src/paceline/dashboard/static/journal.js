// What happened to the open run, newest first. Only entries that are new are fetched.

import { get } from "./api.js";
import { byId, el, keep, write } from "./dom.js";
import { count, describe } from "./words.js";

const MOST = 500;
const BY = { loop: "by the loop", signal: "by a signal", error: "after an error" };

let last = null; // the journal that was read

/** The run's `epochs`, the `marks` of its whole journal, and its last `entries`. */
export async function readJournal({ name, stamps }) {
  const known = last?.name === name ? last : { entries: [] };
  if (known.stamp === stamps.journal) return last;
  const fresh = await get("journal", { run: name, version: known.revision, number: known.count });
  const earlier = fresh.revision === known.revision ? known.entries : [];
  const entries = [...earlier, ...fresh.entries].slice(-MOST);
  return (last = { ...fresh, entries, name, stamp: stamps.journal });
}

export function showJournal({ journal, status }) {
  const entries = journal.entries.filter(({ event }) => event !== "rewound").reverse();
  const byKey = new Map(entries.map((entry) => [`${journal.revision} ${entry.number}`, entry]));
  const rows = keep(byId("journal"), [...byKey.keys()], (key) => row(byKey.get(key)));
  rows.forEach(({ note }, at) => write(note, noteOn(entries[at], status)));
  const total = count(journal.count);
  write(byId("journal-count"), journal.count > MOST ? `last ${MOST} of ${total}` : "");
}

function noteOn({ event, by, step, values, lasts, superseded = [], undone }, { status, ahead }) {
  if (undone) return "undone, as the run went back";
  if (superseded.length) {
    const isPart = superseded.length < Object.keys(values).length;
    return isPart ? `${superseded.join(" and ")} superseded` : "superseded";
  }
  // After a resume from an earlier checkpoint, or in a replay, changes wait for their step.
  if (lasts && ahead.some((each) => each.event === event && each.step === step)) {
    return status === "finished" ? "never reached" : "still ahead";
  }
  return BY[by] ?? "";
}

function row(entry) {
  const date = new Date((entry.time ?? 0) * 1000);
  const time = date.toLocaleTimeString([], { timeStyle: "short", hourCycle: "h23" });
  const isChange = ["set", "replan", "skip", "rewind"].includes(entry.event);
  const isVoid = entry.undone || entry.superseded?.length >= Object.keys(entry.values ?? {}).length;
  const note = el("small");
  const node = el(
    isVoid ? "li.void" : isChange ? "li.change" : "li",
    {},
    el("span.step", { title: "step" }, count(entry.step)),
    el("span.what", {}, el("span", {}, describe(entry)), " ", note),
    el("time", { title: date.toLocaleString(), dateTime: date.toISOString() }, time),
  );
  return { node, note };
}
