// Marks over a chart: one for each journal entry, and where a value was not a finite number.

import { el } from "./dom.js";
import { count, describe, percent } from "./words.js";

const PLACES = 150; // across a chart; entries in one place share a mark
const MOST_LINES = 8; // in a mark's tooltip

export function marks(lines, [first, last]) {
  const places = new Map();
  const add = (kind, step, run, text) => {
    if (step < first || step > last) return;
    const place = `${kind === "broken"} ${Math.round((PLACES * (step - first)) / (last - first))}`;
    const mark = places.get(place) ?? { kind, step, run, texts: [] };
    if (kind === "set" && mark.kind !== "set") Object.assign(mark, { kind, step, run });
    mark.texts.push(`${lines.length > 1 ? `${run.label}, ` : ""}step ${count(step)}: ${text}`);
    places.set(place, mark);
  };
  for (const { run, curve } of lines) {
    for (const entry of run.journal) {
      add(entry.event === "set" ? "set" : "event", entry.step, run, describe(entry));
    }
    for (const step of curve.not_finite) add("broken", step, run, "NaN or infinite");
  }
  return [...places.values()].map(({ kind, step, run, texts }) => {
    const more = texts.length > MOST_LINES ? [`and ${count(texts.length - MOST_LINES)} more`] : [];
    const title = [...texts.slice(0, MOST_LINES), ...more].join("\n");
    const style = { left: percent(step - first, last - first), "--color": `var(${run.color})` };
    return el(`div.mark.${kind}`, { title, style });
  });
}
