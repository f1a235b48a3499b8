// Builds elements. A string only ever becomes a text node: nothing on this page parses markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `make("p.muted", { title }, "text", child)`. Empty children are left out. */
export function make(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...present(children));
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...present(children));
}

const drawn = new WeakMap();

/** Fills the element only when `data` has changed, so that polling takes away neither focus nor a selection. */
export function draw(element, data, build) {
  const key = JSON.stringify(data);
  if (drawn.get(element) !== key) fill(element, build(data));
  drawn.set(element, key);
}
