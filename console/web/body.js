// Showing a body, and the difference between two.

import { h } from "./dom.js";

/** @import { Body, Child } from "./types" */

const JSON_TOKEN = /"(?:[^"\\]|\\.)*"|[{}[\],:]|[^\s{}[\],:"]+/g;
/** Beyond these, a body is shown as it is, since laying it out would make the tab slow. */
const MAX_TOKENS = 40_000;
const MAX_INDENT = 40;
/** The most pairs of words that are compared to find the smallest difference. */
const MAX_PAIRS = 4_000_000;
/** How many unchanged characters are shown on each side of a change. */
const CONTEXT = 200;

/**
 * JSON is laid out token by token, since parsing it would round large numbers and drop repeated
 * names.
 * @param {string} text
 * @returns {Child | null} Nothing if it is not JSON.
 */
export function formattedJson(text) {
  try {
    JSON.parse(text.replace(/^\ufeff/, ""));
  } catch {
    return null;
  }
  const tokens = text.match(JSON_TOKEN) ?? [];
  if (tokens.length > MAX_TOKENS) return null;
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  return tokens.map((token, at) => {
    const [before, after] = [tokens[at - 1], tokens[at + 1]];
    if (token === "{" || token === "[") {
      depth += 1;
      return after === "}" || after === "]" ? token : token + newLine();
    }
    if (token === "}" || token === "]") {
      depth -= 1;
      return before === "{" || before === "[" ? token : newLine() + token;
    }
    if (token === ",") return token + newLine();
    if (token === ":") return ": ";
    const look = after === ":" ? "key" : token.startsWith('"') ? "string" : "literal";
    return h("span", { class: look }, token);
  });
}

/** @param {Body} body @param {boolean} [isRaw] @returns {Child} */
export function bodyText({ text, form, is_cut }, isRaw = false) {
  const nothing = h("span", { class: "faint" }, is_cut ? "Too large to show" : "Empty");
  const content = (!isRaw && form !== "hex" && formattedJson(text)) || text;
  return h("pre", { class: form, tabindex: 0 }, content || nothing);
}

/** What was removed and added, word by word. @param {string} before @param {string} after @returns {Child} */
export function difference(before, after) {
  /** @param {string} text @returns {string[]} */
  const words = (text) => text.match(/[\p{L}\p{N}_]+|./gsu) ?? [];
  const [old, fresh] = [words(before), words(after)];
  const shorter = Math.min(old.length, fresh.length);
  let [head, tail] = [0, 0];
  while (head < shorter && old[head] === fresh[head]) head += 1;
  while (head + tail < shorter && old.at(-1 - tail) === fresh.at(-1 - tail)) tail += 1;
  /** @type {Run[]} */
  const runs = [
    ["span", old.slice(0, head).join("")],
    ...compare(old.slice(head, old.length - tail), fresh.slice(head, fresh.length - tail)),
    ["span", old.slice(old.length - tail).join("")],
  ];
  /** @param {string} text */
  const elided = (text) =>
    text.length > 3 * CONTEXT ? `${text.slice(0, CONTEXT)} … ${text.slice(-CONTEXT)}` : text;
  return runs.map(([tag, text]) => text && h(tag, {}, tag === "span" ? elided(text) : text));
}

/** @typedef {["span" | "del" | "ins", string]} Run */

/** By their longest common subsequence. @param {string[]} old @param {string[]} fresh @returns {Run[]} */
function compare(old, fresh) {
  if (old.length * fresh.length > MAX_PAIRS) {
    return [
      ["del", old.join("")],
      ["ins", fresh.join("")],
    ];
  }
  const width = fresh.length + 1;
  const lengths = new Uint16Array((old.length + 1) * width);
  /** How many words the two have in common from there on. @param {number} i @param {number} j */
  const common = (i, j) => lengths[i * width + j] ?? 0;
  for (let i = old.length - 1; i >= 0; i--) {
    for (let j = fresh.length - 1; j >= 0; j--) {
      lengths[i * width + j] =
        old[i] === fresh[j]
          ? common(i + 1, j + 1) + 1
          : Math.max(common(i + 1, j), common(i, j + 1));
    }
  }
  /** @type {Run[]} */
  const runs = [];
  /** @param {Run[0]} tag @param {string} [word] */
  const add = (tag, word = "") => {
    const last = runs.at(-1);
    if (last?.[0] === tag) last[1] += word;
    else runs.push([tag, word]);
  };
  for (let i = 0, j = 0; i < old.length || j < fresh.length; ) {
    if (old[i] === fresh[j]) {
      add("span", old[i++]);
      j++;
    } else if (j === fresh.length || (i < old.length && common(i + 1, j) >= common(i, j + 1))) {
      add("del", old[i++]);
    } else {
      add("ins", fresh[j++]);
    }
  }
  return runs;
}

/**
 * An editor that gives back the line endings that it was given, which a text area would change.
 * @param {string} text
 * @returns {{ area: HTMLTextAreaElement, read: () => string }}
 */
export function editor(text) {
  const area = h("textarea", { rows: 12, spellcheck: "false", "aria-label": "Body" });
  area.value = text;
  const [before, endings] = [area.value.split("\n"), text.match(/\r\n?|\n/g) ?? []];
  function read() {
    const lines = area.value.split("\n");
    const [changed, added] = [
      lines.findIndex((it, at) => it !== before[at]),
      lines.length - before.length,
    ];
    /** From the first change on, lines are matched from the end. @param {number} at */
    const ending = (at) =>
      endings[changed < 0 || at < changed ? at : Math.max(changed, at - added)] ??
      endings.at(-1) ??
      "\n";
    return lines.map((line, at) => (at === 0 ? line : ending(at - 1) + line)).join("");
  }
  return { area, read };
}
