// Where the dead letters are, and why they died.

import { get, poll, post } from "./api.js";
import { bulkActions } from "./browse.js";
import { COUNT_PAUSE_MS, FIRST_ROWS, pauseAfter, remainder, staleness } from "./counts.js";
import { h, update } from "./dom.js";
import { entityHead } from "./entity.js";
import { address, cut, DEAD, number, plural, rate, shortPath, TRANSFER_DEAD } from "./format.js";
import { button, card, count, empty, failure, heading, loading, table, when } from "./parts.js";

/** @import { Cause, Child, Counted, Overview, Scan, View } from "./types" */

/** @type {View} */
export function deadLetters(query, signal) {
  const path = query.get("path");
  if (path === null) return everywhere(signal);
  return [entityHead(path, "dead-letters", signal), causes(path, query.has("transfer"), signal)];
}

/** @param {AbortSignal} signal @returns {Child} */
function everywhere(signal) {
  const list = h("div", {}, loading("Counting"));
  /** @param {Counted} entity @returns {Child[]} */
  const row = ({ path, dead_letters, transfer_dead_letters, dead_letters_per_second }) => [
    h(
      "a",
      {
        class: "name",
        href: address("dead-letters", { path, transfer: dead_letters ? null : "" }),
      },
      shortPath(path),
    ),
    [count(dead_letters), h("small", {}, rate(dead_letters_per_second))],
    transfer_dead_letters
      ? h(
          "a",
          { href: address("dead-letters", { path, transfer: "" }) },
          number(transfer_dead_letters),
        )
      : count(0),
  ];
  let limit = FIRST_ROWS;

  /** @param {number} rows */
  function showUpTo(rows) {
    limit = rows;
    refresh();
  }

  async function refresh() {
    try {
      /** @type {Overview} */
      const counts = await get("overview", { only_dead: true, limit }, signal);
      const { entities, is_partial } = counts;
      const none = is_partial
        ? loading("Counting")
        : empty("No dead letters", "Nothing in this namespace has any.");
      const paths = entities.map((entity) => entity.path);
      const rows = table(["Entity", ">Dead letters", ">Not forwarded"], entities.map(row), paths);
      update(list, staleness(counts), entities.length ? [rows, remainder(counts, showUpTo)] : none);
      return pauseAfter(counts);
    } catch (error) {
      update(list, failure(error));
      return COUNT_PAUSE_MS;
    }
  }

  poll(signal, refresh);
  return [
    heading("Dead letters", "Open an entity to see why they died."),
    card("Entities that have some", null, list),
  ];
}

/** @param {string} path @param {boolean} isTransfer @param {AbortSignal} signal @returns {Child} */
function causes(path, isTransfer, signal) {
  const [source, state] = isTransfer ? [path + TRANSFER_DEAD, "transfer"] : [path + DEAD, "dead"];
  const list = h("div", {}, loading("Peeking"));
  let watching = new AbortController();

  /** Asks the server's scan to take a step, and follows it. @param {"show" | "again" | "rest" | "stop"} step */
  function follow(step) {
    watching.abort();
    watching = new AbortController();
    const stop = AbortSignal.any([signal, watching.signal]);
    let next = step;
    poll(stop, async () => {
      try {
        /** @type {Scan} */
        const scan = await post("causes", { path: source, step: next }, stop);
        next = "show";
        show(scan);
        return scan.state === "running" ? 200 : null;
      } catch (error) {
        if (!stop.aborted)
          update(
            list,
            failure(
              error,
              button("Try again", () => follow("again")),
            ),
          );
        return null;
      }
    });
  }

  /** @param {Scan} scan */
  function show(scan) {
    const isRunning = scan.state === "running";
    const none = isRunning
      ? loading("Peeking")
      : scan.state === "whole" && empty("No dead letters");
    const rows = scan.causes.map((cause) => row(cause, scan.looked_at));
    const extent = `${scan.state === "whole" ? "All" : "The first"} ${plural(scan.looked_at, "dead letter")}`;
    const beyond = scan.left_out > 0 && `. ${number(scan.left_out)} have further causes`;
    const controls = isRunning
      ? button("Stop", () => follow("stop"))
      : [
          scan.state === "partial" && button("Look at the rest", () => follow("rest")),
          button("Peek again", () => follow("again")),
        ];
    update(
      list,
      h(
        "div",
        {},
        rows.length
          ? table(
              ["Cause", ">Count", "~Share", ">~Oldest", ">~Newest", ">Actions"],
              rows,
              scan.causes.map(keyOf),
            )
          : none,
      ),
      scan.fault && failure(scan.fault),
      h(
        "footer",
        {},
        h("span", { role: "status" }, `${extent}, peeked at `, when(scan.started_at), beyond),
        h("div", { class: "actions" }, controls),
      ),
    );
  }

  /** @param {Cause} cause @param {number} total @returns {Child[]} */
  function row(cause, total) {
    const selection =
      cause.kind === null ? { kind: "", reason: cause.reason ?? "" } : { kind: cause.kind };
    const example = [
      cause.kind !== null && cause.reason !== cause.kind && cause.reason,
      cause.description,
    ];
    return [
      [
        h(
          "a",
          { class: "name", href: address("entity", { path, state, ...selection }) },
          cut(cause.kind || cause.reason || "No reason given", 120),
        ),
        h("small", {}, cut(example.filter(Boolean).join(": "), 200)),
      ],
      number(cause.count),
      h("progress", { class: "bad", value: cause.count, max: total, "aria-label": "Share" }),
      when(cause.oldest),
      when(cause.newest),
      h("div", { class: "actions" }, bulkActions(source, state, selection, "", "small")),
    ];
  }

  follow("show");
  return card(
    isTransfer ? "Not forwarded, by cause" : "By cause",
    bulkActions(source, state, {}, "all"),
    list,
  );
}

/** @param {Cause} cause @returns {string} */
function keyOf({ kind, reason }) {
  return kind === null ? `reason ${reason}` : `kind ${kind}`;
}
