// Building the page. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

/** `el("li.run", {title}, "text", child)`. Children that are null or false are left out. */
export function el(selector, { style = {}, ...properties } = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

const filledFrom = new WeakMap();

/** Rebuild a node's children only if `data` changed, so that polling keeps focus and hover. */
export function fill(node, data, build) {
  const key = JSON.stringify(data);
  if (filledFrom.get(node) === key) return;
  filledFrom.set(node, key);
  node.replaceChildren(...build());
}

/** Set a node's text, and leave it (and a selection in it) alone if that is what it says. */
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Show how a command stands. `kind` is "waiting", "done" or "refused". */
export function tell(output, kind, text) {
  output.className = kind;
  write(output, text);
}
