// The doctor, on the Machine view: its matrix of links and its findings.

import { call, findingsOf } from "./api.js";
import { byId, draw, make } from "./dom.js";
import { findings, pill, size } from "./parts.js";
import { refresh, store, subscribe, update } from "./store.js";

let asking = false;
let complaint = null; // `{ findings, about }`: why the doctor didn't run, shown while `situation()` is still `about`

const situation = () => JSON.stringify([store.reachable, store.machine.doctor, store.machine.doctor_running]);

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

const verdict = (report) => (report.findings.length ? findings(report.findings) : make("p", {}, "The doctor found nothing wrong."));

subscribe(({ machine }) => {
  byId("run-doctor").disabled = !machine || asking || machine.doctor_running;
  if (!machine) return;
  const { doctor: report, gpus } = machine;
  const running = asking || machine.doctor_running;
  if (running || complaint?.about !== situation()) complaint = null;
  byId("run-doctor").textContent = running ? "Testing…" : "Run the doctor";
  draw(byId("doctor-status"), [running, complaint], () => [
    running && [make("p", {}, "The doctor is testing the GPUs.", report && " Below is its last report."), make("progress")],
    complaint && findings(complaint.findings),
  ]);
  draw(byId("links"), { indices: gpus.map((gpu) => gpu.index), links: report?.links ?? [] }, matrix);
  draw(byId("doctor-findings"), report, () => report && verdict(report));
});

byId("run-doctor").onclick = async () => {
  asking = true;
  update({});
  const refused = await call("api/doctor", {}).then(() => [], findingsOf);
  await Promise.all([refresh("machine"), refresh("models")]);
  asking = false;
  // "overloaded" means that another tab has started it, which the polling shows.
  complaint = { findings: refused.filter(({ cause }) => cause !== "overloaded"), about: situation() };
  update({});
};
