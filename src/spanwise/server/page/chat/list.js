// The list of conversations: opening, starting, deleting, importing and exporting them.

import { byId, draw, make } from "../dom.js";
import { offerComposer } from "./composer.js";
import { titleOf } from "./conversation.js";
import { chatOf, fileOf } from "./file.js";
import { usualModel } from "./model.js";
import { notify } from "./notices.js";
import { chat, chats, onChange, open, openStored, remove, save, startChat } from "./state.js";

/** On a phone the list takes the transcript's place. */
const showList = (isShown) => (byId("show-chats").ariaExpanded = String(isShown));

function enter() {
  showList(false);
  offerComposer();
}

export async function importChat(file) {
  try {
    const imported = await chatOf(file);
    save(imported);
    open(imported);
    enter();
  } catch (error) {
    notify(`${file.name} wasn't imported: ${error.message}`);
  }
}

function exportChat() {
  const href = URL.createObjectURL(fileOf(chat));
  const name = titleOf(chat).slice(0, 40).match(/[\p{L}\p{N}]+/gu)?.join("-") ?? "chat";
  make("a", { href, download: `${name}.json` }).click();
  URL.revokeObjectURL(href);
}

const focusUndo = () => byId("notices").querySelector("button")?.focus();

const item = ({ id, title, isOpen }) =>
  make(
    "li",
    {},
    make("button.quiet", { title, ariaCurrent: String(isOpen), onclick: () => openStored(id).then(enter) }, title),
    make("button.quiet", { ariaLabel: `Delete ${title}`, onclick: () => remove(id).then(focusUndo) }, "✕"),
  );

onChange(() => {
  const listed = chats().map(({ id, title }) => ({ id, title, isOpen: id === chat.id }));
  draw(byId("chats"), listed, () => (listed.length ? listed.map(item) : make("li.muted", {}, "Your chats are kept in this browser.")));
  byId("export-chat").disabled = !chat.messages.length;
});

byId("show-chats").onclick = ({ target }) => showList(target.ariaExpanded !== "true");
byId("new-chat").onclick = () => {
  startChat(usualModel());
  enter();
};
byId("export-chat").onclick = exportChat;
byId("import-chat").onclick = () => byId("chat-file").click();
byId("chat-file").onchange = ({ target }) => {
  for (const file of target.files) importChat(file);
  target.value = "";
};
