// A conversation, as plain data. Each message names its `parent`, so an edit or a new answer branches off and replaces
// nothing. `leaf` is the end of the branch that is shown.
//
// A message's `parts` are texts and pictures, `{ name, url }`. An answer also has `model`, `reasoning`, `notes` on its
// prompt, its count of `tokens`, their `speed`, and an `ending` unless it is whole.

const ROOT = -1;
const TITLE_LENGTH = 80;

export const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export const newChat = ({ model = null, settings = {} } = {}) => ({
  id: newId(),
  model, // { uid, name }
  settings: { system: "", temperature: null, length: null, ...settings },
  messages: [],
  leaf: ROOT,
  attached: [], // the pictures of the next message
  draft: "",
});

export const isText = (part) => typeof part === "string";
export const textOf = ({ parts }) => parts.filter(isText).join("\n");
export const picturesOf = ({ parts }) => parts.filter((part) => !isText(part));

export const isBlank = ({ messages, attached, draft, settings }) => !(messages.length || attached.length || draft || settings.system);

export function titleOf(chat) {
  const first = branch(chat).find(({ role }) => role === "user");
  const words = first ? textOf(first) || "A picture" : chat.draft;
  return words.trim().slice(0, TITLE_LENGTH).replace(/\s+/g, " ") || "New chat";
}

export function add(chat, fields, parent = chat.leaf) {
  const message = { ...fields, id: chat.messages.length, parent };
  chat.messages.push(message);
  chat.leaf = message.id;
  return message;
}

/** The messages that are shown, the oldest first. */
export function branch({ messages, leaf }) {
  const found = [];
  for (let id = leaf; id !== ROOT; id = messages[id].parent) found.push(messages[id]);
  return found.reverse();
}

export const versionsOf = ({ messages }, { parent }) => messages.filter((each) => each.parent === parent);

/** Shows this message, and the newest of what followed it. */
export function switchTo(chat, message) {
  const following = new Set([message.id]);
  for (const { id, parent } of chat.messages) if (following.has(parent)) following.add(id);
  chat.leaf = [...following].at(-1);
}
