// One metric's chart, with a line for each run that logged it. uPlot gives it axes and a cursor.

import { linearTicks, logTicks, valueLabels, valueRange, xLabels, xTicks } from "./axes.js";
import { el, fill, write } from "./dom.js";
import { draw, extent, layOut, mainPoints, nearest, pathOf, pointsAt } from "./lines.js";
import { marks } from "./marks.js";
import { showAll, zoomTo } from "./range.js";
import uPlot from "./uplot/uPlot.esm.js";
import { openStep, toggleLog, view } from "./view.js";
import { brief, count, exact, plusMinus, position } from "./words.js";

export const FEW = 8; // runs that each have a row in the legend, and marks

const HEIGHT = 208;
const FONT = "11px Inter, system-ui, sans-serif";
const SVG = "http://www.w3.org/2000/svg";
const CORNERS = [
  [0, 1],
  [1, 1],
]; // all the data that uPlot gets, as the ranges are ours

export const dark = matchMedia("(prefers-color-scheme: dark)");

// A canvas cannot use CSS variables itself.
const resolved = (color) =>
  color.replace(/var\((.+?)\)/, (_, name) =>
    getComputedStyle(document.body).getPropertyValue(name),
  );

const charts = new Set();
let pointed = null; // {chart, line, point} under the pointer, which every chart follows

export class Chart {
  #plot = null;
  #lines = []; // {run, curve}, the open run first
  #x = "steps";
  #range = [0, 1];
  #shape = null; // what the plot was built for
  #content = null; // what it was last given
  #click = null; // a timer, as the click may turn out to be half of a double click

  constructor(name) {
    this.name = name;
    this.logButton = el("button.toggle.small", { onclick: () => toggleLog(name) }, "log");
    this.logButton.ariaLabel = "Log scale";
    this.area = el("div.plot", { style: { height: `${HEIGHT}px` }, tabIndex: 0, role: "button" });
    this.area.ariaLabel = `Inspect the highest point of ${name}`;
    this.area.onkeydown = (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault(); // or it would go on to press the panel's Close
      this.#inspectHighest();
    };
    this.marks = el("div.marks");
    this.tip = el("div.tip", {}, el("span"), el("small"), el("strong"));
    this.dot = el("div.dot");
    this.path = document.createElementNS(SVG, "path");
    const outline = document.createElementNS(SVG, "svg");
    outline.append(this.path);
    this.pointer = el("div.pointer", {}, outline, this.dot, this.tip);
    this.legend = el("ul.legend");
    this.others = el("p.hint");
    const heading = el("div.heading", {}, el("h2", {}, name), this.logButton);
    const parts = [heading, this.area, this.legend, this.others];
    this.node = el("figure.chart.card", { ariaLabel: name }, ...parts);
    this.resizing = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
    this.resizing.observe(this.area);
    charts.add(this);
  }

  close() {
    charts.delete(this);
    if (pointed?.chart === this) pointed = null;
    this.resizing.disconnect();
    this.#plot?.destroy();
  }

