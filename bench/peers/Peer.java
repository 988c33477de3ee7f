import com.azure.messaging.servicebus.ServiceBusClientBuilder;
import com.azure.messaging.servicebus.ServiceBusErrorContext;
import com.azure.messaging.servicebus.ServiceBusMessage;
import com.azure.messaging.servicebus.ServiceBusReceivedMessage;
import com.azure.messaging.servicebus.ServiceBusReceiverAsyncClient;
import com.azure.messaging.servicebus.ServiceBusSenderAsyncClient;
import com.azure.messaging.servicebus.ServiceBusTransactionContext;
import com.azure.messaging.servicebus.models.CompleteOptions;
import java.io.FileInputStream;
import java.io.InputStream;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Stream;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;
import reactor.core.publisher.Flux;
import reactor.core.publisher.Mono;

/** The Java SDK as a benchmark peer. ../harness/processes.py lists the arguments. */
final class Peer {
  public static void main(String[] args) throws Exception {
    int concurrency = Integer.parseInt(args[0]);
    // The SDK's troubleshooting guide asks for more threads than concurrent calls.
    System.setProperty(
        "reactor.schedulers.defaultBoundedElasticSize", Integer.toString(2 * concurrency));
    System.setProperty("org.slf4j.simpleLogger.defaultLogLevel", "error");
    ServiceBusClientBuilder client =
        new ServiceBusClientBuilder()
            .connectionString(System.getenv("SERVICEBUS_CONNECTION_STRING"));
    if (System.getenv("TLS_ADDRESS") != null) {
      client.customEndpointAddress("https://" + System.getenv("TLS_ADDRESS"));
      trust(System.getenv("SSL_CERT_FILE"));
    }
    Duration work = Duration.ofMillis(Long.parseLong(args[1]));
    switch (args[2]) {
      case "--prefetch" -> consume(client, concurrency, work, Integer.parseInt(args[3]));
      case "--send" -> send(client, concurrency, Integer.parseInt(args[3]));
      case "--release-sessions" -> releaseSessions(client, concurrency);
      case "--atomic" -> forward(client.enableCrossEntityTransactions(), concurrency);
      default -> throw new IllegalArgumentException("unknown mode");
    }
    Thread.currentThread().join();
  }

  static void trust(String file) throws Exception {
    KeyStore roots = KeyStore.getInstance(KeyStore.getDefaultType());
    roots.load(null);
    try (InputStream pem = new FileInputStream(file)) {
      roots.setCertificateEntry(
          "broker", CertificateFactory.getInstance("X.509").generateCertificate(pem));
    }
    TrustManagerFactory trusted = TrustManagerFactory.getInstance("PKIX");
    trusted.init(roots);
    SSLContext context = SSLContext.getInstance("TLS");
    context.init(null, trusted.getTrustManagers(), null);
    SSLContext.setDefault(context);
  }

  static void report(ServiceBusErrorContext context) {
    context.getException().printStackTrace();
  }

  static void consume(
      ServiceBusClientBuilder client, int concurrency, Duration work, int prefetch) {
    client
        .processor()
        .queueName("bench")
        .maxConcurrentCalls(concurrency)
        .prefetchCount(prefetch)
        .processMessage(context -> LockSupport.parkNanos(work.toNanos()))
        .processError(Peer::report)
        .buildProcessorClient()
        .start();
  }

  static void send(ServiceBusClientBuilder client, int concurrency, int size) {
    ServiceBusSenderAsyncClient sender = client.sender().topicName("sink").buildAsyncClient();
    byte[] body = new byte[1024];
    Flux.range(0, Integer.MAX_VALUE)
        .map(count -> Stream.generate(() -> new ServiceBusMessage(body)).limit(size).toList())
        .flatMap(
            messages ->
                size == 1 ? sender.sendMessage(messages.get(0)) : sender.sendMessages(messages),
            concurrency)
        .subscribe(null, Throwable::printStackTrace);
  }

  /** A handler can't release its session, so the idle timeout is as short as still pays. */
  static void releaseSessions(ServiceBusClientBuilder client, int slots) {
    client
        .sessionProcessor()
        .queueName("bench")
        .maxConcurrentSessions(slots)
        .sessionIdleTimeout(Duration.ofMillis(120))
        .processMessage(context -> {})
        .processError(Peer::report)
        .buildProcessorClient()
        .start();
  }

  /** Its processor has no transactions. They are declared ahead, and their work leaves together. */
  static void forward(ServiceBusClientBuilder client, int concurrency) {
    ServiceBusReceiverAsyncClient receiver =
        client
            .receiver()
            .queueName("bench")
            .disableAutoComplete()
            .prefetchCount(concurrency)
            .buildAsyncClient();
    List<ServiceBusSenderAsyncClient> senders =
        List.of(
            client.sender().queueName("bench-0").buildAsyncClient(),
            client.sender().queueName("bench-1").buildAsyncClient());
    Flux<ServiceBusTransactionContext> declared =
        Flux.range(0, Integer.MAX_VALUE)
            .flatMap(count -> receiver.createTransaction(), concurrency);
    receiver
        .receiveMessages()
        .zipWith(declared, concurrency)
        .flatMap(pair -> forwardOne(receiver, senders, pair.getT1(), pair.getT2()), concurrency)
        .subscribe(null, Throwable::printStackTrace);
  }

  static Mono<Void> forwardOne(
      ServiceBusReceiverAsyncClient receiver,
      List<ServiceBusSenderAsyncClient> senders,
      ServiceBusReceivedMessage message,
      ServiceBusTransactionContext transaction) {
    return Flux.fromIterable(senders)
        .flatMap(
            sender -> sender.sendMessage(new ServiceBusMessage(message.getBody()), transaction))
        .mergeWith(
            receiver.complete(message, new CompleteOptions().setTransactionContext(transaction)))
        .then(receiver.commitTransaction(transaction));
  }
}
