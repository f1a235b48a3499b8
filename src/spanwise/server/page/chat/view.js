// The Chat view: it joins its parts to the rest of the page.

import "./model.js"; // first, since it gives a new conversation the model that the others draw
import "./transcript.js";
import { byId } from "../dom.js";
import { store, subscribe } from "../store.js";
import { attach, focusComposer, offerComposer } from "./composer.js";
import { importChat } from "./list.js";
import { named } from "./model.js";
import { chat, redraw, restore, startChat } from "./state.js";

const view = byId("view-chat");

// The second click of a double click would land on whatever the first has put there.
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.closest("button") || event.target.closest(".versions")) return;
  event.preventDefault();
  event.stopPropagation();
}
view.addEventListener("click", ignoreRepeat, { capture: true });

const bringsFiles = ({ dataTransfer }) => !view.hidden && dataTransfer.types.includes("Files");

addEventListener("dragover", (event) => {
  if (!bringsFiles(event)) return;
  event.preventDefault();
  view.classList.add("dropping");
});
addEventListener("dragleave", () => view.classList.remove("dropping"));
addEventListener("drop", (event) => {
  if (!bringsFiles(event)) return;
  event.preventDefault();
  view.classList.remove("dropping");
  for (const file of event.dataTransfer.files) (/\.json$/i.test(file.name) ? importChat : attach)(file);
  focusComposer();
});

byId("to-chat").addEventListener("click", () => {
  const model = named(store.models.find(({ uid }) => uid === store.chosen));
  if (chat.model?.uid !== model.uid) startChat(model);
});

let wasShown = false;
subscribe(() => {
  redraw();
  if (!view.hidden && !wasShown) offerComposer();
  wasShown = !view.hidden;
});
restore();
