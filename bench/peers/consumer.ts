// The JavaScript SDK as a benchmark peer. Arguments: concurrency, handler milliseconds.

import { setTimeout as sleep } from "node:timers/promises";
import { type ProcessErrorArgs, ServiceBusClient } from "@azure/service-bus";

const maxConcurrentCalls: number = Number(process.argv[2]);
const work: number = Number(process.argv[3]);

new ServiceBusClient(process.env.SERVICEBUS_CONNECTION_STRING ?? "")
  .createReceiver("bench", { skipParsingBodyAsJson: true })
  .subscribe(
    {
      async processMessage(): Promise<void> {
        if (work > 0) await sleep(work);
      },
      async processError({ error }: ProcessErrorArgs): Promise<void> {
        console.error(error);
      },
    },
    { maxConcurrentCalls },
  );
