// The file of `spanwise chat`'s /save and /load. What only the page knows goes in further fields, which /load ignores.

import { add, branch, isText, newChat, picturesOf, textOf } from "./conversation.js";
import { base64Of, fromBase64 } from "./pictures.js";

const [FORMAT, VERSION] = ["spanwise-chat", 1];
const MAX_FILE_MIB = 256;
const ROLES = ["system", "user", "assistant"];
const ABOUT_ANSWERS = { model: "string", reasoning: "string", ending: "string", tokens: "number", speed: "number" };
const SETTINGS = { temperature: "number", length: "number" };

/** The fields of `source` that have their expected type. */
const pick = (source, types) =>
  Object.fromEntries(Object.keys(types).filter((name) => typeof source?.[name] === types[name]).map((name) => [name, source[name]]));

function entryOf(message) {
  const pictures = picturesOf(message);
  const entry = { role: message.role, text: textOf(message), images: pictures.map(base64Of) };
  if (message.parts.length !== pictures.length + 1 || !isText(message.parts.at(-1))) {
    let index = 0;
    entry.parts = message.parts.map((part) => (isText(part) ? part : index++));
  }
  return { ...entry, ...pick(message, ABOUT_ANSWERS) };
}

export function fileOf(chat) {
  const { system } = chat.settings;
  const messages = [...(system ? [{ role: "system", parts: [system] }] : []), ...branch(chat)].map(entryOf);
  const saved = { format: FORMAT, version: VERSION, model: chat.model, settings: pick(chat.settings, SETTINGS), messages };
  return new Blob([JSON.stringify(saved, null, 1)], { type: "application/json" });
}

function messageOf(entry, position) {
  const damaged = (what) => new Error(`message ${position + 1} ${what}.`);
  if (!ROLES.includes(entry?.role)) throw damaged(`has none of the roles ${ROLES.join(", ")}`);
  if (!isText(entry.text)) throw damaged("has no text");
  const images = entry.images ?? [];
  const isBase64 = (data) => isText(data) && data.length % 4 === 0 && !/[^A-Za-z0-9+/]/.test(data.replace(/==?$/, ""));
  if (!Array.isArray(images) || !images.every(isBase64)) throw damaged("has a picture that isn't base64");
  const pictures = images.map((data, index) => fromBase64(data, `Picture ${index + 1}`));
  const order = entry.parts ?? [...pictures.keys(), entry.text];
  const parts = Array.isArray(order) ? order.map((part) => (isText(part) ? part : pictures[part])) : [];
  const placed = picturesOf({ parts });
  if (textOf({ parts }) !== entry.text || placed.length !== pictures.length || placed.some((each, n) => each !== pictures[n])) {
    throw damaged("has parts that are not its text and its images");
  }
  return { role: entry.role, parts, ...pick(entry, ABOUT_ANSWERS) };
}

export async function chatOf(file) {
  if (file.size > MAX_FILE_MIB * 2 ** 20) throw new Error(`it is over ${MAX_FILE_MIB} MiB.`);
  const saved = await new Response(file).json().catch(() => null);
  if (saved === null) throw new Error("it isn't whole JSON in UTF-8.");
  if (saved.format !== FORMAT) throw new Error(`it has no "format": "${FORMAT}".`);
  if (saved.version > VERSION) throw new Error("it was saved by a newer Spanwise. Upgrade this one.");
  if (!Array.isArray(saved.messages)) throw new Error("it has no list of messages.");
  const messages = saved.messages.map(messageOf);
  const system = messages[0]?.role === "system" && messages[0].parts.every(isText) ? textOf(messages.shift()) : "";
  const { uid, name = uid } = pick(saved.model, { uid: "string", name: "string" });
  const chat = newChat({ model: uid && { uid, name }, settings: { system, ...pick(saved.settings, SETTINGS) } });
  for (const message of messages) add(chat, message);
  return chat;
}
