// The Machine view: the GPUs, and who has their memory.

import { coloursOf } from "./colours.js";
import { byId, draw, make } from "./dom.js";
import { bar, cardName, legend, size } from "./parts.js";
import { subscribe } from "./store.js";

function gpuCard({ index, name, capability, total, free, reserve, claimed, available, has_kernels }) {
  const parts = [...claimed];
  const left = available ?? Math.max(free - reserve, 0);
  const rest = total - left - parts.reduce((sum, part) => sum + part.bytes, 0);
  if (rest > 0) parts.push({ kind: "others", label: "reserve and other use", bytes: rest });
  return make(
    "div.card.stack.tight.gpu",
    {},
    make("p.muted", {}, `GPU ${index} · capability ${capability.join(".")}`),
    make("h3", {}, cardName(name)),
    !has_kernels && make("p.bad", {}, "The installed PyTorch can't use it."),
    bar(parts, total),
    make("p", {}, make("b", {}, size(left)), ` left of ${size(total)}`),
    legend(parts),
  );
}

subscribe(({ machine, models }) => {
  if (!machine) return;
  const colours = coloursOf(machine.gpus.flatMap(({ claims = {} }) => Object.keys(claims)));
  const nameOf = (uid) => models?.find((model) => model.uid === uid)?.name ?? uid;
  const part = ([uid, bytes]) => ({ kind: "claim", label: nameOf(uid), bytes, colour: colours.get(uid) });
  const gpus = machine.gpus.map((gpu) => ({ ...gpu, claimed: Object.entries(gpu.claims ?? {}).map(part) }));
  const none = make("p.card", {}, "No GPU was found, so models run on the CPU. The doctor can say why.");
  draw(byId("gpus"), gpus, () => (gpus.length ? gpus.map(gpuCard) : none));
});