  show(runs, x, range) {
    const isLog = view.log.includes(this.name);
    const shape = JSON.stringify([isLog, dark.matches]);
    const content = JSON.stringify([shape, range, runs.map((run) => [run.key, run.color])]);
    if (content === this.#content) return;
    [this.#x, this.#range] = [x, range];
    this.#lines = runs
      .map((run) => ({ run, curve: run.curves.find((curve) => curve.name === this.name) }))
      .filter((line) => line.curve)
      .map((line) => ({ ...line, stroke: resolved(line.run.color), isMean: line.run.isMean }))
      .map((line) => ({ ...line, extremes: [], regular: [], broken: [] }));
    if (shape !== this.#shape) this.#build(isLog);
    [this.#shape, this.#content] = [shape, content];
    this.#plot.setData(CORNERS);
    this.marks.replaceChildren(...marks(this.#lines, range));
  }

  #size() {
    return { width: this.area.clientWidth || 300, height: HEIGHT };
  }

  #build(isLog) {
    const axis = { font: FONT, stroke: resolved("var(--muted)"), ticks: { show: false }, gap: 6 };
    const ticks = isLog ? logTicks : linearTicks;
    // uPlot draws no axis unless one of its own increments fits, though the ticks are ours.
    const anyRange = { incrs: [10], space: 0, filter: (plot, ticks) => ticks };
    const values = () => valueRange(...extent(this.#lines, this.#range, isLog), isLog);
    const redraw = (plot) => {
      for (const line of this.#lines) layOut(line, plot, isLog);
      draw(this.#lines, plot, this.#lines.length > FEW);
      this.#follow();
    };
    const options = {
      ...this.#size(),
      padding: [10, 22, 0, 0],
      legend: { show: false },
      series: [{}, { paths: () => null, points: { show: false } }],
      scales: {
        x: { time: false, range: () => this.#range },
        y: { distr: isLog ? 3 : 1, range: values },
      },
      axes: [
        {
          ...axis,
          ...anyRange,
          size: 24,
          grid: { show: false },
          border: { show: true, stroke: resolved("var(--line)"), width: 1 },
          splits: (plot, index, low, high) => xTicks(this.#x, low, high, plot.width / 70),
          values: (plot, ticks) => xLabels(this.#x, ticks, this.#range[1]),
        },
        {
          ...axis,
          ...anyRange,
          size: (plot, labels) => 10 + 7 * Math.max(5, ...(labels ?? []).map((l) => l.length)),
          grid: { stroke: resolved("var(--grid)"), width: 1 },
          splits: (plot, index, low, high) => ticks(low, high, 6),
          values: (plot, ticks) => valueLabels(ticks),
        },
      ],
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: 4 },
        sync: { key: "x", filters: { pub: (type) => ["mousemove", "mouseleave"].includes(type) } },
        bind: { dblclick: () => () => this.#doubleClicked() },
      },
      hooks: { draw: [redraw], setCursor: [() => this.#follow()], setSelect: [zoomToSelection] },
    };
    this.#plot?.destroy();
    this.#plot = new uPlot(options, CORNERS, this.area);
    this.#plot.over.append(this.marks, this.pointer);
    this.#plot.over.onclick = (event) => this.#clicked(event);
    this.logButton.ariaPressed = String(isLog);
  }

  /** The cursor has moved, or the lines have. */
  #follow() {
    const { cursor, over } = this.#plot;
    const isHere = cursor.left >= 0 && over.matches(":hover");
    if (!isHere && pointed?.chart !== this) return this.#showPointed();
    const found = isHere && nearest(this.#lines, cursor.left, cursor.top);
    pointed = found ? { ...found, chart: this } : null;
    for (const chart of charts) if (chart.#plot) chart.#showPointed();
  }

  /** The legend has each run's value where the pointer is, or else its latest. */
  #showPointed() {
    const isCrowded = this.#lines.length > FEW;
    const own = this.#lines.find(({ run }) => run.name === pointed?.line.run.name);
    const lines = isCrowded ? [own ?? this.#lines[0]] : this.#lines;
    const looks = lines.map(({ run }) => [run.label, run.color]);
    fill(this.legend, looks, () => looks.map(legendRow));
    const points = pointed ? pointsAt(lines, pointed.point.x) : [];
    lines.forEach(({ curve, isMean }, row) => {
      this.#showPoint(this.legend.children[row], points[row] ?? { ...curve.latest, isMean }, brief);
    });
    const others = count(this.#lines.length - 1);
    write(this.others, isCrowded ? `and ${others} more; point at a line to see its run` : "");
    this.pointer.style.setProperty("--color", own?.run.color ?? "");
    this.path.setAttribute("d", isCrowded && own ? pathOf(mainPoints(own)) : "");
    this.tip.hidden = this.dot.hidden = pointed?.chart !== this;
    if (!this.tip.hidden) this.#showTip(pointed);
  }

  #showTip({ line, point }) {
    const { clientWidth: width, clientHeight: height } = this.#plot.over;
    const [style, left] = [this.pointer.style, Math.max(0, Math.min(point.left, width))];
    style.setProperty("--left", `${left}px`);
    style.setProperty("--top", `${point.top ?? height}px`);
    style.setProperty("--share", left / width);
    this.pointer.classList.toggle("high", (point.top ?? height) < height / 2);
    write(this.tip.firstChild, this.#lines.length > 1 ? line.run.label : "");
    this.#showPoint(this.tip, point, point.isMean ? brief : exact);
  }

  /** A point of a group's mean has a `std`, and a `step` only if the axis counts steps. */
  #showPoint({ children: [, where, what] }, { step, x, value, std, isMean }, asText) {
    const isFinite = typeof value !== "string";
    const at = step === undefined ? position(this.#x, x) : `step ${count(step)}`;
    write(where, isMean && isFinite && std === undefined ? `mean up to ${at}` : at);
    write(what, std ? plusMinus(value, std) : asText(value));
    what.title = exact(value);
    what.classList.toggle("refused", !isFinite);
  }

  #clicked({ clientX, clientY }) {
    const box = this.#plot.over.getBoundingClientRect();
    const found = nearest(this.#lines, clientX - box.left, clientY - box.top);
    clearTimeout(this.#click);
    if (found) this.#click = setTimeout(() => inspect(found.line.run, found.point), 250);
  }

  #doubleClicked() {
    clearTimeout(this.#click);
    showAll();
  }

  #inspectHighest() {
    const [{ run, extremes, broken }] = this.#lines;
    const seen = extremes.filter(({ x }) => this.#range[0] <= x && x <= this.#range[1]);
    const point = broken[0] ?? seen.sort((a, b) => b.value - a.value)[0];
    if (point) inspect(run, point);
  }
}

function legendRow([label, color]) {
  const style = { "--color": color };
  return el("li", { style }, el("span", {}, label), el("small"), el("strong"));
}

function inspect(run, { step }) {
  if (!run.members) openStep(run.name, step);
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  if (!width) return;
  plot.setSelect({ width: 0, height: 0 }, false);
  zoomTo(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
}
