// Building the page. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Leaves what has not changed alone, and a table in which text is selected, so that it can be copied.
export function show(parent, ...children) {
  const selection = getSelection();
  if (!selection.isCollapsed && parent.classList.contains("scroll") && parent.contains(selection.anchorNode)) return;
  children.forEach((child, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(child);
    else if (!child.isEqualNode(old)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const TONES = {
  good: ["ready", "stop", "length", "live"],
  plain: ["client_disconnected", "cancelled", "invalid_request", "draining", "scaled_to_zero", "unknown", "open"],
  warn: ["loading", "recovering", "overloaded", "deadline_exceeded", "client_too_slow", "shutdown", "stopping", "rate_limited"],
};

export function badge(word) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "bad";
  return element("span", `badge ${tone}`, word);
}

export const amount = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const percent = (share) => `${amount(100 * share)}%`;
export const duration = (seconds) => (seconds < 1 ? `${amount(1000 * seconds)} ms` : `${amount(seconds)} s`);
export const clock = (unixTime) => new Date(1000 * unixTime).toLocaleTimeString("en-GB");
