// Doing something again and again, one at a time, and saying so when it fails.

import { announce, byId } from "./dom.js";

const troubles = new Map(); // by task

/** Run `task` now, and `pause` ms after each time. The function returned asks for it sooner. */
export function poll(task, pause) {
  let [busy, wanted, timer] = [false, false, null];

  async function run() {
    wanted = busy;
    if (busy) return;
    busy = true;
    clearTimeout(timer);
    try {
      if (!document.hidden) await task();
      troubles.delete(task);
    } catch (error) {
      troubles.set(task, error.message);
      if (error.name !== "Error") reportError(error); // a fault of the page, not of a request
    }
    announce(byId("trouble"), [...new Set(troubles.values())].join("\n"));
    busy = false;
    timer = setTimeout(run, wanted ? 0 : pause);
  }

  document.addEventListener("visibilitychange", run);
  queueMicrotask(run);
  return run;
}
