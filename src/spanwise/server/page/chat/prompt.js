// What of a conversation a model is sent. The server drops whatever more turns its context has no room for.

import { isText, picturesOf, textOf } from "./conversation.js";
import { urlToSend } from "./pictures.js";

const CHARACTERS_PER_TOKEN = 16; // more than any ordinary text has
const TOKENS_PER_MESSAGE = 2; // fewer than any template adds
const PICTURE_BYTES = 24 * 2 ** 20; // of the server's limit on a body

/** A turn is a question and what followed it. One that got nothing of an answer is left out. */
function answeredTurns(messages) {
  const turns = [];
  for (const message of messages) {
    if (message.role === "user" || !turns.length) turns.push([]);
    turns.at(-1).push(message);
  }
  const isEmptyAnswer = (message) => message.role === "assistant" && !textOf(message) && !message.reasoning;
  return turns.filter((turn) => !turn.some(isEmptyAnswer));
}

/** Leaves out the turns that can't fit under any tokenizer, so that a long conversation is never too long to send. */
function newestTurns(turns, context) {
  let tokens = 0;
  const overflowing = turns.findLastIndex((turn) => {
    for (const message of turn) tokens += TOKENS_PER_MESSAGE + textOf(message).length / CHARACTERS_PER_TOKEN;
    return tokens > context;
  });
  return turns.slice(Math.min(overflowing + 1, turns.length - 1));
}

/** From each picture that can be sent to its URL. */
async function newestPictures(pictures, most) {
  const urls = new Map();
  let bytes = 0;
  for (const picture of pictures.toReversed().slice(0, most)) {
    const url = await urlToSend(picture);
    if ((bytes += url.length) > PICTURE_BYTES) break;
    urls.set(picture, url);
  }
  return urls;
}

function picturesNote({ name, images }, left, sent) {
  const dropped = left === 1 ? "picture" : `${left} pictures`;
  if (!images) return `${name} takes no pictures, so it doesn't see the ${dropped} above.`;
  return `The model can be sent ${sent === 1 ? "one picture" : `${sent} pictures`} at a time, so it no longer sees the oldest ${dropped}.`;
}

/** OpenAI's `messages` for a branch that ends with a question, and `notes`, by cause, on what is left out. */
export async function promptOf(branch, system, model) {
  const turns = answeredTurns(branch);
  const kept = newestTurns(turns, model.context);
  const pictures = kept.flat().flatMap(picturesOf);
  const urls = await newestPictures(pictures, model.images);
  const messages = kept.flat().map(({ role, parts }) => ({
    role,
    content: parts
      .filter((part) => isText(part) || urls.has(part))
      .map((part) => (isText(part) ? { type: "text", text: part } : { type: "image_url", image_url: { url: urls.get(part) } })),
  }));
  if (system.trim()) messages.unshift({ role: "system", content: system });
  const notes = {};
  if (kept.length < turns.length) notes["context-overflow"] = "The context is full, so the model no longer sees the oldest turns.";
  if (urls.size < pictures.length) notes.image = picturesNote(model, pictures.length - urls.size, urls.size);
  return { messages, notes };
}
