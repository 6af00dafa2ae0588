// What made the open run: its command, code, packages and hardware, and how those changed.

import { byId, copyable, el, fill } from "./dom.js";
import { count } from "./words.js";

/** `sections` are of the last start, each a title with pairs of a name and a text. */
export function showProvenance(provenance) {
  byId("provenance").hidden = !provenance;
  if (!provenance) return;
  const { command, facts, sections } = provenance;
  const list = (pairs) =>
    el("dl", {}, ...pairs.flatMap(([name, text]) => [el("dt", {}, name), el("dd", {}, text)]));
  const folded = ([title, pairs]) => {
    const summary = el("summary", {}, `${title} `, el("small", {}, count(pairs.length)));
    return el("details", {}, summary, list(pairs));
  };
  fill(byId("provenance"), provenance, () => [
    el("div.heading", {}, el("h2", {}, "Provenance")),
    copyable("", command, "command"),
    list(facts),
    ...sections.map(folded),
  ]);
}
