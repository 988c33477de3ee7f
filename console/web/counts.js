// What the screens that show live counts share.

import { h } from "./dom.js";
import { number, plural, rate, relative, span } from "./format.js";
import { button } from "./parts.js";

/** @import { Child, Counted, Overview } from "./types" */

export const COUNT_PAUSE_MS = 1000;
/** How many entities a list starts with. */
export const FIRST_ROWS = 100;
const MORE_ROWS = 400;

/** How long to wait before asking again. @param {Overview} counts @returns {number} */
export function pauseAfter({ is_partial }) {
  return is_partial ? 250 : COUNT_PAUSE_MS;
}

/** Says that counts are old, if the last try failed. @param {Overview} counts @returns {Child} */
export function staleness({ fault, counted_at }) {
  const title = h("strong", {}, `These counts are from ${relative(counted_at ?? 0)}`);
  return fault && h("div", { class: "notice warn", role: "alert" }, title, h("p", {}, fault));
}

/**
 * Says what a list of entities still lacks.
 * @param {Overview} counts @param {(limit: number) => void} showUpTo @returns {Child}
 */
export function remainder({ entities, matching, is_partial }, showUpTo) {
  const shown = `${number(entities.length)} of ${plural(matching, "entity", "entities")}`;
  const more =
    matching > entities.length && button("Show more", () => showUpTo(entities.length + MORE_ROWS));
  return (is_partial || more) && h("footer", {}, is_partial ? "Still counting…" : shown, more);
}

/** The time until it is empty, or why there is none. @param {Counted} entity @returns {string} */
export function outlook({ active, active_per_second, empty_in_seconds }) {
  if (active === 0 || active_per_second === null) return "–";
  if (empty_in_seconds !== null) return span(empty_in_seconds);
  return rate(active_per_second) ? "growing" : "steady";
}
