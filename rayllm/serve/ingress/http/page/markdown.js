// The common parts of Markdown, as elements. Text only ever becomes text nodes, and no image is loaded.

import { element } from "./dom.js";

const SPANS = /(`[^`\n]+`|\*\*(?=\S)[^\n]+?\*\*|(?<![\w*])\*(?=[^\s*])[^*\n]+\*|\[[^[\]\n]+\]\(https?:\/\/[^\s()]+\))/;
const ITEM = /^\s*(?:[-*+]|(\d+)[.)])\s+(.*)/;
const FENCE = /^\s*```/;
const RULER = /^\s*\|[\s|:-]+$/;

function span(text) {
  if (text.startsWith("`")) return element("code", "", text.slice(1, -1));
  if (text.startsWith("**")) return element("strong", "", ...inline(text.slice(2, -2)));
  if (text.startsWith("*")) return element("em", "", text.slice(1, -1));
  const [, label, href] = text.match(/^\[(.*?)\]\((.*)\)$/);
  return Object.assign(element("a", "", label), { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

const inline = (text) => text.split(SPANS).map((part, at) => (at % 2 ? span(part) : part));

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split("|");
  const row = (line, at) => element("tr", "", ...cells(line).map((cell) => element(at ? "td" : "th", "", ...inline(cell.trim()))));
  return element("div", "scroll", element("table", "", ...lines.filter((line) => !RULER.test(line)).map(row)));
}

function list(lines) {
  const items = lines.map((line) => line.match(ITEM));
  const made = element(items[0][1] ? "ol" : "ul", "", ...items.map((item) => element("li", "", ...inline(item[2]))));
  return items[0][1] ? Object.assign(made, { start: Number(items[0][1]) }) : made;
}

const kindOf = (line) =>
  FENCE.test(line) ? "fence" : /^#{1,6} /.test(line) ? "heading" : ITEM.test(line) ? "list" : /^\s*\|/.test(line) ? "table" : line.trim() ? "text" : "blank";

export function markdown(text) {
  const [lines, blocks] = [text.split("\n"), []];
  for (let at = 0, end; at < lines.length; at = end) {
    const kind = kindOf(lines[at]);
    const goesOn = (line) => (kind === "fence" ? !FENCE.test(line) : kind !== "heading" && kindOf(line) === kind);
    for (end = at + 1; end < lines.length && goesOn(lines[end]); ) end++;
    const own = lines.slice(at, end);
    if (kind === "fence") blocks.push(element("pre", "", element("code", "", lines.slice(at + 1, end++).join("\n"))));
    if (kind === "heading") blocks.push(element("h3", "", ...inline(own[0].replace(/^#+ /, ""))));
    if (kind === "list") blocks.push(list(own));
    if (kind === "table") blocks.push(table(own));
    if (kind === "text") blocks.push(element("p", "", ...inline(own.join("\n"))));
  }
  return blocks;
}
