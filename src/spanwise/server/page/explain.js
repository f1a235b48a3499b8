// The Explain view: from a pasted log to findings.

import { call, findingsOf } from "./api.js";
import { byId, fill, make } from "./dom.js";
import { findings } from "./parts.js";

byId("explain-form").onsubmit = async (event) => {
  event.preventDefault();
  fill(byId("explanation"), make("p.muted", {}, "Reading…"));
  const found = await call("api/explain", { log: byId("log").value }).then((answer) => answer.findings, findingsOf);
  const nothing = "Nothing in this log is recognised. If you suspect the GPUs, run the doctor under Machine.";
  fill(byId("explanation"), found.length ? findings(found) : make("p.card", {}, nothing));
};
