// The form's GPUs: a field that holds their order, and a tick box for each that edits it.

import { byId, draw, make } from "./dom.js";

const field = byId("settings").elements.gpus;
const ENDINGS = { one: "st", two: "nd", few: "rd", other: "th" };
let offered = [];

const ordinal = (number) => number + ENDINGS[new Intl.PluralRules("en", { type: "ordinal" }).select(number)];

/** "all", or the indices in order. */
export const parseGpus = (text) => (text.trim() === "all" ? "all" : (text.match(/\d+/g) ?? []).map(Number));

const listed = () => (parseGpus(field.value) === "all" ? offered : parseGpus(field.value));

function problem() {
  if (!/^(\s*all\s*|[\d,\s]*)$/.test(field.value)) return `Give their numbers in order, such as ${offered.toReversed().join(",")}, or “all”.`;
  const absent = listed().find((index) => !offered.includes(index));
  if (absent !== undefined) return `This server has no GPU ${absent} to use. It has ${offered.join(", ")}.`;
  const repeated = listed().find((index, at, all) => all.indexOf(index) < at);
  return repeated === undefined ? "" : `GPU ${repeated} is named twice.`;
}

function chip({ index, name }) {
  const oninput = ({ target }) => {
    const others = listed().filter((each) => each !== index);
    field.value = (target.checked ? [...others, index] : others).join(",");
  };
  return make("label.chip", { title: name }, make("input", { type: "checkbox", value: index, oninput }), `GPU ${index}`);
}

/** Offers these GPUs, and ticks and numbers those that the field lists. */
export function drawGpus(gpus) {
  offered = gpus.map((gpu) => gpu.index);
  byId("gpu-choice").hidden = field.disabled = !gpus.length;
  draw(byId("gpu-boxes"), gpus.map(({ index, name }) => ({ index, name })), (each) => each.map(chip));
  field.setCustomValidity(problem());
  const isOrdered = parseGpus(field.value) !== "all" && listed().length > 1;
  for (const box of byId("gpu-boxes").querySelectorAll("input")) {
    const place = listed().indexOf(Number(box.value)) + 1;
    box.checked = place > 0;
    box.parentElement.dataset.place = place && isOrdered ? ordinal(place) : "";
  }
}
