// The `paceline debug` command for a step and, once someone has run it, its report.

import { url } from "./api.js";
import { byId, copyable, el, fill } from "./dom.js";
import { openStep } from "./view.js";

const OLD = "The run has gone back to before this step since, so it may come out differently now.";

/** The open run's steps that have a report, each with its headline. */
export function showDebugged({ name, debugged }) {
  const item = ([step, headline]) =>
    el("li", {}, el("button", { onclick: () => openStep(name, step) }, headline));
  byId("debugged").hidden = !debugged.length;
  fill(byId("debugged").lastElementChild, [name, debugged], () => debugged.map(item));
}

export function debugReport(run, step, { command, report, is_old }) {
  const again = copyable("", command, "debug command");
  if (!report) {
    const why = "This runs the step again, and finds the layer and the samples behind a fault.";
    return [el("h3", {}, "Debug"), el("p.hint", {}, why), again];
  }
  const { headline, paragraphs, previews, next } = report;
  const source = (name) => url("page/sample", { run, number: step, name });
  // An indented line is code, a row of a table or a command.
  const paragraph = ([label, text]) => {
    const lines = text.split("\n");
    const block = lines.filter((line) => line.startsWith("  ")).map((line) => line.slice(2));
    const prose = lines.filter((line) => !line.startsWith("  ")).map((line) => el("p", {}, line));
    const special = {
      Samples: () => previews.map((preview) => sample(preview, source)),
      Next: () => next.map((each) => copyable("", each, "command")),
    }[label];
    const kind = label === "Origin" ? "pre.wrapped" : "pre";
    const rest = special?.() ?? [block.length > 0 && el(kind, {}, block.join("\n"))];
    return [el("dt", {}, label), el("dd", {}, ...prose, ...rest)];
  };
  const rows = [...paragraphs.flatMap(paragraph), el("dt", {}, "Again"), el("dd", {}, again)];
  return [el("h3", {}, headline), el("p.notice", { hidden: !is_old }, OLD), el("dl", {}, ...rows)];
}

function sample({ index, images, text }, source) {
  const name = `Sample ${index}`;
  const image = (src) => el("a", { href: src, target: "_blank" }, el("img", { src, alt: name }));
  const caption = el("figcaption", {}, el("strong", {}, name), el("pre.wrapped", {}, text));
  return el("figure.sample", { ariaLabel: name }, ...images.map(source).map(image), caption);
}
