using System;
using System.Linq;
using System.Threading.Tasks;
using Azure.Messaging.ServiceBus;
using Azure.Messaging.ServiceBus.Administration;

// The scenario of administration.rs.
static partial class Driver
{
    static async Task Administer()
    {
        var admin = new ServiceBusAdministrationClient(ConnectionString);
        Equal((await admin.GetNamespacePropertiesAsync()).Value.MessagingSku, MessagingSku.Standard);
        await admin.CreateQueueAsync(new CreateQueueOptions("invoices")
        {
            LockDuration = TimeSpan.FromSeconds(30),
            MaxDeliveryCount = 3,
        });
        var conflict = await Refused<ServiceBusException>(() => admin.CreateQueueAsync("invoices"));
        Equal(conflict.Reason, ServiceBusFailureReason.MessagingEntityAlreadyExists);
        QueueProperties invoices = await admin.GetQueueAsync("invoices");
        Equal(invoices.MaxDeliveryCount, 3);
        invoices.MaxDeliveryCount = 7;
        await admin.UpdateQueueAsync(invoices);
        await admin.DeleteQueueAsync("obsolete");
        Equal((await admin.QueueExistsAsync("obsolete")).Value, false);
        Equal(await admin.GetQueuesAsync().Select(queue => queue.Name).Distinct().CountAsync(), 121);

        await admin.CreateTopicAsync("news");
        await admin.CreateSubscriptionAsync("news", "sport");
        var sport = new SqlRuleFilter("sys.Label = @section") { Parameters = { ["@section"] = "sport" } };
        await admin.CreateRuleAsync("news", "sport", new CreateRuleOptions("only-sport", sport));
        await admin.DeleteRuleAsync("news", "sport", "$Default");
        var rule = await admin.GetRulesAsync("news", "sport").SingleAsync();
        Equal((rule.Name, rule.Filter), ("only-sport", sport));

        await Publish("invoices", "invoice");
        await Publish("news", "weather", "sport");
        Equal((await admin.GetQueueRuntimePropertiesAsync("invoices")).Value.ActiveMessageCount, 1);
        Equal((await admin.GetSubscriptionRuntimePropertiesAsync("news", "sport")).Value.ActiveMessageCount, 1);
    }
}
