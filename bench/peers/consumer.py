"""The Python SDK as a benchmark peer. Arguments: concurrency, handler milliseconds.

Its clients and receivers may not be shared between coroutines, so each has its own.
"""

import asyncio
import os
import sys

from azure.servicebus.aio import ServiceBusClient


async def consume(work: float) -> None:
    client = ServiceBusClient.from_connection_string(os.environ["SERVICEBUS_CONNECTION_STRING"])
    async with client, client.get_queue_receiver("bench") as receiver:
        async for message in receiver:
            if work:
                await asyncio.sleep(work)
            await receiver.complete_message(message)


async def main(concurrency: int, work: float) -> None:
    await asyncio.gather(*(consume(work) for _ in range(concurrency)))


asyncio.run(main(int(sys.argv[1]), int(sys.argv[2]) / 1000))
