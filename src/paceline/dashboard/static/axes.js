// The range, ticks and labels of a chart's axes, for any values that a diverging run can log.

import { number } from "./words.js";

const LARGEST = 1e300; // so that a range's width is still a number

export const clamp = (value) => Math.max(-LARGEST, Math.min(value, LARGEST));

export function valueRange(low, high, isLog) {
  if (low == null || low > high) return isLog ? [0.1, 10] : [0, 1];
  if (isLog) {
    const margin = 10 ** Math.min(Math.max(Math.log10(high) - Math.log10(low), 0.1) * 0.06, 2);
    return [low / margin, high * margin];
  }
  const size = Math.max(Math.abs(low), Math.abs(high));
  const margin = high - low > size * 1e-9 ? (high - low) * 0.06 : size * 0.1 || 1;
  return [low - margin, high + margin];
}

/** At most `most` + 1 round numbers, `least` or more apart. */
export function linearTicks(low, high, most, least = 0) {
  const rough = Math.max((high - low) / most, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].map((n) => n * unit).find((each) => each >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

export function logTicks(low, high, most) {
  const [from, to] = [Math.log10(low), Math.log10(high)];
  if (to - from < 1) return linearTicks(low, high, most);
  if (to - from > 2.5) return linearTicks(from, to, most, 1).map((power) => 10 ** power);
  return [0, 1, 2, 3]
    .flatMap((decade) => [1, 2, 5].map((n) => n * 10 ** (Math.floor(from) + decade)))
    .filter((tick) => low <= tick && tick <= high);
}

/** With as few digits as tell them apart. */
export function valueLabels(ticks) {
  for (let digits = 4; ; digits++) {
    const labels = ticks.map((tick) => number(tick, digits));
    if (new Set(labels).size === labels.length || digits === 12) return labels;
  }
}

const timeUnit = (seconds) =>
  seconds >= 7200 ? [3600, "h"] : seconds >= 180 ? [60, "min"] : [1, "s"];

/** For the x axis, which counts "steps", "epochs", "samples" or "time" in seconds. */
export function xTicks(x, low, high, most) {
  const [unit] = x === "time" ? timeUnit(high) : [1];
  const least = x === "steps" || x === "samples" ? 1 : 0;
  return linearTicks(low / unit, high / unit, most, least).map((tick) => tick * unit);
}

export function xLabels(x, ticks, high) {
  const plain = (n) => Math.abs(n).toLocaleString("en-US", { maximumFractionDigits: 6 });
  if (x === "time") {
    const [unit, word] = timeUnit(high);
    return ticks.map((tick) => `${plain(tick / unit)} ${word}`);
  }
  const isRound = ticks.every((tick) => tick % 1000 === 0);
  const [unit, letter] = high >= 1e9 ? [1e9, "B"] : high >= 1e6 ? [1e6, "M"] : [1e3, "k"];
  return ticks.map((tick) => (isRound && tick ? `${plain(tick / unit)}${letter}` : plain(tick)));
}
