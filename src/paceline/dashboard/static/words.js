// Numbers, times and journal entries as people read them.

export const isLive = (status) => status === "running" || status === "paused";

export const count = new Intl.NumberFormat("en-US").format;

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const percent = (part, whole) => `${(100 * part) / (whole || 1)}%`;

/** A metric's value to the last digit. NaN and the infinities arrive as strings. */
export const exact = (value) => String(value).replace("Infinity", "inf");

/** The same to a few digits. */
export function number(value, digits = 4) {
  const [n, size] = [Number(value), Math.abs(value)];
  if (!Number.isFinite(n)) return exact(n);
  if (size >= 1e7 || (size < 1e-4 && size > 0)) {
    return n.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return size >= 10 ** digits ? count(Math.round(n)) : String(Number(n.toPrecision(digits)));
}

/** To five digits, or to as many as keep a count whole and 0.999996 from passing for 1. */
export function brief(value) {
  if (Number.isInteger(value) && Math.abs(value) < 1e12) return count(value);
  let digits = 5;
  while (digits < 9 && Math.abs(value) < 1000 && /^-?\d+$/.test(number(value, digits))) digits++;
  return number(value, digits);
}

/** A mean and its standard deviation, both to the decimal place of that one's second digit. */
export function plusMinus(mean, std) {
  if (!(std > 0 && Number.isFinite(mean))) return brief(mean);
  const places = Math.max(1 - Math.floor(Math.log10(std)), 0);
  if (places > 6 || Math.abs(mean) + std >= 1e4) return `${brief(mean)} ± ${number(std, 2)}`;
  return `${mean.toFixed(places)} ± ${std.toFixed(places)}`;
}

/** A config's value. A sampled hyperparameter has more digits than anyone reads. */
export const shortened = (text) =>
  /^-?\d+\.\d{10,}(e-\d+)?$/.test(text) ? brief(Number(text)) : text;

export function duration(seconds) {
  if (seconds < 0.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  if (hours) return `${count(hours)} h ${minutes} min`;
  return minutes ? `${minutes} min ${whole % 60} s` : `${whole} s`;
}

/** A point on an axis that counts "epochs", "samples" or "time". */
export function position(axis, x) {
  if (axis === "time") return duration(x);
  return axis === "samples" ? plural(Math.round(x), "sample") : `${number(x)} epochs`;
}

/** A setting, which arrives as text. */
export const typed = (text) => (text.trim() === text && text ? text : `“${text}”`);

/** What a journal entry says, less its step. */
export function describe(entry) {
  const { event, values, name, parent, reason, ranks } = entry;
  if (event === "replan") return `plan changed: ${changes(values).join(", ")}`;
  if (event === "skip") return `skip ${skipped(entry).join(" and ")}`;
  if (event === "rewind") return `rewind to step ${count(entry.to)}`;
  if (event === "reopen") return `reopen: ${entry.change}`;
  if (event === "set") {
    const change = ([key, value]) => `${key} ${value === null ? "lifted" : `= ${typed(value)}`}`;
    return Object.entries(values).map(change).join(", ");
  }
  if (parent) return `${event} of ${parent.replace(/^(\.\.\/)+/, "")}`;
  if (name) return `${event} “${name}”`;
  if (ranks > 1) return `${event} on ${ranks} ranks`;
  return reason ? `${event}: ${reason}` : event;
}

/** A line for each of the first entries behind a mark. */
export function describeMark({ kind, count: total, entries }) {
  const line = (entry) =>
    kind === "abandoned"
      ? `steps ${count(entry.to)} to ${count(entry.step)} were abandoned by a rewind`
      : `step ${count(entry.step)}: ${describe(entry)}`;
  const more = total > entries.length ? [`and ${count(total - entries.length)} more`] : [];
  return [...entries.map(line), ...more].join("\n");
}

function changes({ end, ...others }) {
  return Object.entries({ ...others, ...end }).map(([key, value]) => {
    return `${key} = ${typeof value === "object" ? JSON.stringify(value) : value}`;
  });
}

/** A long list is not in the journal, but in a file that it names. */
function skipped({ steps, samples }) {
  const span = ([start, stop]) => (stop - start > 1 ? `${start}-${stop - 1}` : start);
  const listed = (noun, list, show) => {
    const text = list.file ? "from a file" : list.map(show).join(", ");
    return `${noun}${/^\d+$/.test(text) ? "" : "s"} ${text}`;
  };
  return [
    steps && listed("step", steps, span),
    samples && listed("sample", samples, String),
  ].filter(Boolean);
}
