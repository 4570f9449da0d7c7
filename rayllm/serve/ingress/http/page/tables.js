// The notices and tables, from /status and /activity.

import { amount, badge, clock, duration, element, percent } from "./dom.js";

const SLOW_STEP_S = 5;

// A column is [heading, class, what a row shows in it].
function table(rows, columns, whenEmpty) {
  if (!rows.length) return element("p", "dim", whenEmpty);
  const line = (cells) => element("tr", "", ...cells);
  const head = line(columns.map(([heading, kind]) => element("th", kind, heading)));
  const body = rows.map((row) => line(columns.map(([, kind, read]) => element("td", kind, read(row)))));
  return element("table", "", element("thead", "", head), element("tbody", "", ...body));
}

const code = (text) => element("code", "", text);
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? code(part) : part));

export function replicas(model) {
  const known = (read) => (row) => (model.supervisor.pid && row.state !== "unresponsive" ? read(row) : "–");
  const worker = (each) => `rank ${each.rank}: pid ${each.pid}`;
  const columns = [
    ["Replica", "", (row) => element("span", "", code(row.id), row.role === "prefill" ? " (prefill)" : "")],
    ["State", "", (row) => badge(row.state)],
    ["Processes", "wide", (row) => [`driver: pid ${row.pid} on ${row.node}`, ...row.workers.map((each) => worker(each) + (each.node === row.node ? "" : ` on ${each.node}`))].join("; ")],
    ["Running", "number", known((row) => amount(row.num_requests_running))],
    ["Waiting", "number", known((row) => amount(row.num_requests_waiting))],
    ["KV cache", "number", known((row) => percent(row.kv_cache_usage_perc))],
    ["Restarts", "number", (row) => amount(row.restarts)],
  ];
  return table(model.replicas, columns, "None is running.");
}

export function recoveries(model) {
  const columns = [
    ["Time", "", (row) => clock(row.ended_at)],
    ["Replica", "", (row) => code(row.replica)],
    ["Replaced", "", (row) => row.scope],
    ["Cause", "wide", (row) => row.cause],
    ["Pause", "number", (row) => duration(row.pause_s + row.recompute_s)],
    ["Requests resumed", "number", (row) => amount(row.resumed)],
  ];
  return table(model.recoveries.toReversed(), columns, "None so far.");
}

export function requests(rows) {
  const columns = [
    ["Began", "", (row) => clock(row.received_at)],
    ["Id", "id", (row) => code(row.id)],
    ...(rows.some((row) => row.key_name) ? [["Key", "", (row) => row.key_name ?? "–"]] : []),
    ["Reason", "", (row) => badge(row.reason ?? "open")],
    ["What happened", "wide", (row) => row.explanation],
    ["First token", "number", (row) => (row.first_token_s === null ? "–" : duration(row.first_token_s))],
  ];
  return table(rows, columns, "None so far.");
}

export function usage(byKey) {
  const count = (name) => (row) => amount(row[name] ?? 0);
  const columns = [
    ["Key", "wide", (row) => row.name || "(no name)"],
    ["Requests", "number", count("requests")],
    ["Refused at a limit", "number", count("rate_limited")],
    ["Prompt tokens", "number", count("prompt_tokens")],
    ["Cached", "number", count("cached_tokens")],
    ["Output tokens", "number", count("generation_tokens")],
  ];
  return table(Object.keys(byKey).sort().map((name) => ({ ...byKey[name], name })), columns, "None so far.");
}

export const notice = (tone, title, text) => element("div", `notice ${tone}`, element("strong", "", title), ...withCode(text));

export function notices(model, ledgerUp, keyProblem) {
  const found = [];
  const say = (...parts) => found.push(notice(...parts));
  if (keyProblem) say("warn", "The file of API keys is broken.", keyProblem);
  if (model.state === "scaled_to_zero") say("warn", "The model is scaled to zero.", "The next request starts a replica.");
  else if (model.state !== "ready") say(model.state === "failed" ? "bad" : "warn", `The model is ${model.state}.`, model.detail);
  if (!model.supervisor.pid) say("warn", "The supervisor is down.", "Serving goes on. The replicas are shown as it last saw them.");
  if (!ledgerUp) say("warn", "The ledger is down.", "Serving goes on. The plots and the list of requests will start afresh.");
  for (const replica of model.supervisor.pid ? model.replicas : []) {
    if (replica.step_s > SLOW_STEP_S) say("bad", `Replica ${replica.id} may be hung.`, `One step has run for ${duration(replica.step_s)}.`);
    if (replica.diagnosis) say("warn", `Replica ${replica.id}:`, replica.diagnosis.message);
  }
  return found;
}
