// The Machine view: the GPUs, their memory, and the doctor's matrix of links.

import { call, findingsOf } from "./api.js";
import { byId, draw, fill, make } from "./dom.js";
import { bar, cardName, findings, legend, pill, size } from "./parts.js";
import { refresh, subscribe } from "./store.js";

const CLAIM_KINDS = ["weights", "cache", "activations"]; // for their colours

function gpuCard({ index, name, capability, total, free, reserve, claims = {}, available, has_kernels }) {
  const parts = Object.entries(claims).map(([label, bytes], n) => ({ kind: CLAIM_KINDS[n % 3], label, bytes }));
  const left = available ?? Math.max(free - reserve, 0);
  const rest = total - left - parts.reduce((sum, part) => sum + part.bytes, 0);
  if (rest > 0) parts.push({ kind: "others", label: "reserve and other use", bytes: rest });
  return make(
    "div.card.stack.tight.gpu",
    {},
    make("p.muted", {}, `GPU ${index} · capability ${capability.join(".")}`),
    make("h3", {}, cardName(name)),
    !has_kernels && make("p.bad", {}, "The installed PyTorch can't use it."),
    bar(parts, total),
    make("p", {}, make("b", {}, size(left)), ` left of ${size(total)}`),
    legend(parts),
  );
}

function matrix({ indices, links }) {
  if (indices.length < 2) return make("p", {}, "With fewer than two GPUs there are no links.");
  const cell = (source, target) => {
    if (source === target) return make("td.muted", {}, "·");
    const link = links.find((each) => each.source === source && each.target === target) ?? { status: "untested" };
    const speed = link.bandwidth ? `, ${size(link.bandwidth)}/s` : "";
    return make("td", {}, pill(link.status, link.status + speed, link.detail));
  };
  return make(
    "table",
    {},
    make("tr", {}, make("td"), indices.map((index) => make("th", { scope: "col" }, `to ${index}`))),
    indices.map((source) =>
      make("tr", {}, make("th", { scope: "row" }, `from ${source}`), indices.map((target) => cell(source, target))),
    ),
  );
}

subscribe(({ machine }) => {
  if (!machine) return;
  const none = make("p.card", {}, "No GPU was found, so models run on the CPU. The doctor can say why.");
  draw(byId("gpus"), machine.gpus, (gpus) => (gpus.length ? gpus.map(gpuCard) : none));
  draw(byId("links"), { indices: machine.gpus.map((gpu) => gpu.index), links: machine.doctor?.links ?? [] }, matrix);
  draw(byId("doctor-findings"), machine.doctor, (report) => {
    if (report) return report.findings.length ? findings(report.findings) : make("p", {}, "The doctor found nothing wrong.");
  });
});

byId("run-doctor").onclick = async ({ target: button }) => {
  const label = button.textContent;
  Object.assign(button, { disabled: true, textContent: "Testing…" });
  try {
    await call("api/doctor", {});
    await refresh("machine");
  } catch (error) {
    fill(byId("doctor-findings"), findings(findingsOf(error)));
  }
  Object.assign(button, { disabled: false, textContent: label });
};
