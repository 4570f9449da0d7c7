// Polls the server once a second while the tab is in view, and draws the chosen model.

import { chatWith } from "./chat.js";
import { get, hasKey, setKey } from "./client.js";
import { amount, badge, byId, clock, element, show } from "./dom.js";
import { plots, SPAN_S } from "./plots.js";
import { notice, notices, recoveries, replicas, requests, usage } from "./tables.js";

let status = null;
let activity = null; // null while the ledger is down
let samples = {}; // by model
let chosen = null;
let answeredAt = null; // Unix time
let answering = true;
let polling = null;

function drawTabs(models, model) {
  const focused = byId("models").contains(document.activeElement) ? document.activeElement.value : null;
  const tabs = models.map((each) => {
    const tab = element("button", "", element("span", "name", each.name), badge(answering ? each.state : "unknown"));
    Object.assign(tab, { value: each.name, title: each.name });
    tab.setAttribute("aria-pressed", each === model);
    return tab;
  });
  show(byId("models"), ...tabs);
  [...byId("models").children].find((tab) => tab.value === focused)?.focus({ preventScroll: true });
}

function outage() {
  const since = answeredAt ? `These figures are from ${clock(answeredAt)}.` : "";
  if (!answering) return [notice("bad", status?.stopping ? "The server has stopped." : "The server does not answer.", since)];
  return status.stopping ? [notice("warn", "The server is stopping.", "Open requests may finish. New ones are refused.")] : [];
}

function draw() {
  const trouble = outage();
  show(byId("outage"), ...trouble);
  show(byId("connection"), badge(answering ? "live" : "offline"));
  document.body.classList.toggle("stale", !answering);
  if (!status) return;
  const models = status.models.map((each) => ({ ...each, chat: status.chat_models.includes(each.name), pools: status.pooling_models.includes(each.name) }));
  const model = models.find((each) => each.name === chosen) ?? models[0];
  byId("board").hidden = !model;
  byId("change-key").textContent = status.api_key.name ? `Key: ${status.api_key.name}` : "Change key";
  drawTabs(models, model);
  if (!model) return show(byId("outage"), ...trouble, notice("warn", "This key may use none of the server's models.", ""));
  const own = (rows) => (rows ?? []).filter((each) => [model.name, null].includes(each.model));
  show(byId("notices"), ...(trouble.length ? [] : notices(model, activity !== null, status.api_key.file_problem)));
  show(byId("plots"), ...plots(samples[model.name] ?? []));
  show(byId("replicas"), replicas(model));
  show(byId("recoveries"), recoveries(model));
  show(byId("usage"), usage(activity?.usage[model.name] ?? {}));
  show(byId("requests"), requests([...own(activity?.open_requests), ...own(activity?.requests)]));
  const context = model.max_model_len ? `context of ${amount(model.max_model_len)} tokens · ` : "";
  byId("about").textContent = `${context}supervisor ${model.supervisor.state}`;
  chatWith(models, model);
}

async function refresh() {
  const ledger = status?.ledger.pid;
  status = await get("status");
  if (status.ledger.pid && status.ledger.pid !== ledger) samples = {}; // a new ledger's totals begin at zero
  const since = Math.max(0, ...Object.values(samples).map((kept) => kept.at(-1)?.at ?? 0));
  const found = status.ledger.pid ? await get(`activity?since=${since}`).catch(() => null) : null;
  activity = found ?? (status.stopping ? activity : null);
  for (const [model, fresh] of Object.entries(found?.samples ?? {})) {
    samples[model] = [...(samples[model] ?? []), ...fresh].slice(-2 * SPAN_S);
  }
  answeredAt = Date.now() / 1000;
}

function askForKey(note) {
  byId("unlock-note").textContent = note;
  byId("unlock").hidden = false;
  byId("key").focus();
}

async function poll() {
  polling = null;
  try {
    if (!document.hidden || !status) {
      await refresh();
      answering = true;
    }
  } catch (error) {
    if (error.status === 401) {
      for (const id of ["connection", "models", "outage"]) show(byId(id));
      [status, byId("board").hidden] = [null, true];
      return askForKey(hasKey() ? "The server does not know that key." : "It is kept in this tab only.");
    }
    answering = false;
  }
  byId("change-key").hidden = !hasKey();
  draw();
  clearTimeout(polling);
  polling = setTimeout(poll, 1000);
}

byId("models").addEventListener("click", (event) => {
  chosen = event.target.closest("button")?.value ?? chosen;
  draw();
});

byId("change-key").addEventListener("click", () => {
  if (byId("unlock").hidden) askForKey("It replaces the present one, in this tab only.");
  else byId("unlock").hidden = true;
});

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  event.target.reset();
  event.target.hidden = true;
  samples = {};
  clearTimeout(polling);
  poll();
});

poll();
