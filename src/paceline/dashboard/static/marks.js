// Marks over a chart: one for each journal entry, and where a value was not a finite number.

import { el } from "./dom.js";
import { describeMark, percent } from "./words.js";

const MOST = 150; // across a chart; values that lie close share a mark

export function marks(lines, [from, to]) {
  const found = new Map();
  const add = (key, kind, x, run, title) => {
    if (x < from || x > to || found.has(key)) return;
    const style = { left: percent(x - from, to - from), "--color": run.color };
    found.set(key, el(`div.mark.${kind}`, { title, style }));
  };
  for (const { run, curve } of lines) {
    for (const mark of run.marks) {
      const title = `${lines.length > 1 ? `${run.label}\n` : ""}${describeMark(mark)}`;
      add(mark, mark.kind === "event" ? "event" : "change", mark.x ?? mark.step, run, title);
    }
    for (const x of curve.not_finite.x ?? curve.not_finite.steps) {
      add(Math.round((MOST * (x - from)) / (to - from)), "broken", x, run, "");
    }
  }
  return [...found.values()];
}
