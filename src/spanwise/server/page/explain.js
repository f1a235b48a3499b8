// The Explain view: from a pasted log to findings.

import { call, findingsOf } from "./api.js";
import { byId, fill, make } from "./dom.js";
import { findings } from "./parts.js";

const NOTHING = "Nothing in this log is recognised. If you suspect the GPUs, run the doctor under Machine.";
const explanation = byId("explanation");
let reading = null; // the AbortController of the last request

byId("log").oninput = () => {
  reading?.abort();
  fill(explanation);
};

byId("explain-form").onsubmit = async (event) => {
  event.preventDefault();
  reading?.abort();
  const { signal } = (reading = new AbortController());
  fill(explanation, make("p.muted", {}, "Reading…"));
  const found = await call("api/explain", { log: byId("log").value }, signal).then((answer) => answer.findings, findingsOf);
  if (signal.aborted) return;
  fill(explanation, found.length ? findings(found) : make("p.card", {}, NOTHING));
  explanation.firstChild.scrollIntoView({ block: "nearest" });
};
