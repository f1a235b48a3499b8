// What several views show: sizes, findings and memory bars.

import { make } from "./dom.js";

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 3);
  return power ? `${(bytes / 1024 ** power).toFixed(1)}\u00a0${["KiB", "MiB", "GiB"][power - 1]}` : `${bytes} B`;
}

export const count = (number) => number.toLocaleString("en");

export const cardName = (name) => name.replace(/^NVIDIA (GeForce )?/, "");

export const pill = (tone, text = tone, title = "") => make(`span.pill.${tone}`, { title }, text);

export const findings = (list) =>
  list.map(({ severity, cause, message, evidence, confirm, fix }) =>
    make(
      `div.finding.${severity}`,
      {},
      make("code", {}, `${severity}[${cause}]`),
      make("p", {}, message),
      evidence?.length > 0 && make("pre", {}, evidence.join("\n")),
      confirm && make("p", {}, make("b", {}, "Confirm: "), confirm),
      fix && make("p", {}, make("b", {}, "Fix: "), fix),
    ),
  );

/** `parts` are `{ kind, label, bytes }`. What goes beyond `room` is hatched. */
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
    parts.map(({ kind, label, bytes }) => stretch(`span.${kind}`, bytes, `${label}: ${size(bytes)}`)),
    used > room && stretch("span.excess", used - room, `${size(used - room)} too much`),
  );
}

export const legend = (parts) =>
  make(
    "div.row.legend",
    {},
    parts.map(({ kind, label, bytes }) => make("span", {}, make(`i.${kind}`), `${label} ${size(bytes)}`)),
  );
