// What this server's tabs tell each other about their conversations.

const channel = new BroadcastChannel("spanwise-chats");

export const tell = (kind, news = {}) => channel.postMessage({ kind, ...news });

export const hear = (kind, listener) => channel.addEventListener("message", ({ data }) => data.kind === kind && listener(data));
