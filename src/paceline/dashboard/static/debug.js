// The `paceline debug` command for a step and, once someone has run it, its report.

import { url } from "./api.js";
import { copyable, el } from "./dom.js";
import { count } from "./words.js";

export function debugReport(run, step, { command, report }) {
  if (!report) {
    const why = "This runs the step again, and finds the layer and the samples behind a fault.";
    return [el("h3", {}, "Debug"), el("p.hint", {}, why), copyable("", command, "debug command")];
  }
  const { headline, paragraphs, previews, next } = report;
  const sample = ({ index, images, text }) =>
    el(
      "figure.sample",
      { ariaLabel: `Sample ${index}` },
      el("figcaption", {}, `Sample ${count(index)}`),
      ...images.map((name) => {
        const src = url("page/sample", { run, number: step, name });
        return el("a", { href: src, target: "_blank" }, el("img", { src, alt: `Sample ${index}` }));
      }),
      text && el("pre", {}, text),
    );
  // An indented line is code, a command or a row of a table.
  const line = (text) => (text.startsWith("  ") ? el("pre", {}, text.slice(2)) : el("p", {}, text));
  const paragraph = ([label, text]) => [
    el("dt", {}, label),
    el("dd", {}, ...text.split("\n").map(line)),
  ];
  return [
    el("h3", {}, headline),
    el("dl", {}, ...paragraphs.flatMap(paragraph)),
    el("div.samples", {}, ...previews.map(sample)),
    ...next.map((text) => copyable("Next", text)),
    copyable("Again", command, "debug command"),
  ];
}
