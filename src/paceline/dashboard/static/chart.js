// One metric's chart, with a line for each run that logged it.

import { clamp, linearTicks, logTicks, stepLabels, valueLabels, valueRange } from "./axes.js";
import { el, write } from "./dom.js";
import { marks } from "./marks.js";
import uPlot from "./uplot/uPlot.esm.js";
import { change, toggle, view, zoomTo } from "./view.js";
import { count, number } from "./words.js";

const HEIGHT = 208;
const FONT = "11px Inter, system-ui, sans-serif";
const SPARSE = 60; // points; a line with no more than these shows each
const dark = matchMedia("(prefers-color-scheme: dark)");

// A canvas cannot use CSS variables itself.
const color = (variable) => getComputedStyle(document.body).getPropertyValue(variable);

export class Chart {
  #plot = null;
  #lines = []; // {run, curve}, the open run first
  #steps = [0, 1];
  #shape = null; // what the plot was built for
  #content = null; // what it was last given

  constructor(name, parent) {
    this.name = name;
    this.logButton = el("button.toggle", { onclick: () => toggle("logs", name) }, "log");
    this.logButton.ariaLabel = "Log scale";
    this.area = el("div.plot", { style: { height: `${HEIGHT}px` } });
    this.marks = el("div.marks");
    this.legend = el("ul.legend");
    const heading = el("div.heading", {}, el("h2", {}, name), this.logButton);
    this.node = el("figure.chart.card", { ariaLabel: name }, heading, this.area, this.legend);
    parent.append(this.node);
    this.resizing = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
    this.resizing.observe(this.area);
  }

  remove() {
    this.resizing.disconnect();
    this.#plot?.destroy();
    this.node.remove();
  }

  show(runs, steps) {
    const isLog = view.logs.includes(this.name);
    this.#steps = steps;
    this.#lines = runs
      .map((run) => ({ run, curve: run.curves.find((curve) => curve.name === this.name) }))
      .filter((line) => line.curve);
    const looks = this.#lines.map(({ run, curve }) => [run.label, run.color, !curve.means]);
    const shape = JSON.stringify([looks, isLog, dark.matches]);
    const content = JSON.stringify([shape, runs.map((run) => [run.key, run.journal.length])]);
    if (content === this.#content) return;
    if (shape !== this.#shape) this.#build(isLog);
    [this.#shape, this.#content] = [shape, content];
    this.#plot.setData(this.#data(isLog));
    this.marks.replaceChildren(...marks(this.#lines, steps));
    this.#showLegend();
  }

  #size() {
    return { width: this.area.clientWidth || 300, height: HEIGHT };
  }

  /** Later series are drawn on top, so the open run comes last. */
  #data(isLog) {
    const drawable = (values) => values.map((value) => (isLog && value <= 0 ? null : clamp(value)));
    const tables = this.#lines.map(({ curve: { steps, values, means } }) =>
      means ? [steps, drawable(values), drawable(means)] : [steps, drawable(values)],
    );
    return uPlot.join(tables.reverse());
  }

  #series({ run, curve }) {
    const stroke = color(run.color);
    const size = () => this.#lines.find((line) => line.run.name === run.name).curve.steps.length;
    const points = { show: () => size() <= SPARSE, size: 5, width: 0, fill: stroke };
    const main = { stroke, width: 1.4, pxAlign: 0, points };
    const faint = { ...main, width: 1, alpha: 0.25, points: { show: false } };
    return curve.means ? [faint, main] : [main];
  }

  #build(isLog) {
    const axis = { font: FONT, stroke: color("--muted"), ticks: { show: false }, gap: 6 };
    const ticks = isLog ? logTicks : linearTicks;
    // uPlot draws no axis unless one of its own increments fits, though the ticks are ours.
    const anyRange = { incrs: [10], space: 0 };
    const options = {
      ...this.#size(),
      padding: [10, 22, 0, 0],
      legend: { show: false },
      series: [{}, ...this.#lines.toReversed().flatMap((line) => this.#series(line))],
      scales: {
        x: { time: false, range: () => this.#steps },
        y: { distr: isLog ? 3 : 1, range: (plot, low, high) => valueRange(low, high, isLog) },
      },
      axes: [
        {
          ...axis,
          size: 24,
          grid: { show: false },
          border: { show: true, stroke: color("--line"), width: 1 },
          splits: (plot, index, low, high) => linearTicks(low, high, plot.width / 70, 1),
          values: (plot, ticks) => stepLabels(ticks),
        },
        {
          ...axis,
          ...anyRange,
          size: (plot, labels) => 10 + 7 * Math.max(5, ...(labels ?? []).map((l) => l.length)),
          grid: { stroke: color("--grid"), width: 1 },
          splits: (plot, index, low, high) => ticks(low, high, 6),
          filter: (plot, ticks) => ticks,
          values: (plot, ticks) => valueLabels(ticks),
        },
      ],
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: 4 },
        sync: {
          key: "steps",
          filters: { pub: (type) => type === "mousemove" || type === "mouseleave" },
        },
        bind: { dblclick: () => () => change({ zoom: null }) },
      },
      hooks: {
        setCursor: [() => this.#showLegend()],
        setSelect: [(plot) => zoomToSelection(plot)],
      },
    };
    this.#plot?.destroy();
    this.#plot = new uPlot(options, [[]], this.area);
    this.#plot.over.append(this.marks);
    this.logButton.ariaPressed = String(isLog);
    this.legend.replaceChildren(
      ...this.#lines.map(({ run }) => {
        const style = { "--color": `var(${run.color})` };
        return el("li", { style }, el("span", {}, run.label), el("small"), el("strong"));
      }),
    );
  }

  /** Each run's value under the cursor, or else its latest. */
  #showLegend() {
    const left = this.#plot?.cursor.left ?? -1;
    this.#lines.forEach(({ curve }, place) => {
      const point = left >= 0 ? nearest(curve, this.#plot.posToVal(left, "x")) : curve.latest;
      const [, where, what] = this.legend.children[place].children;
      const mean = point.mean === undefined ? "" : `mean ${number(point.mean)} · `;
      write(where, `${mean}step ${count(point.step)}`);
      write(what, number(point.value));
      what.classList.toggle("refused", typeof point.value === "string");
    });
  }
}

function nearest({ steps, values, means, latest }, step) {
  if (!steps.length) return latest;
  const distances = steps.map((each) => Math.abs(each - step));
  const place = distances.indexOf(Math.min(...distances));
  return { step: steps[place], value: values[place], mean: means?.[place] };
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  if (!width) return;
  plot.setSelect({ width: 0, height: 0 }, false);
  zoomTo(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
}
