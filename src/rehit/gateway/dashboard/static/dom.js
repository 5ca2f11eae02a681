const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;
const MAX_DIRECTED_LINES = 2000;

export const byId = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so nothing that users wrote is ever read as markup. */
export function element(tag, properties = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    // A listener, unlike an `onkeydown` property, cannot swallow a key by returning false.
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else node[name] = value;
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

/** By most of the words. A browser goes by the first letter, so a leading brand name turns a sentence around. */
export function direction(text) {
  const words = text.match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const lead = 2 * words.filter((word) => RIGHT_TO_LEFT.test(word)).length - words.length;
  return lead > 0 ? "rtl" : lead < 0 ? "ltr" : "auto";
}

/** A user's text within a line, whose direction cannot spill over its neighbours. */
export const isolated = (text) => element("bdi", { dir: direction(text) }, text);

/** A user's text as a block in which each line has its own direction. `mark` may turn a line into nodes. */
export function paragraph(text, mark = (line) => line) {
  const lines = text.split(/(?<=\n)/);
  const isMixed = RIGHT_TO_LEFT.test(text) && lines.length <= MAX_DIRECTED_LINES;
  const line = (text) => element("span", { className: "line", dir: direction(text) }, mark(text));
  return element("p", { className: "text", dir: "auto" }, isMixed ? lines.map(line) : mark(text));
}

export const code = (text) => element("p", { className: "text code", dir: "ltr" }, text);
export const dim = (...content) => element("p", { className: "dim" }, ...content);
export const badge = (text) => element("span", { className: "badge" }, text);
export const keptBadge = ({ pinned, faq }) => (faq || pinned) && badge(faq ? "FAQ" : "pinned");

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return element("dl", {}, known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

export function table(heads, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, rows.map((cells) => row("td", cells)));
  return element("table", { className: "figures" }, element("thead", {}, row("th", heads)), body);
}
