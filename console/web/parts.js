// The pieces that several screens share.

import { about, get, Refusal } from "./api.js";
import { fill, h, update } from "./dom.js";
import { number, relative } from "./format.js";

/** @import { Child } from "./types" */
/** @import { Attributes } from "./dom.js" */

/** @type {Record<string, string>} */
const HEADLINES = {
  gone: "The console does not answer",
  token: "This tab is not signed in",
  refused: "The namespace refused",
  unreachable: "The namespace can't be reached",
  slow: "No answer from the namespace",
  not_found: "Not found",
  read_only: "This console is read-only",
  invalid: "That can't be done",
};

/** @param {string} title @param {Child} [subtitle] @param {Child} [actions] @returns {Child} */
export function heading(title, subtitle, actions) {
  document.title = `${title} · ${about.namespace}`;
  return h(
    "div",
    { class: "heading" },
    h("div", {}, h("h1", {}, title), subtitle && h("p", { class: "muted" }, subtitle)),
    h("div", { class: "actions" }, actions),
  );
}

/** @param {Child} title @param {Child} actions @param {Child[]} content @returns {HTMLElement} */
export function card(title, actions, ...content) {
  const top = h("header", {}, h("h2", {}, title), h("div", { class: "actions" }, actions));
  return h("section", { class: "card" }, top, content);
}

/** @param {string} [text] @returns {Child} */
export function loading(text = "Loading") {
  return h("div", { class: "state", role: "status" }, h("span", { class: "spinner" }), `${text}…`);
}

/** @param {string} title @param {Child} [advice] @returns {Child} */
export function empty(title, advice) {
  return h("div", { class: "state" }, h("strong", {}, title), advice && h("p", {}, advice));
}

/** @param {unknown} error @param {Child} [more] @returns {Child} */
export function failure(error, more) {
  const title = (error instanceof Refusal && HEADLINES[error.kind]) || "That failed";
  const text = error instanceof Error ? error.message : String(error);
  return h(
    "div",
    { class: "notice bad", role: "alert" },
    h("strong", {}, title),
    h("p", {}, text),
    more,
  );
}

/**
 * A region that shows `answer` once it has come.
 * @template Answer
 * @param {Promise<Answer>} answer
 * @param {(answer: Answer) => Child} render
 * @returns {HTMLElement}
 */
export function awaited(answer, render) {
  const region = h("div", { class: "stack" }, loading());
  answer.then((it) => fill(region, render(it))).catch((error) => fill(region, failure(error)));
  return region;
}

/** @param {string} text @param {"good" | "warn" | "bad" | "busy" | ""} [tone] @returns {Child} */
export function badge(text, tone = "") {
  return h("span", { class: `badge ${tone}` }, text);
}

/** @param {string} label @param {() => unknown} onclick @param {string} [look] @returns {Child} */
export function button(label, onclick, look = "") {
  return h("button", { type: "button", class: look, onclick, "data-key": label }, label);
}

/**
 * A button that leads to a change, which a read-only console shows but does not offer.
 * @param {string} label @param {() => unknown} onclick @param {string} [look] @returns {Child}
 */
export function changeButton(label, onclick, look = "") {
  if (about.allow_changes) return button(label, onclick, look);
  const title = "Start the console with --allow-changes";
  return h("button", { type: "button", disabled: true, title }, label);
}

/** @param {string} text @returns {Child} */
export function copyButton(text) {
  /** @param {Event} event */
  const onclick = async ({ target }) => {
    await navigator.clipboard.writeText(text);
    if (target instanceof Element) fill(target, "Copied");
  };
  return h("button", { type: "button", class: "small", onclick }, "Copy");
}

/**
 * @param {string[]} columns A leading `>` aligns one to the right, and `~` hides it when narrow.
 * @param {Child[][]} rows
 * @param {string[]} [keys]
 * @returns {Child}
 */
export function table(columns, rows, keys = []) {
  const looks = columns.map((name) =>
    [name.includes(">") ? "right" : "", name.includes("~") ? "wide" : ""].join(" "),
  );
  const titles = columns.map((name, at) =>
    h("th", { scope: "col", class: looks[at] }, name.replace(/^[>~]+/, "")),
  );
  const body = rows.map((cells, row) =>
    h(
      "tr",
      { "data-key": keys[row] },
      cells.map((cell, at) => h("td", { class: looks[at] }, cell)),
    ),
  );
  const whole = h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, body));
  return h("div", { class: "scroll" }, whole);
}

/** @param {[string, Child][]} pairs Those without a value are left out. @returns {Child} */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value);
  return h(
    "dl",
    {},
    given.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

/** @param {string} label @param {string} value @param {Child} [note] @param {string} [tone] */
export function tile(label, value, note, tone = "") {
  const parts = [h("span", {}, label), h("strong", {}, value), h("small", {}, note)];
  return h("div", { class: `tile ${tone}` }, parts);
}

/** A count, which fades if it is zero. @param {number | null} value @returns {Child} */
export function count(value) {
  return h("span", { class: value ? "" : "faint" }, value === null ? "–" : number(value));
}

/** @param {number | string | null} time @returns {Child} */
export function when(time) {
  const date = new Date(time ?? Number.NaN);
  if (Number.isNaN(date.getTime())) return null;
  const exact = date.toISOString();
  return h("time", { datetime: exact, title: exact }, relative(date.getTime()));
}

/** @param {string} label @param {Child} control @returns {Child} */
export function field(label, control) {
  return h("label", { class: "field" }, h("span", {}, label), control);
}

/** @param {Attributes} attributes @returns {HTMLInputElement} */
export function input(attributes) {
  return h("input", { autocomplete: "off", spellcheck: "false", ...attributes });
}

/**
 * @param {Attributes} attributes @param {[string, string][]} options @param {string} [chosen]
 * @returns {HTMLSelectElement}
 */
export function select(attributes, options, chosen) {
  const items = options.map(([value, label]) =>
    h("option", { value, selected: value === chosen }, label),
  );
  return h("select", attributes, items);
}

/**
 * @param {string} look
 * @param {(values: Record<string, string>) => unknown} submit Gets the fields that are filled in.
 * @param {Child[]} content
 * @returns {HTMLFormElement}
 */
export function form(look, submit, ...content) {
  const element = h("form", { class: look }, content);
  element.onsubmit = (event) => {
    event.preventDefault();
    const given = [...new FormData(element)].filter(([, value]) => value !== "");
    submit(Object.fromEntries(given.map(([name, value]) => [name, String(value)])));
  };
  return element;
}

/** A field for a queue or topic, which suggests those that are known. @param {Attributes} attributes */
export function destination(attributes) {
  const list = h("datalist", { id: "destinations" });
  get("destinations").then(
    (/** @type {string[]} */ names) =>
      update(
        list,
        names.map((value) => h("option", { value })),
      ),
    // Without the right to list entities, the name can still be typed.
    () => {},
  );
  return [input({ name: "to", list: "destinations", ...attributes }), list];
}
