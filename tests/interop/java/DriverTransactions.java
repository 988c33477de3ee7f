import com.azure.messaging.servicebus.ServiceBusException;
import com.azure.messaging.servicebus.ServiceBusReceiverClient;
import com.azure.messaging.servicebus.ServiceBusSenderClient;
import com.azure.messaging.servicebus.ServiceBusTransactionContext;
import com.azure.messaging.servicebus.models.CompleteOptions;
import java.util.List;

/** The scenarios of transactions.rs. */
final class DriverTransactions extends Driver {
  /** Completes the next message and sends one to each destination, in a transaction left open. */
  static ServiceBusTransactionContext forward(
      ServiceBusReceiverClient from, String name, List<ServiceBusSenderClient> destinations) {
    var received = take(from, name);
    ServiceBusTransactionContext transaction = from.createTransaction();
    from.complete(received, new CompleteOptions().setTransactionContext(transaction));
    destinations.forEach(sender -> sender.sendMessage(message("after " + name), transaction));
    return transaction;
  }

  static void rollBackThenCommit(ServiceBusReceiverClient orders, String... destinations) {
    var senders = List.of(destinations).stream().map(Driver::sender).toList();
    orders.rollbackTransaction(forward(orders, "rolled-back", senders));
    orders.commitTransaction(forward(orders, "committed", senders));
  }

  static void withinOneEntity() {
    ServiceBusReceiverClient orders = receiver("orders").buildClient();
    rollBackThenCommit(orders, "orders");
    // This SDK takes the refused send for a success, and learns of it at the commit.
    var spanning = forward(orders, "after committed", List.of(sender("from-sdk")));
    refused(ServiceBusException.class, () -> orders.commitTransaction(spanning));
  }

  static void acrossEntities() {
    CLIENT.enableCrossEntityTransactions();
    rollBackThenCommit(receiver("orders").buildClient(), "from-sdk", "events");
  }
}
