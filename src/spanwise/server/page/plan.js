// A plan, for reading: its verdict, a bar for each GPU, and its reasons.

import { make } from "./dom.js";
import { bar, cardName, count, legend, pill, size, withCode } from "./parts.js";

const KINDS = ["weights", "cache", "activations", "draft"];
const partsOf = (...shares) =>
  KINDS.map((kind) => ({ kind, label: kind, bytes: shares.reduce((sum, share) => sum + share[kind], 0) })).filter(
    (part) => part.bytes > 0,
  );

export const canLaunch = (plan) => !plan.findings.some((finding) => finding.severity === "error");

function shareBar(share) {
  const needed = KINDS.reduce((sum, kind) => sum + share[kind], 0);
  const holds = share.blocks.length === 1 ? "1 block" : `${share.blocks.length} blocks`;
  return make(
    "div.memory",
    {},
    make(
      "div.row.spread",
      {},
      make("span", {}, make("b", {}, `GPU ${share.index}`), ` ${cardName(share.name)}`, make("span.muted.aside", {}, ` · ${holds}`)),
      make(needed > share.available ? "span.bad" : "span", {}, `${size(needed)} of ${size(share.available)}`),
    ),
    bar(partsOf(share), share.available),
  );
}

export function verdict(plan) {
  const facts = [plan.dtype, plan.quantization, `${count(plan.context)} tokens`];
  if (plan.longest_context > plan.context) facts.push(`room for ${count(plan.longest_context)}`);
  const [tone, text] = canLaunch(plan) ? ["ok", "Fits"] : ["error", plan.fits ? "Can't run" : "Doesn't fit"];
  return make("div.row.verdict", {}, pill(tone, text), make("span.muted", {}, facts.filter(Boolean).join(" · ")));
}

export const memory = (plan) =>
  make(
    "div.stack.tight",
    {},
    plan.gpus.map(shareBar),
    plan.gpus.length > 0 && legend(partsOf(...plan.gpus)),
    plan.cpu_weights > 0 && make("p", {}, make("b", {}, "CPU"), ` ${size(plan.cpu_weights)} of weights`),
  );

let showsReasons = false; // stays as it is from one plan to the next

export const reasons = (plan) =>
  make(
    "details",
    { open: showsReasons, ontoggle: ({ target }) => (showsReasons = target.open) },
    make("summary", {}, "Why this plan"),
    make("dl.reasons", {}, Object.entries(plan.reasons).map(([topic, why]) => [make("dt", {}, topic), make("dd", {}, withCode(why))])),
  );
