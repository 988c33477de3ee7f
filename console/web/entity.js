// The head of an entity's screens, and its settings.

import { get, poll } from "./api.js";
import { chart } from "./chart.js";
import { COUNT_PAUSE_MS, outlook, pauseAfter, staleness } from "./counts.js";
import { h, update } from "./dom.js";
import { address, number, rate, sendable, shortPath } from "./format.js";
import { awaited, badge, card, empty, facts, failure, heading, tile } from "./parts.js";

/** @import { Child, Counted, Description, Overview, View } from "./types" */

/**
 * An entity's name, live counts and tabs.
 * @param {string} path @param {string} view The tab that is open. @param {AbortSignal} signal
 * @returns {Child}
 */
export function entityHead(path, view, signal) {
  const summary = h("div", { class: "stack reserved" });
  const [subtitle, tabs] = [
    h("span", {}, "\u00a0"),
    h("nav", { class: "tabs", "aria-label": "Entity" }),
  ];

  /** @param {Counted} [entity] */
  function showTabs(entity) {
    const isTopic = entity?.kind === "topic";
    const state = (/** @type {string} */ name) =>
      isTopic && name === "entity" ? "scheduled" : null;
    /** @type {[string, string | false][]} */
    const all = [
      ["entity", "Messages"],
      ["dead-letters", !isTopic && "Dead letters"],
      ["sessions", !isTopic && "Sessions"],
      ["settings", "Settings"],
    ];
    /** @param {[string, string | false]} tab */
    const link = ([name, label]) =>
      label &&
      h(
        "a",
        {
          href: address(name, { path, state: state(name) }),
          "aria-current": name === view && "page",
        },
        label,
      );
    const subscriptions = address("", { filter: `${path}/Subscriptions/` });
    const topic = address("entity", { path: sendable(path), state: "scheduled" });
    update(
      tabs,
      all.map(link),
      isTopic && entity.subscriptions > 0 && h("a", { href: subscriptions }, "Subscriptions"),
      entity?.kind === "subscription" && h("a", { href: topic }, "Topic"),
    );
  }

  showTabs();
  poll(signal, async () => {
    try {
      /** @type {Overview} */
      const counts = await get("overview", { path }, signal);
      const [entity] = counts.entities;
      if (entity) {
        update(subtitle, badge(entity.kind), entity.notes && badge(entity.notes, "warn"));
        update(summary, staleness(counts), figures(entity));
        showTabs(entity);
      }
      return pauseAfter(counts);
    } catch (error) {
      update(summary, failure(error));
      return 3 * COUNT_PAUSE_MS;
    }
  });
  const send = h(
    "a",
    { class: "button", href: address("send", { to: sendable(path) }) },
    "Send a message",
  );
  return [heading(shortPath(path), subtitle, send), summary, tabs];
}

/** @param {Counted} entity @returns {Child} */
function figures(entity) {
  const { active, dead_letters } = entity;
  const scheduled = tile("Scheduled", number(entity.scheduled));
  // Its backlog and its dead letters are those of its subscriptions, so zeros would mislead.
  if (entity.kind === "topic") {
    return h(
      "section",
      { class: "card tiles" },
      tile("Subscriptions", number(entity.subscriptions)),
      scheduled,
    );
  }
  const tiles = [
    tile("Active", number(active), rate(entity.active_per_second)),
    tile("Empty in", outlook(entity)),
    scheduled,
    tile(
      "Dead letters",
      number(dead_letters),
      rate(entity.dead_letters_per_second),
      dead_letters ? "bad" : "",
    ),
  ];
  return h(
    "section",
    { class: "card summary" },
    h("div", { class: "tiles" }, tiles),
    chart(entity.history),
  );
}

/** @type {View} */
export function settings(query, signal) {
  const path = query.get("path") ?? "";
  /** @param {Description} description */
  const render = ({ settings, rules }) => [
    rules && card("Rules", null, ruleList(rules)),
    card("Settings", null, facts(settings)),
  ];
  return [entityHead(path, "settings", signal), awaited(get("entity", { path }, signal), render)];
}

/** @param {NonNullable<Description["rules"]>} rules @returns {Child} */
function ruleList(rules) {
  if (rules.length === 0) return empty("No rules", "This subscription receives nothing.");
  return facts(rules.map(([name, text]) => [name, h("code", {}, text)]));
}
