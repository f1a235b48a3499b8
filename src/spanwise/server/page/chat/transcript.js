// The open conversation's messages. A message's element stays for as long as it is shown, and so does a selection in it.

import { byId, draw, make } from "../dom.js";
import { branch } from "./conversation.js";
import { follow } from "./scrolling.js";
import { chat, onChange } from "./state.js";
import { turn } from "./turn.js";

const shown = []; // { id, element, update }
let shownChat = null;

onChange((only) => {
  if (only) {
    if (chat.messages[only.id] === only) shown.findLast(({ id }) => id === only.id)?.update(only);
    return;
  }
  const messages = branch(chat);
  const firstChange = chat === shownChat ? shown.findIndex(({ id }, index) => id !== messages[index]?.id) : 0;
  if (firstChange >= 0) for (const { element } of shown.splice(firstChange)) element.remove();
  for (const message of messages.slice(shown.length)) {
    shown.push({ id: message.id, ...turn(message) });
    byId("turns").append(shown.at(-1).element);
  }
  for (const { id, update } of shown.toReversed()) update(chat.messages[id]); // those in sight are rendered first
  draw(byId("system-prompt"), chat.settings.system.trim(), (text) => text && [make("b", {}, "System prompt: "), text]);
  if (chat !== shownChat) follow();
  shownChat = chat;
});
