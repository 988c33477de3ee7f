// Uses every screen as a person would. Whatever a stranger can write holds markup.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import {
  ServiceBusClient,
  type ServiceBusMessage,
  type ServiceBusReceivedMessage,
} from "@azure/service-bus";
import type { Page } from "playwright-core";
import {
  addDeadLetters,
  brokerWithConsole,
  openBrowser,
  serveHealth,
  start,
  view,
} from "./stage.js";

const TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736";
const BODY = `{"id":9007199254740993,\r\n"note":${JSON.stringify(markup("body"))},\n"cents":"ten"}`;

function markup(field: string): string {
  return `"'><img class=injected src=x onerror=alert(1)></script>${field}`;
}

const marked: ServiceBusMessage = {
  body: Buffer.from(BODY),
  messageId: markup("id"),
  correlationId: markup("correlation"),
  sessionId: markup("session"),
  replyToSessionId: markup("reply-session"),
  subject: markup("subject"),
  contentType: markup("type"),
  to: markup("to"),
  replyTo: markup("reply"),
  applicationProperties: {
    [markup("name")]: markup("value"),
    reversed: "abc\u202edef",
    count: 7,
    traceparent: `00-${TRACE_ID}-00f067aa0ba902b7-01`,
  },
};

const cause = { kind: markup("kind"), text: markup("cause") };
const health = await serveHealth({
  live: true,
  ready: true,
  working: false,
  processors: [
    {
      entity: markup("entity"),
      state: markup("").slice(0, 40),
      cause,
      in_handlers: 3,
      parking_full: true,
      concurrency: 8,
    },
  ],
  relays: [{ entity: "outbox", state: "running", oldest_row_seconds: 600 }],
});
const SqlFilter = { SqlExpression: `note = '${markup("rule").replace("'", "''")}'` };
const Rules = [{ Name: "marked", Properties: { FilterType: "Sql", SqlFilter } }];
const stage = await brokerWithConsole(
  {
    Queues: [
      { Name: "idle" },
      { Name: "orders" },
      { Name: "bulk" },
      { Name: "copies" },
      { Name: "later", Properties: { DeadLetteringOnMessageExpiration: true } },
      { Name: "steps", Properties: { RequiresSession: true } },
    ],
    Topics: [{ Name: "events", Subscriptions: [{ Name: "audit", Rules }] }, { Name: "unheard" }],
  },
  [health],
);
const { client } = stage;
await addDeadLetters(client, "orders", [marked], {
  deadLetterReason: markup("reason"),
  deadLetterErrorDescription: markup("description"),
  "failure-kind": markup("kind"),
  "failure-attempts": 4,
});
const many = Array.from({ length: 120 }, (_, number) => ({ body: Buffer.from(`row ${number}.`) }));
await addDeadLetters(client, "bulk", many, {
  deadLetterReason: "Outage",
  deadLetterErrorDescription: "",
});
await client.createSender("steps").sendMessages(marked);
const session = await client.acceptSession("steps", markup("session"));
await session.setSessionState(markup("state").slice(1));
await session.close();

const browser = await openBrowser();
const context = await browser.newContext();
context.setDefaultTimeout(30_000);
const page = await context.newPage();
const faults: string[] = [];
const requests: string[] = [];
context.on("weberror", (error) => faults.push(String(error.error())));
context.on("request", (request) => requests.push(request.url()));
context.on("console", (line) => {
  if (line.text().includes("Content Security Policy")) faults.push(line.text());
});

async function check(name: string, steps: () => Promise<void>): Promise<void> {
  try {
    await steps();
  } catch (error) {
    console.error(`FAILED: ${name}\n${await page.locator("body").innerText()}`, faults);
    throw error;
  }
  assert.equal(await page.locator(".injected").count(), 0, name);
  assert.deepEqual(faults, [], name);
  console.log(`ok: ${name}`);
}

async function sees(text: string, tab: Page = page): Promise<void> {
  await tab.getByText(text).filter({ visible: true }).first().waitFor();
}

