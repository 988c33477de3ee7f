// Every entity, worst first.

import { get, poll, Refusal } from "./api.js";
import { chart, sparkline } from "./chart.js";
import { COUNT_PAUSE_MS, FIRST_ROWS, outlook, pauseAfter, remainder, staleness } from "./counts.js";
import { h, update } from "./dom.js";
import { address, number, plural, rate, shortPath } from "./format.js";
import {
  badge,
  card,
  count,
  empty,
  failure,
  field,
  form,
  heading,
  input,
  loading,
  table,
  tile,
  when,
} from "./parts.js";

/** @import { Child, Counted, Overview, View } from "./types" */

/** @type {View} */
export function overview(query, signal) {
  const [faults, summary] = [h("div", { class: "stack" }), h("div", { class: "stack" })];
  const [list, age] = [h("div", {}, loading("Counting")), h("span", { class: "muted" })];
  const filter = input({
    type: "search",
    placeholder: "Filter by name  ( / )",
    "aria-label": "Filter by name",
    value: query.get("filter"),
  });
  let [limit, asked] = [FIRST_ROWS, 0];

  async function refresh() {
    const turn = ++asked;
    try {
      /** @type {Overview} */
      const counts = await get("overview", { filter: filter.value, limit }, signal);
      if (turn !== asked) return COUNT_PAUSE_MS;
      update(faults, staleness(counts));
      update(age, !counts.is_partial && ["Counted ", when(counts.counted_at)]);
      update(summary, (!counts.is_partial || counts.total.entities > 0) && totals(counts));
      update(list, entities(counts, showUpTo));
      return pauseAfter(counts);
    } catch (error) {
      update(faults, failure(error));
      if (!summary.hasChildNodes()) {
        const isRefused = error instanceof Refusal && error.kind === "refused";
        update(list, isRefused ? openByName() : empty("No counts yet", "It keeps trying."));
      }
      return 3 * COUNT_PAUSE_MS;
    }
  }

  /** @param {number} rows */
  function showUpTo(rows) {
    limit = rows;
    refresh();
  }

  filter.oninput = () => {
    history.replaceState(null, "", address("", { filter: filter.value || null }));
    refresh();
  };
  poll(signal, refresh);
  return [
    heading("Overview", null, age),
    faults,
    summary,
    card("Entities, worst first", filter, list),
  ];
}

/** @param {Overview} counts @returns {Child} */
function totals({ total, history, is_partial }) {
  const note = is_partial && "so far";
  const tiles = [
    tile("Entities", number(total.entities)),
    tile("Active", number(total.active), note),
    tile("Scheduled", number(total.scheduled)),
    tile("Dead letters", number(total.dead_letters), note, total.dead_letters ? "bad" : ""),
  ];
  return h(
    "section",
    { class: "card summary" },
    h("div", { class: "tiles" }, tiles),
    chart(history),
  );
}

/** @param {Overview} counts @param {(limit: number) => void} showUpTo @returns {Child} */
function entities(counts, showUpTo) {
  const { entities, matching, total, is_partial } = counts;
  if (matching === 0 && is_partial) return loading("Counting");
  if (total.entities === 0) {
    return empty("This namespace has no entities", "Create some with servicebus apply.");
  }
  if (matching === 0) return empty("No entity has such a name");
  const columns = ["Entity", "~Backlog", ">Active", ">~Empty in", ">~Scheduled", ">Dead"];
  return [
    table(
      columns,
      entities.map(row),
      entities.map((entity) => entity.path),
    ),
    remainder(counts, showUpTo),
  ];
}

/** @param {Counted} entity @returns {Child[]} */
function row(entity) {
  const { path, dead_letters, is_counting } = entity;
  const isTopic = entity.kind === "topic";
  const link = { class: "bad", href: address("dead-letters", { path }) };
  const name = [
    h(
      "a",
      { class: "name", href: address("entity", { path, state: isTopic ? "scheduled" : null }) },
      shortPath(path),
    ),
    isTopic && badge("topic"),
    isTopic && entity.subscriptions === 0 && badge("no subscriptions", "warn"),
    entity.notes && badge(entity.notes, "warn"),
    is_counting && h("small", {}, `Counting ${plural(entity.subscriptions, "subscription")}…`),
  ];
  if (isTopic) return [name, null, count(null), null, count(entity.scheduled), count(null)];
  return [
    name,
    sparkline(entity.history),
    [count(entity.active), h("small", {}, rate(entity.active_per_second))],
    outlook(entity) === "growing" ? badge("growing", "warn") : outlook(entity),
    count(entity.scheduled),
    [
      dead_letters ? h("a", link, number(dead_letters)) : count(0),
      h("small", {}, rate(entity.dead_letters_per_second)),
    ],
  ];
}

/** Listing needs the Manage right, and peeking only Listen. @returns {Child} */
function openByName() {
  return form(
    "toolbar",
    ({ path }) => location.assign(address("entity", { path })),
    field(
      "You can still open a queue, or topic/Subscriptions/name",
      input({ name: "path", required: true }),
    ),
    h("button", {}, "Open"),
  );
}
