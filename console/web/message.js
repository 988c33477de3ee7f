// One message.

import { download, get } from "./api.js";
import { bodyText, difference, editor } from "./body.js";
import { bulkActions } from "./browse.js";
import { propose } from "./change.js";
import { fill, h } from "./dom.js";
import { address, cut, owner, sendable, shortPath, size, TRANSFER_DEAD } from "./format.js";
import {
  awaited,
  badge,
  button,
  card,
  changeButton,
  copyButton,
  empty,
  facts,
  failure,
  heading,
  table,
  when,
} from "./parts.js";

/** @import { Child, Detail, Property, View } from "./types" */

/** @type {View} */
export function message(query, signal) {
  const [path, number] = [query.get("path") ?? "", query.get("number") ?? ""];
  return awaited(get("message", { path, number }, signal), (detail) => page(path, detail));
}

/** @param {string} path @param {Detail} detail @returns {Child} */
function page(path, detail) {
  const { number, state, trace_id } = detail;
  const list = address("entity", {
    path: owner(path),
    state: path.endsWith(TRANSFER_DEAD) ? "transfer" : state,
  });
  const place = [
    badge(state, state === "dead" ? "bad" : ""),
    " in ",
    h("a", { class: "back", href: list }, shortPath(owner(path))),
  ];
  const copy = address("send", { to: sendable(path), path, number });
  const actions = [
    bulkActions(path, state, { sequence_number: number }, ""),
    h("a", { class: "button", href: copy }, "Start a new one from it"),
  ];
  const cause = [detail.kind, detail.reason !== detail.kind && detail.reason]
    .filter(Boolean)
    .join(": ");
  const about = facts([
    ["Enqueued", when(detail.enqueued_at)],
    ["Due", when(detail.due_at)],
    ["Attempts", detail.attempts],
    ["Trace id", trace_id && [h("code", {}, trace_id), " ", copyButton(trace_id)]],
    ["Sequence number", number],
    ...detail.fields,
  ]);
  return [
    heading(cut(detail.message_id || `No. ${number}`, 80), place, actions),
    state === "dead" &&
      h(
        "div",
        { class: "notice bad" },
        h("strong", {}, cause || "No reason given"),
        h("p", {}, detail.description),
      ),
    h(
      "div",
      { class: "split" },
      h(
        "div",
        { class: "stack" },
        bodyCard(path, detail),
        card("Properties", null, properties(detail.properties)),
        detail.annotations.length > 0 && card("Annotations", null, properties(detail.annotations)),
      ),
      card("Details", null, about),
    ),
  ];
}

/** @param {Property[]} all @returns {Child} */
function properties(all) {
  const rows = all.map(({ name, type, text }) => [name, badge(type), h("code", {}, text)]);
  return rows.length ? table(["Name", "Type", "Value"], rows) : empty("None");
}

/** @param {string} path @param {Detail} detail @returns {Child} */
function bodyCard(path, { body, number, state, has_line }) {
  const [region, faults] = [h("div"), h("div")];
  /** Downloads it, and tells whether that worked. @param {string} form @param {string} name */
  const save = (form, name) => async () => {
    try {
      await download("download", { path, number, form }, name);
      return true;
    } catch (error) {
      fill(faults, failure(error));
      return false;
    }
  };

  /** @param {boolean} isRaw */
  function read(isRaw) {
    const actions = [
      body.form !== "hex" &&
        button(isRaw ? "Formatted" : "As sent", () => switchTo(() => read(!isRaw)), "small"),
      button("Download", save("body", `message-${number}.bin`), "small"),
      has_line &&
        button("Download with properties", save("line", `message-${number}.jsonl`), "small"),
      state === "dead" && body.is_editable && changeButton("Mend", () => switchTo(mend), "small"),
    ];
    const title = [
      "Body ",
      badge(size(body.size)),
      body.is_unpacked && badge("unpacked from gzip"),
      body.form === "value" && badge("AMQP value"),
    ];
    const note =
      body.is_cut &&
      body.text &&
      h("footer", {}, "Only its beginning is shown. The download has all of it.");
    fill(region, card(title, actions, bodyText(body, isRaw), note, faults));
  }

  function mend() {
    const { area, read: edited } = editor(body.text);
    const changes = h("pre", { class: "difference" });
    const replay = h("button", { type: "button", class: "primary" }, "Replay with this body");
    area.oninput = () => {
      replay.disabled = edited() === body.text;
      fill(
        changes,
        replay.disabled
          ? h("span", { class: "faint" }, "No change yet")
          : difference(body.text, edited()),
      );
    };
    area.dispatchEvent(new Event("input"));
    let isSaved = false;
    replay.onclick = async () => {
      isSaved ||= await save("line", `message-${number}.jsonl`)();
      const selection = { sequence_number: number };
      if (isSaved) propose({ action: "replay", path, selection, body: edited() });
    };
    const advice = "It keeps its identity and properties. The original is downloaded first.";
    const actions = [button("Discard", () => switchTo(() => read(false))), replay];
    const work = h("div", { class: "padded stack" }, area, h("h3", {}, "Difference"), changes);
    fill(
      region,
      card(
        "Mend the body",
        null,
        work,
        faults,
        h("footer", {}, advice, h("div", { class: "actions" }, actions)),
      ),
    );
  }

  /** The button that was pressed is gone afterwards, so the focus needs a new place. @param {() => void} show */
  function switchTo(show) {
    show();
    /** @type {HTMLElement | null} */ (region.querySelector("textarea, button"))?.focus();
  }

  read(false);
  return region;
}