async function seesMarkup(...fields: string[]): Promise<void> {
  for (const field of fields) await sees(markup(field).slice(1));
  assert.equal(await page.locator(".injected").count(), 0);
}

async function press(name: string): Promise<void> {
  await page.getByRole("button", { name, exact: true }).last().click();
}

async function open(name: string, query: Record<string, string> = {}): Promise<void> {
  await page.goto(view(stage.url, name, query));
}

/** It takes a client of its own, since each goes on from where it last peeked. */
async function peek(queue: string, isDead = false): Promise<ServiceBusReceivedMessage[]> {
  const fresh = new ServiceBusClient(stage.connectionString);
  const subQueueType = isDead ? "deadLetter" : undefined;
  const receiver = fresh.createReceiver(queue, { subQueueType, skipParsingBodyAsJson: true });
  return receiver.peekMessages(250).finally(() => fresh.close());
}

function asked(path: string): number {
  return requests.filter((url) => url.includes(`/api/${path}`)).length;
}

await check("without the token there is no data", async () => {
  await open("");
  await sees("This tab is not signed in");
});

await check("the token leaves the address, and a second tab gets it", async () => {
  await page.goto(stage.url);
  await sees("Entities, worst first");
  assert(!page.url().includes("token"));
  assert.deepEqual(await context.cookies(), []);
  const second = await context.newPage();
  await second.goto(view(stage.url, "jobs"));
  await sees("No jobs yet", second);
  await second.close();
});

await check("the browser refuses to parse text as markup", async () => {
  await assert.rejects(page.evaluate("document.body.innerHTML = '<b>bold</b>'"), /TrustedHTML/);
});

await check(
  "a page on another port can neither read nor frame it, even with the token",
  async () => {
    const stranger = await browser.newPage();
    await stranger.goto(health);
    const { origin, hash } = new URL(stage.url);
    const headers = { authorization: hash.replace("#token=", "Bearer ") };
    const reading = `fetch("${origin}/api/about", ${JSON.stringify({ headers })})`;
    await assert.rejects(stranger.evaluate(reading), /Failed to fetch/);
    const refusal = stranger.waitForEvent("console", (it) => it.text().includes("frame-ancestors"));
    await stranger.setContent(`<iframe src="${stage.url}"></iframe>`);
    await refusal;
    await stranger.close();
  },
);

await check("the overview has the worst first, and filters by keyboard", async () => {
  await sees("events › audit");
  await sees("Counted just now");
  await page.getByRole("row", { name: "unheard" }).getByText("no subscriptions").waitFor();
  assert.deepEqual((await page.locator("td .name").allInnerTexts()).slice(0, 3), [
    "bulk",
    "orders",
    "steps",
  ]);
  await page.keyboard.press("/");
  await page.keyboard.type("ORD");
  await page.getByRole("link", { name: "bulk" }).waitFor({ state: "detached" });
  await page.reload();
  await page.getByRole("link", { name: "orders" }).waitFor();
  assert.equal(await page.locator("td .name").count(), 1);
});

await check("counts rest while the tab is hidden", async () => {
  const hide = (hidden: boolean) =>
    page.evaluate(`Object.defineProperty(document, "hidden", { value: ${hidden}, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"))`);
  await hide(true);
  await sleep(500);
  const before = asked("overview");
  await sleep(2500);
  assert.equal(asked("overview"), before);
  await Promise.all([page.waitForRequest(/api\/overview/), hide(false)]);
});

await check("settings and rules", async () => {
  await open("settings", { path: "orders" });
  await sees("Lock duration");
  await open("settings", { path: "events/Subscriptions/audit" });
  await sees(SqlFilter.SqlExpression);
  await page.getByRole("link", { name: "Topic", exact: true }).click();
  await page.getByRole("link", { name: "Subscriptions" }).waitFor();
});

await check("a search pauses, goes on, and is not repeated unasked", async () => {
  await open("entity", { path: "bulk", state: "dead" });
  await sees("Found 50 in the first 50");
  await press("Look further");
  await sees("Found 100 in the first 100");
  await page.getByRole("searchbox").fill("row 117.");
  await page.keyboard.press("Enter");
  await sees("Found 1 in all 120");
  const before = asked("peek");
  await page.locator("td .name").click();
  await sees("Sequence number");
  await page.goBack();
  await sees("Found 1 in all 120");
  assert.equal(asked("peek"), before);
});

