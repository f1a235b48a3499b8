// Switches between the views, and says when the GPUs are simulated.

import "./chat/view.js";
import "./doctor.js";
import "./explain.js";
import "./machine.js";
import "./models.js";
import { byId } from "./dom.js";
import { startPolling, subscribe, update } from "./store.js";

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.some((link) => link.hash === location.hash) ? location.hash : "#models";
  for (const link of links) {
    link.ariaCurrent = link.hash === current ? "page" : null;
    byId(`view-${link.hash.slice(1)}`).hidden = link.hash !== current;
  }
  update({});
}

subscribe(({ machine }) => {
  byId("simulated").hidden = !machine?.simulated;
  byId("simulated").textContent = `These GPUs are simulated: ${machine?.simulated}. Nothing here runs on a real one.`;
});
addEventListener("hashchange", showView);
showView();
startPolling();
