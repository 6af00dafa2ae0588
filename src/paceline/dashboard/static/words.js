// Numbers, times and journal entries as people read them.

export const isLive = (status) => status === "running" || status === "paused";

export const count = (n) => n.toLocaleString("en-US");

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const percent = (part, whole) => `${(100 * part) / (whole || 1)}%`;

/** A metric's value, to a few digits. NaN and the infinities arrive as strings. */
export function number(value, digits = 4) {
  const [n, size] = [Number(value), Math.abs(value)];
  if (!Number.isFinite(n)) return String(n).replace("Infinity", "inf");
  if (size >= 1e7 || (size < 1e-4 && size > 0)) {
    return n.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return size >= 10 ** digits ? count(Math.round(n)) : String(Number(n.toPrecision(digits)));
}

export function duration(seconds) {
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  if (hours) return `${count(hours)} h ${minutes} min`;
  return minutes ? `${minutes} min ${whole % 60} s` : `${whole} s`;
}

/** What a journal entry says, less its step. */
export function describe(entry) {
  const { event, values, name, parent, reason, ranks } = entry;
  if (event === "replan") return `plan changed: ${changes(values).join(", ")}`;
  if (event === "skip") return `skip ${skipped(entry).join(" and ")}`;
  if (event === "rewind") return `rewind to step ${count(entry.to)}`;
  if (event === "reopen") return `reopen: ${entry.change}`;
  if (event === "set") {
    const change = ([key, value]) => (value === null ? `${key} lifted` : `${key} = ${value}`);
    return Object.entries(values).map(change).join(", ");
  }
  if (parent) return `${event} of ${parent.replace(/^(\.\.\/)+/, "")}`;
  if (name) return `${event} “${name}”`;
  if (ranks > 1) return `${event} on ${ranks} ranks`;
  return reason ? `${event}: ${reason}` : event;
}

function changes({ end, sampler, ...others }) {
  const shown = { ...others, ...end, ...(sampler && { sampler: sampler.kind }) };
  return Object.entries(shown).map(([key, value]) => {
    return `${key} = ${typeof value === "object" ? JSON.stringify(value) : value}`;
  });
}

/** A long list is not in the journal, but in a file that it names. */
function skipped({ steps, samples }) {
  const span = ([start, stop]) => (stop - start > 1 ? `${start}-${stop - 1}` : start);
  const listed = (noun, list, show) => `${noun} ${list.file ? "from a file" : list.map(show)}`;
  return [steps && listed("steps", steps, span), samples && listed("samples", samples, String)]
    .filter(Boolean);
}
