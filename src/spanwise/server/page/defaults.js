// Shows in each empty field of the launch form the value that it stands for.

import { FIELDS, form, inWords } from "./settings.js";

const OWN = "model's own";

function ofPlan(plan) {
  const lacksTemplate = plan.findings.some(({ cause }) => cause === "chat-template");
  return {
    ...plan,
    gpus: plan.gpus.length ? plan.gpus.map((gpu) => gpu.index) : "CPU",
    quantize: plan.quantization,
    speculate: plan.speculation === "model" ? null : (plan.speculation ?? "none"),
    chat_template: lacksTemplate ? "none" : null,
  };
}

/** `flags` are the server's. `plan` was made for the settings `asked`, so it tells only of those that they leave out. */
export function drawDefaults(model, flags, plan, asked) {
  const planned = plan ? ofPlan(plan) : {};
  const limit = model.vision ? OWN : "none";
  const otherwise = { task: model.task, quantize: "none", kv_cache: "none", chat_template: OWN, max_tiles: limit, max_pixels: limit };
  for (const [name, { choices }] of FIELDS) {
    const field = form.elements[name];
    const fromPlan = name in asked ? null : planned[name];
    const value = (name === "chat_template" ? (flags[name] ?? fromPlan) : (fromPlan ?? flags[name])) ?? otherwise[name] ?? "auto";
    const text = `${inWords(value)} (default)`;
    if (!choices) field.placeholder = text;
    else if (field.options[0].text !== text) field.options[0].text = text; // a write would disturb a menu that is open
    const none = choices?.includes(null) ? field.querySelector("[value=none]") : null;
    // "none" only serves to undo a flag of the server's, and it can't undo a template.
    const isNeedless = (flags[name] === null || name === "chat_template") && !none?.selected;
    none?.toggleAttribute("hidden", isNeedless);
  }
}
