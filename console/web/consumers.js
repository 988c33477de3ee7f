// The processors of the services whose health the console was told to watch.

import { get, poll } from "./api.js";
import { h, update } from "./dom.js";
import { address, cut, number, owner, shortPath, span } from "./format.js";
import { badge, card, count, empty, failure, heading, loading, table } from "./parts.js";

/** @import { Child, Consumer, Processor, View } from "./types" */

/** @type {Map<string | null, "good" | "warn" | "bad">} */
const TONES = new Map([
  ["running", "good"],
  ["throttled", "warn"],
  ["recovering", "warn"],
  ["circuit_open", "bad"],
  ["stalled", "bad"],
]);

/** @type {View} */
export function consumers(_query, signal) {
  const list = h("div", { class: "stack" }, loading("Asking"));
  const advice = [
    "Start the console with ",
    h("code", {}, "--health URL"),
    " for each service that serves its host's health.",
  ];
  poll(signal, async () => {
    try {
      /** @type {Consumer[]} */
      const all = await get("consumers", {}, signal);
      update(
        list,
        all.length
          ? all.map(service)
          : h("section", { class: "card" }, empty("No services to watch", advice)),
      );
    } catch (error) {
      update(list, failure(error));
    }
    return 2000;
  });
  return [heading("Consumers"), list];
}

/** @param {Consumer} consumer @returns {Child} */
function service({ url, health, fault }) {
  if (!health) return card(url, badge("no answer", "bad"), empty("Its health is unknown", fault));
  /** @param {string} name @param {boolean | null} holds */
  const flag = (name, holds) =>
    holds !== null && badge(holds ? name : `not ${name}`, holds ? "good" : "bad");
  const flags = [
    flag("live", health.live),
    flag("ready", health.ready),
    flag("working", health.working),
  ];
  const columns = [
    "Processor",
    "State",
    ">Running",
    ">Parked",
    ">~Completed",
    ">~Failed",
    ">~Dead",
  ];
  const rows = [...health.processors.map(row), ...health.relays.map(relayRow)];
  return card(url, flags, rows.length ? table(columns, rows) : empty("It has no processors"));
}

/** A relay reads no entity, so it has no link. @param {Processor} relay @returns {Child[]} */
function relayRow(relay) {
  return [
    [h("span", { class: "name" }, cut(relay.entity)), " ", badge("relay")],
    ...row(relay).slice(1),
  ];
}

/** @param {Processor} processor @returns {Child[]} */
function row(processor) {
  const { entity, state, in_handlers, concurrency, oldest_parked, oldest_row_seconds } = processor;
  const cause = processor.cause ?? processor.stalled ?? oldest_parked?.last_error;
  /** @param {number | null | undefined} seconds */
  const oldest = (seconds) =>
    typeof seconds === "number" && h("small", {}, `oldest ${span(seconds)}`);
  return [
    h(
      "a",
      { class: "name", href: address("entity", { path: owner(entity) }) },
      cut(shortPath(entity)),
    ),
    [
      badge(cut(state ?? "unknown", 40).replaceAll("_", " "), TONES.get(state) ?? ""),
      processor.stuck && badge("stuck", "bad"),
      processor.stalled && state !== "stalled" && badge("stalled", "bad"),
      processor.parking_full && badge("parking full", "warn"),
      cause && h("small", {}, cut(cause.text)),
      oldest_row_seconds
        ? h("small", {}, `Its oldest row has waited ${span(oldest_row_seconds)}`)
        : null,
    ],
    [
      count(in_handlers),
      concurrency !== null && h("span", { class: "faint" }, ` of ${number(concurrency)}`),
      oldest(processor.oldest_handler_seconds),
    ],
    [count(processor.parked), oldest(oldest_parked?.age_seconds)],
    count(processor.completed),
    count(processor.failed),
    count(processor.dead_lettered),
  ];
}
