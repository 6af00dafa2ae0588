// A chart's lines: where their points lie, drawing them, and which point the pointer means.

import { clamp } from "./axes.js";

const SPARSE = 60; // points; a line with no more than these shows each
const NEAR = 5; // pixels to each side, within which the pointer finds a spike
const TALL = 10; // pixels by which a spike stands out, at least

/** The lowest and highest value that will be seen. */
export function extent(lines, [from, to], isLog) {
  let [low, high] = [Infinity, -Infinity];
  for (const { curve } of lines) {
    const xs = curve.x ?? curve.steps;
    const inside = curve.values.filter((_, place) => from <= xs[place] && xs[place] <= to);
    // A line that only crosses the range has its points beyond both ends.
    const crosses = !inside.length && xs[0] < from && xs.at(-1) > to;
    for (const value of crosses ? curve.values : inside) {
      if (isLog && value <= 0) continue;
      [low, high] = [Math.min(low, clamp(value)), Math.max(high, clamp(value))];
    }
  }
  return [low, high];
}

/** Give a line its `points` and those that are `broken` (not finite), with their pixels. */
export function place(line, plot, isLog) {
  const { steps, x = steps, values, means, not_finite, not_finite_values } = line.curve;
  const left = (at) => plot.valToPos(at, "x");
  const top = (value) => (isLog && value <= 0 ? null : plot.valToPos(clamp(value), "y"));
  line.points = steps.map((step, at) => {
    const [value, mean] = [values[at], means?.[at]];
    return { step, value, mean, left: left(x[at]), top: top(value), meanTop: means && top(mean) };
  });
  line.broken = not_finite.map((step, at) => ({
    step,
    value: not_finite_values[at],
    left: left(line.curve.not_finite_x?.[at] ?? step),
    top: plot.bbox.height / devicePixelRatio,
  }));
}

/** As SVG writes a path. What a log scale cannot show leaves a gap. */
export function pathOf({ points, curve }, height = curve.means ? "meanTop" : "top") {
  const part = (point, at) =>
    point[height] === null
      ? ""
      : `${points[at - 1]?.[height] == null ? "M" : "L"}${point.left.toFixed(1)} ${point[height].toFixed(1)}`;
  return points.map(part).join("");
}

/** The first line is drawn last, and so on top. */
export function draw(lines, { ctx, bbox }, isCrowded) {
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left - 3, bbox.top - 3, bbox.width + 6, bbox.height + 6);
  ctx.clip();
  ctx.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, bbox.left, bbox.top);
  ctx.lineJoin = "bevel";
  for (const line of lines.toReversed()) {
    ctx.strokeStyle = ctx.fillStyle = line.stroke;
    if (line.curve.means && !isCrowded) {
      [ctx.globalAlpha, ctx.lineWidth] = [0.25, 1];
      ctx.stroke(new Path2D(pathOf(line, "top")));
    }
    [ctx.globalAlpha, ctx.lineWidth] = isCrowded ? [0.7, 1] : [1, 1.4];
    ctx.stroke(new Path2D(pathOf(line)));
    if (line.points.length > (isCrowded ? 1 : SPARSE)) continue;
    for (const point of line.points) {
      const top = line.curve.means ? point.meanTop : point.top;
      if (top === null) continue;
      ctx.beginPath();
      ctx.arc(point.left, top, 2.5, 0, 2 * Math.PI);
      ctx.fill();
    }
  }
  ctx.restore();
}

const least = (items, cost) => items.reduce((a, b) => (cost(b) < cost(a) ? b : a), items[0]);

/** The point of a line that lies nearest to this pixel on the x axis. */
export function beside({ points, broken }, left) {
  return least([...points, ...broken], (point) => Math.abs(point.left - left));
}

/**
 * The `point` of a line that is meant at this pixel, and the pointer's `distance` from it. A spike
 * is thinner than a hand is steady, so one nearby wins over its neighbours.
 */
function meant({ points, broken }, left, top) {
  const across = (point) => Math.abs(point.left - left);
  const down = (height) => (height === null ? 0 : Math.abs(height - top));
  const [finite, nan] = [least(points, across), least(broken, across)];
  if (nan && (!finite || across(nan) <= Math.max(across(finite), NEAR))) {
    return { point: nan, distance: across(nan) + down(nan.top) };
  }
  if (!finite) return { distance: Infinity };
  const near = points.filter((point) => across(point) <= NEAR && point.top !== null);
  const spike = near.length > 2 && spikeAmong(near);
  if (spike) {
    const isBeside = (top - spike.point.top) * (top - spike.foot) < 0;
    const away = isBeside ? 0 : Math.min(down(spike.point.top), down(spike.foot));
    return { point: spike.point, distance: across(spike.point) + away };
  }
  const away = (point) => Math.min(down(point.top), down(point.meanTop ?? point.top));
  const distance = (point) => Math.hypot(across(point), away(point));
  const point = least(near, distance) ?? finite;
  return { point, distance: distance(point) };
}

/** The point that lies over twice as far from the middle as any other, and that middle. */
function spikeAmong(points) {
  const foot = points.map((point) => point.top).sort((a, b) => a - b)[points.length >> 1];
  const height = (point) => Math.abs(point.top - foot);
  const [point, next] = points.toSorted((a, b) => height(b) - height(a));
  return height(point) > Math.max(2 * height(next), TALL) && { point, foot };
}

/** The line and the point that the pointer is nearest to, if there is any. */
export function nearest(lines, left, top) {
  const found = lines.map((line) => ({ line, ...meant(line, left, top) }));
  return least(
    found.filter(({ point }) => point),
    ({ distance }) => distance,
  );
}
