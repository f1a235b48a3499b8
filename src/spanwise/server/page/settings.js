// The form that says how a model is launched. An empty field leaves the choice to the server.

import { byId, make } from "./dom.js";
import { parseGpus } from "./gpu-order.js";
import { count } from "./parts.js";

export const form = byId("settings");
const DECLARED = await (await fetch("page/form.json")).json();
export const FIELDS = new Map([{ name: "gpus", label: "GPUs" }, ...DECLARED].map((field) => [field.name, field]));
const LITERALS = { none: null, true: true, false: false }; // the values that an <option> can hold only as text
const WORDS = { true: "yes", false: "no", null: "none" };

/** A setting's value as the form shows it. */
export const inWords = (value) => (typeof value === "number" ? count(value) : (WORDS[value] ?? String(value)));

function control({ name, choices, input }) {
  if (!choices) return make("input", { name, ...input });
  const options = choices.map((choice) => make("option", { value: String(choice ?? "none") }, inWords(choice)));
  return make("select", { name }, make("option", { value: "" }), options);
}

for (const field of DECLARED) {
  byId(field.advanced ? "more-settings" : "main-settings").append(make("label", { title: field.help }, field.label, control(field)));
}

const filled = () => [...FIELDS.keys()].map((name) => form.elements[name]).filter(({ value, disabled }) => value.trim() && !disabled);

export const readTexts = () => Object.fromEntries(filled().map(({ name, value }) => [name, value]));

/** Sets the fields that `texts` names, and brings them into view if they are folded away. */
export function changeTexts(texts) {
  for (const [name, text] of Object.entries(texts).filter(([each]) => FIELDS.has(each))) {
    form.elements[name].value = text;
    if (text && FIELDS.get(name).advanced) form.querySelector("details").open = true;
  }
}

export function writeTexts(texts) {
  form.reset();
  changeTexts(texts);
}

export const asTexts = (settings) =>
  Object.fromEntries(Object.entries(settings).map(([name, value]) => [name, String(value ?? (FIELDS.get(name)?.choices?.includes(null) ? "none" : ""))]));

function valueOf({ name, type, value }) {
  if (name === "gpus") return parseGpus(value);
  if (FIELDS.get(name).choices?.includes(value)) return value;
  return type === "number" ? Number(value) : value in LITERALS ? LITERALS[value] : value;
}

export const readSettings = () =>
  Object.fromEntries(filled().map((field) => [field.name, valueOf(field)]).filter(([, value]) => value?.length !== 0));

/** A finding for each field that holds what the server wouldn't take. */
export const mistakes = () =>
  [...form.querySelectorAll("[name]:invalid")].map(({ name, validationMessage }) => ({
    cause: "usage",
    severity: "error",
    message: `${FIELDS.get(name).label}: ${validationMessage}`,
  }));
