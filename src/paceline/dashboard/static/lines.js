// A chart's lines: where their points lie, drawing them, and which point the pointer means.

import { clamp } from "./axes.js";

const APART = 8; // pixels between a line's points, on average, from which each has a dot
const NEAR = 5; // pixels to each side, within which the pointer finds a spike
const TALL = 10; // pixels by which a spike stands out, at least

/** The lowest and highest value that will be seen. */
export function extent(lines, [from, to], isLog) {
  let [low, high] = [Infinity, -Infinity];
  for (const { extremes, regular } of lines.map((line) => line.curve)) {
    const { steps, x = steps, values, stds } = extremes ?? regular;
    const all = values.map((value, at) => [value - (stds?.[at] ?? 0), value + (stds?.[at] ?? 0)]);
    const inside = all.filter((_, at) => from <= x[at] && x[at] <= to);
    // A line that only crosses the range has its points beyond both ends.
    const crosses = !inside.length && x[0] < from && x.at(-1) > to;
    for (const value of (crosses ? all : inside).flat()) {
      if (isLog && value <= 0) continue;
      [low, high] = [Math.min(low, clamp(value)), Math.max(high, clamp(value))];
    }
  }
  return [low, high];
}

/**
 * Give a line its points, with their pixels: the `extremes` of each pixel, a `regular` one for
 * each, which may be a mean, and those that are `broken` (not finite).
 */
export function layOut(line, plot, isLog) {
  const { extremes, regular, not_finite } = line.curve;
  const bottom = plot.bbox.height / devicePixelRatio;
  const top = (value) => (isLog && value <= 0 ? null : plot.valToPos(clamp(value), "y"));
  const points = ({ steps, x = steps, values, stds }, more) =>
    values.map((value, at) => {
      const point = { step: steps?.[at], x: x[at], value, std: stds?.[at] };
      return { ...point, left: plot.valToPos(x[at], "x"), top: top(value), ...more?.(point) };
    });
  const band = ({ value, std = 0 }) => [top(value + std) ?? bottom, top(value - std) ?? bottom];
  line.extremes = extremes ? points(extremes) : [];
  line.regular = points(regular, (point) => ({ isMean: line.isMean, band: band(point) }));
  line.broken = points(not_finite, () => ({ top: bottom }));
}

/** The points of the line that stands out. */
export const mainPoints = (line) => (line.isMean ? line.regular : line.extremes);

/** As SVG writes a path. What a log scale cannot show leaves a gap. */
export function pathOf(points) {
  const part = ({ left, top }, at) =>
    top === null
      ? ""
      : `${points[at - 1]?.top == null ? "M" : "L"}${left.toFixed(1)} ${top.toFixed(1)}`;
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
    if (line.curve.regular.stds) drawBand(line.regular, ctx);
    else if (line.isMean && !isCrowded) {
      [ctx.globalAlpha, ctx.lineWidth] = [0.25, 1];
      ctx.stroke(new Path2D(pathOf(line.extremes)));
    }
    const points = mainPoints(line);
    [ctx.globalAlpha, ctx.lineWidth] = isCrowded ? [0.7, 1] : [1, 1.4];
    ctx.stroke(new Path2D(pathOf(points)));
    const gap = (points.at(-1)?.left - points[0]?.left) / (points.length - 1);
    if (isCrowded ? points.length > 1 : points.length > 3 && gap < APART) continue;
    for (const { left, top } of points.filter((point) => point.top !== null)) {
      ctx.beginPath();
      ctx.arc(left, top, 2.5, 0, 2 * Math.PI);
      ctx.fill();
    }
  }
  ctx.restore();
}

function drawBand(points, ctx) {
  // A band of one point is as wide as its dot.
  const [first] = points;
  if (points.length === 1) points = [-3, 3].map((by) => ({ ...first, left: first.left + by }));
  const edge = (side) => points.map(({ left, band }) => ({ left, top: band[side] }));
  ctx.globalAlpha = 0.18;
  ctx.fill(new Path2D(pathOf([...edge(0), ...edge(1).reverse()])));
}

const least = (items, cost) => items.reduce((a, b) => (cost(b) < cost(a) ? b : a), items[0]);

/**
 * A point of each line at `x`, to compare them by. Extremes will do only if all lines have one just
 * there: otherwise one line's lowest might stand beside another's highest.
 */
export function pointsAt(lines, x) {
  const exact = lines.map((line) => mainPoints(line).find((point) => point.x === x));
  if (exact.every(Boolean)) return exact;
  const distance = (point) => Math.abs(point.x - x);
  return lines.map(({ regular, broken }) => least([...regular, ...broken], distance));
}

/**
 * The `point` of a line that is meant at this pixel, and the pointer's `distance` from it. A spike
 * is thinner than a hand is steady, so one nearby wins over its neighbours.
 */
function meant({ extremes, regular, broken, isMean }, left, top) {
  const points = isMean ? [...extremes, ...regular] : extremes;
  const across = (point) => Math.abs(point.left - left);
  const down = (height) => (height === null ? 0 : Math.abs(height - top));
  const [finite, nan] = [least(points, across), least(broken, across)];
  if (nan && (!finite || across(nan) <= Math.max(across(finite), NEAR))) {
    return { point: nan, distance: across(nan) + down(nan.top) };
  }
  if (!finite) return { distance: Infinity };
  const isNear = (point) => across(point) <= NEAR && point.top !== null;
  const spike = spikeAmong(extremes.filter(isNear));
  if (spike) {
    const isBeside = (top - spike.point.top) * (top - spike.foot) < 0;
    const away = isBeside ? 0 : Math.min(down(spike.point.top), down(spike.foot));
    return { point: spike.point, distance: across(spike.point) + away };
  }
  const distance = (point) => Math.hypot(across(point), down(point.top));
  const point = least(points.filter(isNear), distance) ?? least(isMean ? regular : points, across);
  return { point, distance: distance(point) };
}

/** The point that lies over twice as far from the middle as any other, and that middle. */
function spikeAmong(points) {
  if (points.length < 3) return null;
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
