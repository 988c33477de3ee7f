// An entity's messages, found by peeking.

import { post } from "./api.js";
import { propose } from "./change.js";
import { h, update } from "./dom.js";
import { entityHead } from "./entity.js";
import { address, cut, DEAD, number, plural, size, TRANSFER_DEAD } from "./format.js";
import {
  button,
  changeButton,
  empty,
  failure,
  form,
  input,
  loading,
  select,
  table,
  when,
} from "./parts.js";

/** @import { Child, Found, Selection, Summary, View } from "./types" */
/** @typedef {{ key: string, found: Found, at: number }} Search */

/** A search pauses when it has found this many more, or has looked at `BOUND` more. */
const PAGE = 50;
const BOUND = 10_000;

/** @type {[string, string][]} */
const STATES = [
  ["active", "Active"],
  ["scheduled", "Scheduled"],
  ["deferred", "Deferred"],
  ["dead", "Dead"],
  ["transfer", "Not forwarded"],
];

/** @type {[keyof Selection, string][]} */
const CRITERIA = [
  ["match", "Body or property contains"],
  ["message_id", "Message id is"],
  ["session_id", "Session id is"],
  ["subject", "Subject is"],
  ["kind", "Failure kind is"],
  ["reason", "Dead-letter reason is"],
];

/** Peeks are billed, so coming back from a message shows the same list again. @type {Search | null} */
let last = null;
addEventListener("taken", () => {
  last = null;
});

/** @type {View} */
export function browse(query, signal) {
  const [path, state] = [query.get("path") ?? "", query.get("state") ?? "active"];
  const source = path + (state === "dead" ? DEAD : state === "transfer" ? TRANSFER_DEAD : "");
  const criteria = CRITERIA.map(([name]) => name).filter((name) => query.has(name));
  const criterion = criteria.at(-1);
  /** @type {Selection} */
  const selection = Object.fromEntries(criteria.map((name) => [name, query.get(name)]));
  const key = JSON.stringify([source, state, selection]);
  const results = h("div");
  const isKept = last?.key === key;
  const search = last && isKept ? last : { key, found: beginning(), at: Date.now() };
  let stopping = new AbortController();
  last = search;

  async function peek() {
    stopping.abort();
    stopping = new AbortController();
    const [mine, { found }] = [stopping, search];
    const stop = AbortSignal.any([signal, mine.signal]);
    const [wanted, bound] = [found.messages.length + PAGE, found.looked_at + BOUND];
    let fault = null;
    try {
      while (found.next !== null && found.messages.length < wanted && found.looked_at < bound) {
        show(true);
        const room = { find: wanted - found.messages.length, look_at: bound - found.looked_at };
        const only = source === path ? state : null;
        /** @type {Found} */
        const more = await post(
          "peek",
          { path: source, state: only, selection, from: found.next, ...room },
          stop,
        );
        found.messages.push(...more.messages);
        found.looked_at += more.looked_at;
        found.malformed += more.malformed;
        found.next = more.next;
      }
    } catch (error) {
      fault = !stop.aborted && failure(error);
    }
    if (mine === stopping) show(false, fault);
  }

  function again() {
    Object.assign(search, { found: beginning(), at: Date.now() });
    peek();
  }

  /** @param {boolean} isBusy @param {Child} [fault] */
  function show(isBusy, fault) {
    const { messages, looked_at, malformed, next } = search.found;
    const none = isBusy
      ? loading("Peeking")
      : !fault && empty(next === null ? "No such messages" : "None so far");
    const extent = next === null ? "all" : "the first";
    const hidden = malformed ? `, and ${number(malformed)} that cannot be read,` : "";
    const progress = `Found ${number(messages.length)}${hidden} in ${extent} ${plural(looked_at, "message")}, peeked at `;
    const controls = isBusy
      ? button("Stop", () => stopping.abort())
      : [next !== null && button("Look further", peek), button("Peek again", again)];
    update(
      results,
      h("div", {}, messages.length ? messageTable(source, messages) : none, fault),
      h(
        "footer",
        {},
        h("span", { role: "status" }, progress, when(search.at)),
        h("div", { class: "actions" }, controls),
      ),
    );
  }

  /** @param {Record<string, string>} values */
  function submit({ by = "match", text }) {
    const target = address("entity", { path, state, [by]: text });
    if (target === location.hash) again();
    else location.assign(target);
  }

  if (isKept && search.found.looked_at > 0) show(false);
  else again();
  const states = STATES.map(([name, label]) =>
    h(
      "a",
      {
        href: address("entity", { path, state: name, ...selection }),
        "aria-current": name === state && "true",
      },
      label,
    ),
  );
  const searchForm = form(
    "toolbar",
    submit,
    select({ name: "by", "aria-label": "Search by" }, CRITERIA, criterion),
    input({
      type: "search",
      name: "text",
      "aria-label": "Text to search for",
      value: criterion && selection[criterion],
    }),
    h("button", {}, "Search"),
  );
  const top = h(
    "header",
    {},
    h("nav", { class: "segments", "aria-label": "State" }, states),
    h(
      "div",
      { class: "actions" },
      bulkActions(source, state, selection, criterion ? "matching" : "all"),
    ),
  );
  return [
    entityHead(path, "entity", signal),
    h("section", { class: "card" }, top, searchForm, results),
  ];
}

/** @returns {Found} */
function beginning() {
  return { messages: [], looked_at: 0, malformed: 0, next: "0" };
}

/**
 * What can be done to the selected messages of `path`, which are in `state`.
 * @param {string} path @param {string} state @param {Selection} selection
 * @param {string} which How the buttons name them. @param {string} [look]
 * @returns {Child}
 */
export function bulkActions(path, state, selection, which, look = "") {
  /** @param {string} verb @param {"replay" | "move" | "purge" | "cancel"} action @param {string} tone */
  const offer = (verb, action, tone) =>
    changeButton(
      `${verb} ${which}`.trim(),
      () => propose({ action, path, selection: { ...selection, deferred: state === "deferred" } }),
      `${look} ${tone}`,
    );
  if (state === "scheduled") return offer("Cancel", "cancel", "danger");
  return [
    path.endsWith(DEAD) && offer("Replay", "replay", look ? "" : "primary"),
    offer("Move", "move", ""),
    offer("Purge", "purge", "danger"),
  ];
}

/** @param {string} path @param {Summary} message @returns {Child} */
export function messageLink(path, message) {
  const href = address("message", { path, number: message.number });
  return h("a", { class: "name", href }, cut(message.message_id || `No. ${message.number}`, 60));
}

/** @param {string} path @param {Summary[]} messages @returns {Child} */
function messageTable(path, messages) {
  const isDead = path.endsWith(DEAD);
  const isDue = messages.every((message) => message.due_at !== null);
  const rows = messages.map((message) => [
    [
      messageLink(path, message),
      message.session_id && h("small", {}, `session ${message.session_id}`),
    ],
    isDead ? message.reason : message.subject,
    h("code", { class: "preview" }, message.preview),
    size(message.size),
    when(isDue ? message.due_at : message.enqueued_at),
  ]);
  return table(
    ["Message", isDead ? "Reason" : "Subject", "~Body", ">~Size", isDue ? ">Due" : ">Enqueued"],
    rows,
  );
}
