// The JavaScript SDK as a benchmark peer. ../harness/processes.py lists the arguments.

import { Socket } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { type ProcessErrorArgs, ServiceBusClient } from "@azure/service-bus";

const [concurrency, work, , amount]: number[] = process.argv.slice(2).map(Number);
const client = new ServiceBusClient(process.env.SERVICEBUS_CONNECTION_STRING ?? "");

// The SDK leaves Nagle's algorithm on, which costs it a round trip, and has no option for it.
Socket.prototype.connect = new Proxy(Socket.prototype.connect, {
  apply: (connect, socket: Socket, parameters) =>
    Reflect.apply(connect, socket.setNoDelay(), parameters),
});

async function handle(): Promise<void> {
  if (work > 0) await sleep(work);
}

async function report({ error }: ProcessErrorArgs): Promise<void> {
  console.error(error);
}

/** The SDK has no prefetch, so more calls are let in than may run, and wait for their turn. */
function consume(prefetch: number): void {
  const receiver = client.createReceiver("bench", { skipParsingBodyAsJson: true });
  const waiting: (() => void)[] = [];
  let free: number = concurrency;
  receiver.subscribe(
    {
      async processMessage(message): Promise<void> {
        if (free-- <= 0) await new Promise<void>((resume) => waiting.push(resume));
        await handle();
        await receiver.completeMessage(message);
        free++;
        waiting.shift()?.();
      },
      processError: report,
    },
    { maxConcurrentCalls: concurrency + prefetch, autoCompleteMessages: false },
  );
}

function send(size: number): void {
  const sender = client.createSender("sink");
  const body: Buffer = Buffer.alloc(1024);
  const next = () => (size > 1 ? Array.from({ length: size }, () => ({ body })) : { body });
  Array.from({ length: concurrency }, async () => {
    for (;;) await sender.sendMessages(next());
  });
}

const modes: Record<string, (amount: number) => void> = { "--prefetch": consume, "--send": send };
modes[process.argv[4]](amount);
