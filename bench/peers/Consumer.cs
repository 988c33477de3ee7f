// The .NET SDK as a benchmark peer. Arguments: concurrency, handler milliseconds, and perhaps a mode.

using System;
using System.Globalization;
using System.Threading;
using System.Threading.Tasks;
using Azure.Messaging.ServiceBus;

int concurrency = int.Parse(args[0], CultureInfo.InvariantCulture);
int work = int.Parse(args[1], CultureInfo.InvariantCulture);
string? connectionString = Environment.GetEnvironmentVariable("SERVICEBUS_CONNECTION_STRING");

await (args[2..] switch
{
    [] => Consume(),
    ["--release-sessions"] => ReleaseSessions(),
    _ => throw new ArgumentException("unknown mode"),
});
await Task.Delay(Timeout.Infinite);

static Task Report(ProcessErrorEventArgs error) => Console.Error.WriteLineAsync($"{error.Exception}");

Task Consume()
{
    ServiceBusProcessorOptions options = new() { MaxConcurrentCalls = concurrency };
    ServiceBusProcessor processor = new ServiceBusClient(connectionString).CreateProcessor("bench", options);
    processor.ProcessMessageAsync += _ => Task.Delay(work);
    processor.ProcessErrorAsync += Report;
    return processor.StartProcessingAsync();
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
