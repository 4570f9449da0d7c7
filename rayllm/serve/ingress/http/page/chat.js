// The chat box. Each model has a conversation of its own, which goes on while another is shown.

import { Refusal, stream } from "./client.js";
import { amount, byId, duration, element, show } from "./dom.js";
import { markdown } from "./markdown.js";

const PAUSE_MS = 1500; // of silence, after which an answer says why it waits
const [turns, message, send] = ["turns", "message", "send"].map(byId);
const conversations = new Map();
let current = null;

function conversationWith(model) {
  if (!conversations.has(model.name)) conversations.set(model.name, { exchanges: [], replying: null });
  return Object.assign(conversations.get(model.name), { model });
}

function drawControls() {
  const { model, replying } = current;
  message.placeholder = model.chat ? "Send a message" : "This model has no chat template. Give it text to continue";
  if (model.pools) message.placeholder = "This model embeds or scores texts, and does not chat";
  message.disabled = model.pools;
  send.textContent = replying ? "Stop" : "Send";
}

export function chatWith(models, chosen) {
  models.forEach(conversationWith);
  const conversation = conversationWith(chosen);
  if (conversation !== current) turns.replaceChildren(...conversation.exchanges.flatMap((each) => each.turns));
  current = conversation;
  drawControls();
}

function whyPaused(model) {
  const replica = model.replicas.find((each) => ["recovering", "unresponsive"].includes(each.state));
  if (model.state === "stopping") return "The server is stopping.";
  if (replica) return `Paused: a replica is ${replica.state} (${replica.detail}). The answer will go on.`;
  return model.state === "ready" ? "Waiting for the server…" : `Paused: the model is ${model.state.replaceAll("_", " ")}.`;
}

function request({ model, exchanges }, text) {
  const common = { model: model.name, stream: true, stream_options: { include_usage: true } };
  if (!model.chat) return ["v1/completions", { ...common, prompt: text, max_tokens: Math.min(128, (model.max_model_len ?? 256) >> 1) }];
  const earlier = exchanges.filter((each) => each.answer).flatMap((each) => [
    { role: "user", content: each.text },
    { role: "assistant", content: each.answer },
  ]);
  return ["v1/chat/completions", { ...common, messages: [...earlier, { role: "user", content: text }] }];
}

function explain(error, conversation) {
  if (error.name === "AbortError") return "Stopped.";
  if (!(error instanceof Refusal)) return "The server does not answer.";
  const hasHistory = conversation.exchanges.some((each) => each.answer);
  return error.code === "context_length_exceeded" && hasHistory ? "This conversation fills the model's context. Press Clear to start a new one." : error.message;
}

function offerAgain(conversation, exchange) {
  const again = Object.assign(element("button", "", "Send again"), { type: "button" });
  again.addEventListener("click", () => {
    if (conversation.replying) return;
    conversation.exchanges.splice(conversation.exchanges.indexOf(exchange), 1);
    exchange.turns.forEach((turn) => turn.remove());
    ask(conversation, exchange.text);
  });
  exchange.turns[0].classList.add("unsent");
  exchange.turns[0].append(element("small", "", "Not answered, and not in the history. ", again));
}

async function ask(conversation, text) {
  const [reasoning, content, note] = [element("div", "reasoning"), element("div", "content"), element("small", "plain", "Waiting…")];
  const exchange = { text, answer: "", turns: [element("div", "turn user", text), element("div", "turn assistant", reasoning, content, note)] };
  const [path, body] = request(conversation, text);
  const sentAt = performance.now();
  let [firstAt, reason, heardAt] = [undefined, undefined, sentAt];
  const say = (tone, words) => Object.assign(note, { className: tone, textContent: words });
  const following = (change) => {
    const atEnd = conversation === current && turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
    change();
    if (atEnd) turns.scrollTop = turns.scrollHeight;
  };
  const watching = setInterval(() => performance.now() - heardAt > PAUSE_MS && following(() => say("warn", whyPaused(conversation.model))), 250);
  conversation.exchanges.push(exchange);
  conversation.replying = new AbortController();
  turns.append(...exchange.turns);
  turns.scrollTop = turns.scrollHeight;
  byId("chat").scrollIntoView({ block: "nearest" });
  drawControls();
  try {
    for await (const { choices: [choice], usage } of stream(path, body, conversation.replying.signal)) {
      const thought = choice?.delta?.reasoning ?? choice?.delta?.reasoning_content ?? "";
      const said = choice?.delta?.content ?? choice?.text ?? "";
      reason = choice?.finish_reason ?? reason;
      if (thought || said) {
        heardAt = performance.now();
        firstAt ??= heardAt;
        exchange.answer += said;
        following(() => {
          reasoning.append(thought);
          show(content, ...(conversation.model.chat ? markdown(exchange.answer) : [element("p", "", exchange.answer)]));
          say("plain", "");
        });
      }
      if (usage) {
        const [now, count] = [performance.now(), usage.completion_tokens];
        const speed = count > 1 && now > firstAt ? ` · ${amount((1000 * (count - 1)) / (now - firstAt))} tokens/s` : "";
        following(() => say("plain", `${count} tokens · first in ${duration(((firstAt ?? now) - sentAt) / 1000)}${speed} · ${reason}`));
      }
    }
  } catch (error) {
    following(() => say(error.name === "AbortError" ? "plain" : "bad", explain(error, conversation)));
  }
  clearInterval(watching);
  if (!exchange.answer) following(() => offerAgain(conversation, exchange));
  conversation.replying = null;
  drawControls();
}

function sendDraft() {
  const text = message.value;
  if (current.replying || !text.trim()) return;
  message.value = "";
  ask(current, text);
}

// The button changes its meaning at the first click of a double click, so the second must do nothing.
send.addEventListener("click", (event) => {
  if (event.detail > 1) return;
  if (current.replying) current.replying.abort();
  else sendDraft();
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  sendDraft();
});

// A message that got no answer goes back into the box, if that is empty.
byId("clear").addEventListener("click", () => {
  const last = current.exchanges.at(-1);
  if (last && !last.answer) message.value ||= last.text;
  current.replying?.abort();
  conversations.delete(current.model.name);
  chatWith([], current.model);
});
