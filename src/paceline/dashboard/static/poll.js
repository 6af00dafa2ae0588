// Doing something again and again, one at a time.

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
    } finally {
      busy = false;
      timer = setTimeout(run, wanted ? 0 : pause);
    }
  }

  document.addEventListener("visibilitychange", run);
  queueMicrotask(run);
  return run;
}
