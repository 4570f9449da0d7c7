// The chat box. Each model has a conversation of its own.

import { stream } from "./client.js";
import { amount, byId, duration, element } from "./dom.js";

const [turns, message, send] = ["turns", "message", "send"].map(byId);
const conversations = new Map();
let current = null;
let replying = null; // aborts the reply that is under way

export function chatWith(model) {
  if (!conversations.has(model.name)) conversations.set(model.name, { messages: [], turns: [] });
  const conversation = Object.assign(conversations.get(model.name), { model });
  message.placeholder = model.chat ? "Send a message" : "This model has no chat template. Give it text to continue";
  if (model.pools) message.placeholder = "This model embeds or scores texts, and does not chat";
  message.disabled = model.pools;
  if (conversation === current) return;
  replying?.abort();
  current = conversation;
  turns.replaceChildren(...current.turns);
}

function request({ model, messages }, text) {
  const common = { model: model.name, stream: true, stream_options: { include_usage: true } };
  if (model.chat) return ["v1/chat/completions", { ...common, messages: [...messages, { role: "user", content: text }] }];
  return ["v1/completions", { ...common, prompt: text, max_tokens: Math.min(128, (model.max_model_len ?? 256) >> 1) }];
}

async function ask(conversation, text) {
  const [reasoning, content, note] = [element("div", "reasoning"), element("div", "content"), element("small", "plain", "Waiting…")];
  const added = [element("div", "turn user", text), element("div", "turn assistant", reasoning, content, note)];
  conversation.turns.push(...added);
  turns.append(...added);
  turns.scrollTop = turns.scrollHeight;
  const sentAt = performance.now();
  let firstAt, reason;
  try {
    for await (const { choices: [choice], usage } of stream(...request(conversation, text), replying.signal)) {
      const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
      const thought = choice?.delta?.reasoning ?? choice?.delta?.reasoning_content ?? "";
      const said = choice?.delta?.content ?? choice?.text ?? "";
      reasoning.append(thought);
      content.append(said);
      if (thought || said) {
        firstAt ??= performance.now();
        note.textContent = "";
      }
      reason = choice?.finish_reason ?? reason;
      if (usage) {
        const [now, count] = [performance.now(), usage.completion_tokens];
        const speed = count > 1 && now > firstAt ? ` · ${amount((1000 * (count - 1)) / (now - firstAt))} tokens/s` : "";
        note.textContent = `${count} tokens · first in ${duration(((firstAt ?? now) - sentAt) / 1000)}${speed} · ${reason}`;
      }
      if (following) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    Object.assign(note, { className: stopped ? "plain" : "bad", textContent: stopped ? "Stopped." : error.message });
  }
  if (content.textContent) {
    conversation.messages.push({ role: "user", content: text }, { role: "assistant", content: content.textContent });
  }
}

byId("compose").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (replying) return replying.abort();
  const text = message.value;
  if (!text.trim()) return;
  [replying, message.value, send.textContent] = [new AbortController(), "", "Stop"];
  await ask(current, text);
  [replying, send.textContent] = [null, "Send"];
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) send.click();
});

byId("clear").addEventListener("click", () => {
  conversations.delete(current.model.name);
  chatWith(current.model);
});
