"""The Python SDK as a benchmark peer. ../harness/processes.py lists the arguments.

Its clients may not be shared between coroutines, so each has its own.
"""

import asyncio
import os
import sys

from azure.servicebus import ServiceBusMessage
from azure.servicebus.aio import ServiceBusClient

concurrency, work = int(sys.argv[1]), int(sys.argv[2]) / 1000
mode, amount = sys.argv[3], int(sys.argv[4])


def connect() -> ServiceBusClient:
    return ServiceBusClient.from_connection_string(os.environ["SERVICEBUS_CONNECTION_STRING"])


async def consume() -> None:
    share = amount // concurrency
    async with (
        connect() as client,
        client.get_queue_receiver("bench", prefetch_count=share) as link,
    ):
        async for message in link:
            if work:
                await asyncio.sleep(work)
            await link.complete_message(message)


async def send() -> None:
    body = bytes(1024)
    async with connect() as client, client.get_topic_sender("sink") as sender:
        while True:
            messages = [ServiceBusMessage(body) for _ in range(amount)]
            await sender.send_messages(messages if amount > 1 else messages[0])


async def main() -> None:
    task = {"--prefetch": consume, "--send": send}[mode]
    await asyncio.gather(*(task() for _ in range(concurrency)))


asyncio.run(main())
