// Has a model answer a question, and records on the answer how it ended.

import { events, findingsOf, request } from "../api.js";
import { add, branch } from "./conversation.js";
import { promptOf } from "./prompt.js";
import { redraw, save } from "./state.js";
import { beginWriting, endWriting } from "./writing.js";

const SAVE_MS = 500;

const sentence = (text) => text[0].toUpperCase() + text.slice(1);

/** Adds what a chunk says to the answer. Until the server gives its count, each piece is taken for a token. */
function takeChunk(answer, { choices: [choice], usage, findings = [] }, clock) {
  const { content, reasoning_content: reasoning } = choice?.delta ?? {};
  if (content || reasoning) {
    answer.parts = [(answer.parts[0] + (content ?? "")).trimStart()];
    answer.reasoning += reasoning ?? "";
    answer.tokens += 1;
    clock.last = performance.now();
    clock.first ??= clock.last;
  }
  if (usage) answer.tokens = usage.completion_tokens;
  if (clock.last > clock.first) answer.speed = (1000 * (answer.tokens - 1)) / (clock.last - clock.first);
  for (const { cause, message } of findings) answer.notes[cause] ??= sentence(message);
}

/** Returns the answer's `ending`, or null if it is whole. */
async function write(chat, answer, model, signal) {
  const { system, temperature, length } = chat.settings;
  const { messages, notes } = await promptOf(branch(chat).slice(0, -1), system, model);
  const asked = { model: model.uid, messages, temperature, max_tokens: length, truncation: "auto", separate_reasoning: true };
  const response = await request("v1/chat/completions", { ...asked, stream: true, stream_options: { include_usage: true } }, signal);
  answer.notes = notes;
  const clock = {};
  let [reason, saving] = [null, null];
  const saveNow = () => {
    saving = null;
    save(chat);
  };
  try {
    for await (const chunk of events(response)) {
      takeChunk(answer, chunk, clock);
      reason ??= chunk.choices[0]?.finish_reason;
      redraw(answer);
      saving ??= setTimeout(saveNow, SAVE_MS);
    }
  } catch (error) {
    if (error.findings || signal.aborted) throw error;
  } finally {
    clearTimeout(saving);
  }
  if (!reason) return "broken";
  if (reason !== "length") return answer.parts[0] ? null : "empty";
  return length && answer.tokens >= length ? "length" : "context";
}

export function ask(chat, question, model) {
  const blank = { role: "assistant", parts: [""], reasoning: "", tokens: 0, notes: {} };
  const answer = add(chat, { ...blank, model: model.name, ending: "unfinished" }, question.id);
  const controller = new AbortController();
  const endingOf = (error) => {
    if (controller.signal.aborted) return "stopped";
    if (error.findings?.[0].cause === "model-stopped") return "model-stopped";
    answer.findings = findingsOf(error);
    return "failed";
  };
  const ended = write(chat, answer, model, controller.signal)
    .catch(endingOf)
    .then((ending) => {
      Object.assign(answer, { ending, parts: [answer.parts[0].trimEnd()] });
      endWriting(chat);
      return save(chat);
    });
  const stop = () => {
    controller.abort();
    return ended;
  };
  beginWriting(chat, answer, stop);
  save(chat);
}
