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

const kept = new WeakMap();

/**
 * Give `parent` the `node` of `make(key)` for each key, and return those objects. One that it has
 * already stays, with its text and its focus.
 */
export function keep(parent, keys, make) {
  const [old, focused] = [kept.get(parent) ?? new Map(), document.activeElement];
  const parts = new Map(keys.map((key) => [key, old.get(key) ?? make(key)]));
  kept.set(parent, parts);
  for (const [key, part] of old) {
    if (parts.has(key)) continue;
    part.node.remove();
    part.close?.();
  }
  let next = parent.firstChild;
  for (const { node } of parts.values()) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
  return [...parts.values()];
}

/** Hide or show a node. If it has the focus, that goes to `heir`, and is not lost. */
export function hide(node, isHidden, heir) {
  if (isHidden && node.contains(document.activeElement)) heir.focus();
  node.hidden = isHidden;
}

/** Set a node's text, and leave it (and a selection in it) alone if that is what it says. */
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Set a node's text, and hide it if there is none. */
export function announce(node, text) {
  write(node, text);
  node.hidden = !text;
}

/** A text with a button that copies it. */
export function copyable(name, text, unnamed) {
  // An option stays on one line, or "--step" could pass for "--" and "step".
  const parts = text.split(/(?<= )(--?[a-z][\w-]*)/);
  const code = el("code", {}, ...parts.map((part, at) => (at % 2 ? el("kbd", {}, part) : part)));
  const button = el("button.small", { ariaLabel: `Copy ${name || unnamed}` }, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(code); // which is all that a page served over HTTP may do
    await navigator.clipboard?.writeText(text).then(
      () => write(button, "Copied"),
      () => {},
    );
  };
  return el("div.copyable", {}, name && el("span", {}, name), code, button);
}

/** Put a value in a field, unless someone is typing there. */
export function preset(input, value) {
  if (input !== document.activeElement) input.value = value;
}
