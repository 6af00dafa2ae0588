// What the reader has chosen to look at. It lives in the link, so a reload or a copy keeps it.

const listeners = [];

export const view = read();

function read() {
  const query = new URLSearchParams(location.hash.slice(1));
  const zoom = query.get("steps")?.match(/^(\d{1,15})-(\d{1,15})$/);
  return {
    run: query.get("run"), // the one that is steered
    others: query.getAll("with"), // drawn on the same axes
    logs: query.getAll("log"), // the metrics on a log scale
    smooth: Number(query.get("smooth")?.match(/^[1-9]\d{0,4}$/) ?? 1),
    zoom: zoom && +zoom[1] < +zoom[2] ? [+zoom[1], +zoom[2]] : null,
  };
}

export function change(changes) {
  Object.assign(view, changes);
  const query = new URLSearchParams([
    ...(view.run === null ? [] : [["run", view.run]]),
    ...view.others.map((name) => ["with", name]),
    ...view.logs.map((name) => ["log", name]),
    ...(view.smooth > 1 ? [["smooth", view.smooth]] : []),
    ...(view.zoom ? [["steps", view.zoom.join("-")]] : []),
  ]);
  history.replaceState(null, "", `#${query}`);
  for (const listener of listeners) listener();
}

export function zoomTo(from, to) {
  const first = Math.max(Math.floor(from), 0);
  change({ zoom: [first, Math.max(Math.ceil(to), first + 1)] });
}

/** Put a name in the list `others` or `logs`, or take it out. */
export function toggle(list, name) {
  const rest = view[list].filter((each) => each !== name);
  change({ [list]: rest.length < view[list].length ? rest : [...rest, name] });
}

export const onChange = (listener) => listeners.push(listener);

addEventListener("hashchange", () => change(read()));
