import com.azure.messaging.servicebus.ServiceBusClientBuilder;
import com.azure.messaging.servicebus.ServiceBusErrorContext;
import java.time.Duration;
import java.util.concurrent.locks.LockSupport;

/**
 * The Java SDK as a benchmark peer. Arguments: concurrency, handler milliseconds, and perhaps a
 * mode.
 */
final class Consumer {
  public static void main(String[] args) throws InterruptedException {
    int concurrency = Integer.parseInt(args[0]);
    // The SDK's troubleshooting guide asks for more threads than concurrent calls.
    System.setProperty(
        "reactor.schedulers.defaultBoundedElasticSize", Integer.toString(2 * concurrency));
    System.setProperty("org.slf4j.simpleLogger.defaultLogLevel", "error");
    ServiceBusClientBuilder client =
        new ServiceBusClientBuilder()
            .connectionString(System.getenv("SERVICEBUS_CONNECTION_STRING"));
    switch (args.length > 2 ? args[2] : "") {
      case "" -> consume(client, concurrency, Duration.ofMillis(Long.parseLong(args[1])));
      case "--release-sessions" -> releaseSessions(client, concurrency);
      default -> throw new IllegalArgumentException("unknown mode");
    }
    Thread.currentThread().join();
  }

  static void report(ServiceBusErrorContext context) {
    context.getException().printStackTrace();
  }

  static void consume(ServiceBusClientBuilder client, int concurrency, Duration work) {
    client
        .processor()
        .queueName("bench")
        .maxConcurrentCalls(concurrency)
        .processMessage(context -> LockSupport.parkNanos(work.toNanos()))
        .processError(Consumer::report)
        .buildProcessorClient()
        .start();
  }

  /** A handler can't release its session, so the idle timeout is as short as still pays. */
  static void releaseSessions(ServiceBusClientBuilder client, int slots) {
    client
        .sessionProcessor()
        .queueName("bench")
        .maxConcurrentSessions(slots)
        .sessionIdleTimeout(Duration.ofMillis(120))
        .processMessage(context -> {})
        .processError(Consumer::report)
        .buildProcessorClient()
        .start();
  }
}
