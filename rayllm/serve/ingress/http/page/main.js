// Polls the server once a second while the tab is in view, and draws the chosen model.

import { chatWith } from "./chat.js";
import { get, hasKey, setKey } from "./client.js";
import { amount, badge, byId, element, show } from "./dom.js";
import { plots, SPAN_S } from "./plots.js";
import { notices, recoveries, replicas, requests } from "./tables.js";

let status = null;
let activity = null; // null while the ledger is down
let samples = {}; // by model
let chosen = null;

function draw() {
  const model = status.models.find((each) => each.name === chosen) ?? status.models[0];
  const tabs = status.models.map((each) => {
    const tab = element("button", "", each.name, badge(each.state));
    tab.value = each.name;
    tab.setAttribute("aria-pressed", each === model);
    return tab;
  });
  show(byId("models"), ...tabs);
  show(byId("notices"), ...notices(model, activity !== null));
  show(byId("plots"), ...plots(samples[model.name] ?? []));
  show(byId("replicas"), replicas(model));
  show(byId("recoveries"), recoveries(model));
  show(byId("requests"), requests((activity?.requests ?? []).filter((each) => [model.name, null].includes(each.model))));
  const context = model.max_model_len ? `context of ${amount(model.max_model_len)} tokens · ` : "";
  byId("about").textContent = `${context}supervisor ${model.supervisor.state}`;
  chatWith({ ...model, chat: status.chat_models.includes(model.name), pools: status.pooling_models.includes(model.name) });
}

async function refresh() {
  const ledger = status?.ledger.pid;
  status = await get("status");
  if (status.ledger.pid !== ledger) samples = {}; // a new ledger's totals begin at zero
  const since = Math.max(0, ...Object.values(samples).map((kept) => kept.at(-1)?.at ?? 0));
  activity = status.ledger.pid ? await get(`activity?since=${since}`).catch(() => null) : null;
  for (const [model, fresh] of Object.entries(activity?.samples ?? {})) {
    samples[model] = [...(samples[model] ?? []), ...fresh].slice(-2 * SPAN_S);
  }
  draw();
}

function lock(locked) {
  byId("unlock").hidden = !locked;
  byId("board").hidden = locked;
}

async function poll() {
  try {
    if (!document.hidden || !status) await refresh();
    lock(false);
    show(byId("connection"), badge("live"));
  } catch (error) {
    if (error.status === 401) {
      if (hasKey()) byId("unlock-note").textContent = "The server does not know that key.";
      show(byId("connection"));
      lock(true);
      return byId("key").focus();
    }
    show(byId("connection"), badge("no answer: these figures are old"));
  }
  setTimeout(poll, 1000);
}

byId("models").addEventListener("click", (event) => {
  chosen = event.target.closest("button")?.value ?? chosen;
  draw();
});

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  event.target.reset();
  event.target.hidden = true;
  poll();
});

poll();