await check("a search can be stopped", async () => {
  await page.route("**/api/peek", () => {});
  await press("Peek again");
  await press("Stop");
  await sees("None so far");
  await page.unroute("**/api/peek");
});

await check("from a cause to its message, all of which stays text", async () => {
  await open("dead-letters");
  await page.getByRole("link", { name: "orders" }).click();
  await seesMarkup("kind", "reason", "description");
  await page.locator("td .name").click();
  await sees("Found 1 in all 1");
  await seesMarkup("session", "reason", "body");
  await page.locator("td .name").click();
  await sees(TRACE_ID);
  await seesMarkup(
    "id",
    "correlation",
    "session",
    "reply-session",
    "subject",
    "type",
    "to",
    "reply",
  );
  await seesMarkup("name", "value", "body", "kind", "reason", "description");
  await sees('"id": 9007199254740993');
  await sees("abc\\u202edef");
  const [download] = await Promise.all([page.waitForEvent("download"), press("Download")]);
  assert.equal(readFileSync(await download.path(), "utf8"), BODY);
});

await check("a new message starts from it, with its types and without its history", async () => {
  await page.getByRole("link", { name: "Start a new one from it" }).click();
  await page.getByLabel("Queue or topic").fill("copies");
  await press("Review and send");
  await sees("| servicebus send --queue copies");
  await press("Send 1 message");
  await sees("sent 1 message to copies");
  const [copy] = await peek("copies");
  assert.deepEqual([String(copy.body), copy.subject], [BODY, marked.subject]);
  const { traceparent: _, ...kept } = marked.applicationProperties ?? {};
  assert.deepEqual(copy.applicationProperties, kept);
  await page.goBack();
});

await check("a body is mended, and replayed under its identity", async () => {
  await press("Mend");
  const body = page.getByRole("textbox", { name: "Body" });
  await body.fill((await body.inputValue()).replace('"ten"', "10"));
  assert.deepEqual(
    [await page.locator("del").innerText(), await page.locator("ins").innerText()],
    ['"ten"', "10"],
  );
  const saving = page.waitForEvent("download");
  await press("Replay with this body");
  const original = JSON.parse(readFileSync(await (await saving).path(), "utf8"));
  assert.deepEqual([original.body, original.message_id], [BODY, marked.messageId]);
  await press("Count them");
  await press("Replay 1 message");
  await sees("replayed 1 message to orders");
  const [replayed] = await peek("orders");
  assert.equal(String(replayed.body), BODY.replace('"ten"', "10"));
  assert.equal(replayed.applicationProperties?.["replay-original-message-id"], marked.messageId);
});

await check("a purge shows where, how many and the command, and Enter declines it", async () => {
  await open("dead-letters", { path: "bulk" });
  await press("Purge");
  await sees("Purge 120 messages?");
  await sees("servicebus purge --queue bulk --dead-letter --kind '' --reason Outage");
  assert.match(await page.locator("dialog dl").innerText(), /Namespace\s+(localhost|127\.0\.0\.1)/);
  await page.keyboard.press("Enter");
  await page.locator("dialog").waitFor({ state: "detached" });
  assert.equal((await peek("bulk", true)).length, 120);
});

await check("a replay outlasts a reload, and can be stopped", async () => {
  await press("Replay all");
  await page.getByLabel("Messages a second").fill("2");
  await page.getByLabel("Careful").uncheck();
  await press("Count them");
  await press("Replay 120 messages");
  await page.getByText(/^[1-9]\d* of 120$/).waitFor();
  await page.reload();
  await page.getByRole("link", { name: "Jobs" }).click();
  await press("Stop");
  await page.locator(".job").first().getByText("Stopped", { exact: true }).waitFor();
  const [live, dead] = [(await peek("bulk")).length, (await peek("bulk", true)).length];
  assert(live > 0 && dead > 0 && live + dead === 120, `${live} and ${dead}`);
});

