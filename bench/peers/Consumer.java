import com.azure.messaging.servicebus.ServiceBusClientBuilder;
import java.util.concurrent.locks.LockSupport;

/** The Java SDK as a benchmark peer. Arguments: concurrency, handler milliseconds. */
final class Consumer {
  public static void main(String[] args) throws InterruptedException {
    int concurrency = Integer.parseInt(args[0]);
    // The SDK's troubleshooting guide asks for more threads than concurrent calls.
    System.setProperty(
        "reactor.schedulers.defaultBoundedElasticSize", Integer.toString(2 * concurrency));
    System.setProperty("org.slf4j.simpleLogger.defaultLogLevel", "error");
    long workNanos = Long.parseLong(args[1]) * 1_000_000;
    new ServiceBusClientBuilder()
        .connectionString(System.getenv("SERVICEBUS_CONNECTION_STRING"))
        .processor()
        .queueName("bench")
        .maxConcurrentCalls(concurrency)
        .processMessage(context -> LockSupport.parkNanos(workNanos))
        .processError(context -> context.getException().printStackTrace())
        .buildProcessorClient()
        .start();
    Thread.currentThread().join();
  }
}
