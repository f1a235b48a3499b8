// What several views show: sizes, findings and memory bars.

import { make } from "./dom.js";

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 3);
  return power ? `${(bytes / 1024 ** power).toFixed(1)}\u00a0${["KiB", "MiB", "GiB"][power - 1]}` : `${bytes} B`;
}

export const count = (number) => number.toLocaleString("en");

export const cardName = (name) => name.replace(/^NVIDIA (GeForce )?/, "");

export const pill = (tone, text = tone, title = "") => make(`span.pill.${tone}`, { title }, text);

/** Text, with what stands between backticks as code. */
export const withCode = (text) => text.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? make("code", {}, part) : part));

export const finding = ({ severity, cause, message, evidence, confirm, fix }, ...more) =>
  make(
    `div.finding.${severity}`,
    {},
    make("code", {}, `${severity}[${cause}]`),
    make("p", {}, withCode(message)),
    evidence?.length > 0 && make("pre", {}, evidence.join("\n")),
    confirm && make("p", {}, make("b", {}, "Confirm: "), withCode(confirm)),
    fix && make("p", {}, make("b", {}, "Fix: "), withCode(fix)),
    more,
  );

export const findings = (list) => list.map((each) => finding(each));

function painted(element, colour) {
  if (colour) element.style.background = colour;
  return element;
}

/** `parts` are `{ kind, label, bytes }`, and may have a `colour` in place of their kind's. What goes beyond `room` is hatched. */
export function bar(parts, room) {
  const used = parts.reduce((sum, part) => sum + part.bytes, 0);
  const stretch = (selector, bytes, title) => {
    const element = make(selector, { title });
    element.style.width = `${(100 * bytes) / Math.max(used, room, 1)}%`;
    return element;
  };
  return make(
    "div.bar",
    {},
    parts.map(({ kind, label, bytes, colour }) => painted(stretch(`span.${kind}`, bytes, `${label}: ${size(bytes)}`), colour)),
    used > room && stretch("span.excess", used - room, `${size(used - room)} too much`),
  );
}

export const legend = (parts) =>
  make(
    "div.row.legend",
    {},
    parts.map(({ kind, label, bytes, colour }) => make("span", {}, painted(make(`i.${kind}`), colour), `${label} ${size(bytes)}`)),
  );