await check("a message is written with a delay, found as scheduled, and cancelled", async () => {
  await open("send", { to: "later" });
  await page.getByRole("textbox", { name: "Body", exact: true }).fill("wake up");
  await page.getByLabel("Delay").fill("1h");
  await press("Review and send");
  await press("Send 1 message");
  await sees("sent 1 message to later");
  await open("entity", { path: "later", state: "scheduled" });
  await sees("wake up");
  await press("Cancel all");
  await press("Cancel 1 message");
  await sees("cancelled 1 message");
  await press("Close");
  await sees("No such messages");
});

await check("a move takes only what the search matches", async () => {
  await open("entity", { path: "bulk", state: "dead", match: "row 119." });
  await press("Move matching");
  await page.getByLabel("To the queue or topic").fill("later");
  await press("Count them");
  await press("Move 1 message");
  await sees("moved 1 message to later");
  assert.deepEqual(
    (await peek("later")).map((it) => String(it.body)),
    ["row 119."],
  );
});

await check("sessions, with their first message and their state", async () => {
  await open("sessions", { path: "steps" });
  await seesMarkup("session", "body");
  await press("Read");
  await seesMarkup("state");
  await open("sessions", { path: "idle" });
  await sees("This entity does not use sessions");
});

await check("consumers", async () => {
  await open("consumers");
  await seesMarkup("entity", "cause");
  await sees("not working");
  await sees("parking full");
  await sees("oldest row has waited 10 min");
});

await check(
  "markup in the address stays text, and a narrow window needs no sideways scrolling",
  async () => {
    await open("entity", { path: markup("path") });
    await seesMarkup("path");
    await page.setViewportSize({ width: 380, height: 800 });
    for (const name of ["", "entity", "message", "dead-letters", "send", "jobs", "consumers"]) {
      await open(
        name,
        name === "dead-letters" ? { path: "bulk" } : { path: "copies", number: "1" },
      );
      await page.locator("td, .job, textarea").first().waitFor();
      assert(await page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name);
    }
  },
);

await check("nothing was fetched from elsewhere, and no address held the token", async () => {
  const { origin, hash } = new URL(stage.url);
  const token = hash.replace("#token=", "");
  const sent = requests.map((url) => url.split("#")[0]);
  assert.deepEqual(
    sent.filter((url) => !url.startsWith(origin) || url.includes(token)),
    [],
  );
});

await check(
  "with a key that is refused it says so, and offers to open an entity by name",
  async () => {
    const wrong = stage.connectionString.replace(/SharedAccessKey=[^;]+/, "SharedAccessKey=wrong");
    const { child, lines } = await start("servicebus", ["console"], 1, {
      SERVICEBUS_CONNECTION_STRING: wrong,
    });
    // A distant namespace has yet to refuse when the page first asks.
    const total = { entities: 0, active: 0, scheduled: 0, dead_letters: 0 };
    const json = { entities: [], matching: 0, total, history: [], is_partial: true };
    await page.route(
      `${new URL(lines[0]).origin}/api/overview*`,
      (route) => route.fulfill({ json }),
      { times: 1 },
    );
    await page.goto(lines[0]);
    await sees("The namespace refused");
    await sees("You can still open a queue");
    child.kill();
  },
);

await check(
  "on its own it is read-only, and says when the namespace or itself is gone",
  async () => {
    const env = { SERVICEBUS_CONNECTION_STRING: stage.connectionString };
    const { child, lines } = await start("servicebus", ["console", "--try-timeout", "5s"], 1, env);
    await page.goto(lines[0]);
    await sees("Read-only");
    await page.goto(view(lines[0], "dead-letters", { path: "bulk" }));
    await sees("Outage");
    assert(await page.getByRole("button", { name: "Purge all" }).isDisabled());
    await client.close();
    stage.child.kill();
    await sees("These counts are from");
    child.kill();
    assert.deepEqual(await once(child, "exit"), [0, null]);
    await sees("The console does not answer");
  },
);

await browser.close();
process.exit();
