// The .NET SDK as a benchmark peer. ../harness/processes.py lists the arguments.

using System;
using System.Globalization;
using System.Linq;
using System.Threading;
using System.Threading.Tasks;
using System.Transactions;
using Azure.Messaging.ServiceBus;

int concurrency = Number(args[0]), work = Number(args[1]);
string? connectionString = Environment.GetEnvironmentVariable("SERVICEBUS_CONNECTION_STRING");

await (args[2..] switch
{
    ["--prefetch", var count] => Consume(Number(count)),
    ["--send", var size] => Send(Number(size)),
    ["--release-sessions"] => ReleaseSessions(),
    ["--atomic"] => Forward(),
    _ => throw new ArgumentException("unknown mode"),
});
await Task.Delay(Timeout.Infinite);

static int Number(string text) => int.Parse(text, CultureInfo.InvariantCulture);

static Task Report(ProcessErrorEventArgs error) => Console.Error.WriteLineAsync($"{error.Exception}");

Task Consume(int prefetch)
{
    string? tlsAddress = Environment.GetEnvironmentVariable("TLS_ADDRESS");
    Uri? endpoint = tlsAddress is null ? null : new($"sb://{tlsAddress}");
    ServiceBusClient client = new(connectionString, new ServiceBusClientOptions { CustomEndpointAddress = endpoint });
    ServiceBusProcessorOptions options = new() { MaxConcurrentCalls = concurrency, PrefetchCount = prefetch };
    ServiceBusProcessor processor = client.CreateProcessor("bench", options);
    processor.ProcessMessageAsync += _ => Task.Delay(work);
    processor.ProcessErrorAsync += Report;
    return processor.StartProcessingAsync();
}

Task Send(int size)
{
    ServiceBusSender sender = new ServiceBusClient(connectionString).CreateSender("sink");
    BinaryData body = new(new byte[1024]);
    return Task.WhenAll(Enumerable.Range(0, concurrency).Select(async _ =>
    {
        while (true)
        {
            await (size == 1
                ? sender.SendMessageAsync(new ServiceBusMessage(body))
                : sender.SendMessagesAsync(Enumerable.Range(0, size).Select(_ => new ServiceBusMessage(body)).ToList()));
        }
    }));
}

// A processor waits for at most two sessions a core at once, so the slots are shared among many.
async Task ReleaseSessions()
{
    const int slotsEach = 2;
    ServiceBusClient client = new(connectionString);
    ServiceBusSessionProcessorOptions options = new() { MaxConcurrentSessions = slotsEach };
    for (int slots = 0; slots < concurrency; slots += slotsEach)
    {
        ServiceBusSessionProcessor processor = client.CreateSessionProcessor("bench", options);
        processor.ProcessMessageAsync += context =>
        {
            context.ReleaseSession();
            return Task.CompletedTask;
        };
        processor.ProcessErrorAsync += Report;
        await processor.StartProcessingAsync();
    }
}

// The three operations leave together, and no thread waits for the commit.
Task Forward()
{
    ServiceBusClient client = new(connectionString, new ServiceBusClientOptions { EnableCrossEntityTransactions = true });
    ServiceBusProcessorOptions options = new()
    {
        MaxConcurrentCalls = concurrency,
        PrefetchCount = concurrency,
        AutoCompleteMessages = false,
    };
    ServiceBusProcessor processor = client.CreateProcessor("bench", options);
    ServiceBusSender first = client.CreateSender("bench-0"), second = client.CreateSender("bench-1");
    processor.ProcessMessageAsync += async context =>
    {
        using CommittableTransaction transaction = new();
        using (TransactionScope scope = new(transaction, TransactionScopeAsyncFlowOption.Enabled))
        {
            await Task.WhenAll(
                context.CompleteMessageAsync(context.Message),
                first.SendMessageAsync(new ServiceBusMessage(context.Message.Body)),
                second.SendMessageAsync(new ServiceBusMessage(context.Message.Body)));
            scope.Complete();
        }
        await Task.Factory.FromAsync(transaction.BeginCommit, transaction.EndCommit, null);
    };
    processor.ProcessErrorAsync += Report;
    return processor.StartProcessingAsync();
}
