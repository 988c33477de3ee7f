import com.azure.core.amqp.implementation.ConnectionStringProperties;
import com.azure.core.exception.ResourceExistsException;
import com.azure.core.http.policy.HttpPipelinePolicy;
import com.azure.core.util.UrlBuilder;
import com.azure.messaging.servicebus.administration.ServiceBusAdministrationClient;
import com.azure.messaging.servicebus.administration.ServiceBusAdministrationClientBuilder;
import com.azure.messaging.servicebus.administration.models.CreateQueueOptions;
import com.azure.messaging.servicebus.administration.models.CreateRuleOptions;
import com.azure.messaging.servicebus.administration.models.MessagingSku;
import com.azure.messaging.servicebus.administration.models.QueueProperties;
import com.azure.messaging.servicebus.administration.models.RuleProperties;
import com.azure.messaging.servicebus.administration.models.SqlRuleFilter;
import java.time.Duration;
import java.util.List;

/** The scenario of administration.rs. */
final class DriverAdministration extends Driver {
  /** Left alone, the client goes to port 443 whatever the connection string says. */
  static ServiceBusAdministrationClient connect() {
    int port = new ConnectionStringProperties(CONNECTION_STRING).getEndpoint().getPort();
    HttpPipelinePolicy toBroker =
        (call, next) -> {
          UrlBuilder url = UrlBuilder.parse(call.getHttpRequest().getUrl());
          call.getHttpRequest().setUrl(url.setScheme("http").setPort(port).toString());
          return next.process();
        };
    return new ServiceBusAdministrationClientBuilder()
        .connectionString(CONNECTION_STRING)
        .addPolicy(toBroker)
        .buildClient();
  }

  static void administer() {
    ServiceBusAdministrationClient admin = connect();
    equal(admin.getNamespaceProperties().getMessagingSku(), MessagingSku.STANDARD);
    admin.createQueue(
        "invoices",
        new CreateQueueOptions().setLockDuration(Duration.ofSeconds(30)).setMaxDeliveryCount(3));
    refused(ResourceExistsException.class, () -> admin.createQueue("invoices"));
    QueueProperties invoices = admin.getQueue("invoices");
    equal(invoices.getMaxDeliveryCount(), 3);
    admin.updateQueue(invoices.setMaxDeliveryCount(7));
    admin.deleteQueue("obsolete");
    equal(admin.getQueueExists("obsolete"), false);
    equal(admin.listQueues().stream().map(QueueProperties::getName).distinct().count(), 121L);

    admin.createTopic("news");
    admin.createSubscription("news", "sport");
    SqlRuleFilter sport = new SqlRuleFilter("sys.Label = @section");
    sport.getParameters().put("@section", "sport");
    admin.createRule("news", "only-sport", "sport", new CreateRuleOptions(sport));
    admin.deleteRule("news", "sport", "$Default");
    equal(
        admin.listRules("news", "sport").stream().map(RuleProperties::getName).toList(),
        List.of("only-sport"));

    sender("invoices").sendMessage(message("invoice"));
    for (String section : List.of("weather", "sport")) {
      sender("news").sendMessage(message(section).setSubject(section));
    }
    equal(admin.getQueueRuntimeProperties("invoices").getActiveMessageCount(), 1);
    equal(admin.getSubscriptionRuntimeProperties("news", "sport").getActiveMessageCount(), 1);
  }
}
