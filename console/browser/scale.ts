// Times the console on large namespaces, and reads its peak memory from /proc.

import { readFileSync, statSync } from "node:fs";
import { loadavg } from "node:os";
import { openBrowser, start, view } from "./stage.js";

const browser = await openBrowser();
const page = await browser.newPage();
page.setDefaultTimeout(900_000);
const sees = (text: string) => page.getByText(text).first().waitFor();
const press = (name: string) => page.getByRole("button", { name, exact: true }).last().click();

type Timed = (name: string, steps: () => Promise<unknown>) => Promise<void>;

/** It is left out if the command names another part. `sizes` are the arguments of the example `large_namespace`. */
async function measure(
  part: string,
  sizes: number[],
  steps: (url: string, timed: Timed) => Promise<void>,
): Promise<void> {
  if ((process.argv[2] ?? part) !== part) return;
  const broker = await start("examples/large_namespace", sizes.map(String), 1);
  const env = { SERVICEBUS_CONNECTION_STRING: broker.lines[0] };
  const { child, lines } = await start("servicebus", ["console", "--allow-changes"], 1, env);
  await steps(lines[0], async (name, step) => {
    const started = performance.now();
    await step();
    const seconds = ((performance.now() - started) / 1000).toFixed(2);
    const peak = /VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${child.pid}/status`, "utf8"))?.[1];
    const megabytes = Math.round(Number(peak) * 0.001024);
    console.log(
      `${name}: ${seconds} s, peak so far ${megabytes} MB, load ${loadavg()[0].toFixed(1)}`,
    );
  });
  await page.goto("about:blank");
  child.kill();
  broker.child.kill();
}

for (const [queues, topics] of [
  [180, 10],
  [2, 99],
  [1900, 50],
]) {
  const total = (queues + 2 * topics).toLocaleString("en");
  await measure("entities", [queues, topics, 0, 0], async (url, timed) => {
    await timed(`${queues} queues and ${topics} topics, listed as ${total} entities`, async () => {
      await page.goto(url);
      await page.waitForFunction(
        (all) =>
          document.querySelector("td") &&
          document.querySelector(".tile strong")?.textContent === all,
        total,
      );
    });
    await timed("then all counted", () =>
      page.waitForFunction(
        (end) => document.querySelector("footer")?.textContent?.includes(end),
        `of ${total}`,
      ),
    );
    await timed("filter", async () => {
      await page.getByRole("searchbox").fill("large");
      await page.waitForFunction(() => document.querySelectorAll("tbody tr").length === 1);
    });
  });
}

await measure("bodies", [2, 0, 0, 100], async (url, timed) => {
  await page.goto(url);
  await sees("large");
  await timed("list three bodies of 100 MB", async () => {
    await page.goto(view(url, "entity", { path: "large" }));
    await sees("Found 3 in all 3");
  });
  await timed("open one", async () => {
    await page.locator("td .name").first().click();
    await sees("Only its beginning");
  });
  await timed("download it", async () => {
    const [download] = await Promise.all([page.waitForEvent("download"), press("Download")]);
    if (statSync(await download.path()).size !== 100_000_000) throw new Error("it is not whole");
  });
  await timed("move all three", async () => {
    await page.goBack();
    await press("Move all");
    await page.getByLabel("To the queue or topic").fill("dead");
    await press("Count them");
    await press("Move 3 messages");
    await sees("moved 3 messages");
  });
});

await measure("dead", [2, 0, 1_000_000, 0], async (url, timed) => {
  await page.goto(url);
  await sees("1,000,000");
  await timed("causes of the first 10,000 of a million dead letters", async () => {
    await page.goto(view(url, "dead-letters", { path: "dead" }));
    await sees("Look at the rest");
  });
  await timed("causes of all", async () => {
    await press("Look at the rest");
    await sees("All 1,000,000 dead letters");
  });
  await timed("count them for a purge", async () => {
    await press("Purge all");
    await sees("Purge 1,000,000 messages?");
  });
  await timed("purge them", async () => {
    await press("Purge 1,000,000 messages");
    await sees("purged 1000000 messages");
  });
});

await browser.close();
process.exit();
