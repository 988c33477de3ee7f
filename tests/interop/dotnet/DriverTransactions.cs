using System;
using System.Linq;
using System.Threading.Tasks;
using System.Transactions;
using Azure.Messaging.ServiceBus;

// The scenarios of transactions.rs.
static partial class Driver
{
    static TransactionScope Scope() => new(TransactionScopeAsyncFlowOption.Enabled);

    /// <summary>Completes the next message and sends one to each destination, in one transaction.</summary>
    static async Task Forward(ServiceBusReceiver from, string name, ServiceBusSender[] destinations, bool commit)
    {
        var received = await Take(from, name);
        using var scope = Scope();
        await from.CompleteMessageAsync(received);
        foreach (var sender in destinations)
        {
            await sender.SendMessageAsync(Message($"after {name}"));
        }
        if (commit)
        {
            scope.Complete();
        }
    }

    static async Task<ServiceBusReceiver> RollBackThenCommit(ServiceBusClient client, params string[] destinations)
    {
        var orders = client.CreateReceiver("orders");
        var senders = destinations.Select(name => client.CreateSender(name)).ToArray();
        await Forward(orders, "rolled-back", senders, commit: false);
        await Forward(orders, "committed", senders, commit: true);
        return orders;
    }

    static async Task Transactions()
    {
        var orders = await RollBackThenCommit(Client, "orders");
        await Refused<InvalidOperationException>(
            () => Forward(orders, "after committed", [Client.CreateSender("from-sdk")], commit: true));
    }

    static async Task CrossEntityTransactions()
    {
        var options = new ServiceBusClientOptions { EnableCrossEntityTransactions = true };
        await using var client = new ServiceBusClient(ConnectionString, options);
        await RollBackThenCommit(client, "from-sdk", "events");
    }

    /// <summary>The second attempt settles the same delivery, and may overtake the rollback.</summary>
    static async Task SessionTransactions()
    {
        await using var session = await Client.AcceptSessionAsync("workflows", "a");
        var step = await Take(session, "step");
        foreach (var state in new[] { "rolled-back", "committed" })
        {
            Equal(await session.GetSessionStateAsync(), null);
            using var scope = Scope();
            await session.CompleteMessageAsync(step);
            await session.SetSessionStateAsync(new BinaryData(state));
            if (state == "committed")
            {
                scope.Complete();
            }
        }
    }
}
