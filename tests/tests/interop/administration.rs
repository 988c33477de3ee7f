//! An SDK's administration client, on the connection string that its messaging client uses.

use std::time::Duration;

use servicebus_broker::{Broker, Queue, Rule, Subscription, Tier, Topic};
use servicebus_processor::ServiceBusClient;

use crate::driver::{Sdk, finish};

/// More than fit on one page of a list.
const SPARE_QUEUES: usize = 120;

/// For an SDK that insists on TLS, the variable by which it is told to trust a certificate.
fn trust_variable(sdk: Sdk) -> Option<&'static str> {
    match sdk {
        Sdk::Python => Some("REQUESTS_CA_BUNDLE"),
        Sdk::JavaScript => Some("NODE_EXTRA_CA_CERTS"),
        Sdk::Go => Some("SSL_CERT_FILE"),
        Sdk::Java | Sdk::DotNet => None,
    }
}

pub async fn administers_entities_and_reads_their_counts(sdk: Sdk) {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let certificate = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&certificate, made.cert.pem()).unwrap();
    let builder = Broker::builder()
        .optional_tls(made.cert.pem(), made.signing_key.serialize_pem())
        .tier(Tier::Standard)
        .queue("obsolete");
    let spares = (0..SPARE_QUEUES).map(|number| Queue::new(format!("spare-{number}")));
    let broker = spares.fold(builder, |builder, queue| builder.queue(queue)).start().await.unwrap();

    let mut driver = sdk.command("administer", &broker);
    driver.envs(trust_variable(sdk).map(|name| (name, certificate.path())));
    finish(driver.spawn().unwrap()).await;

    assert!(broker.entity("obsolete").is_err());
    let sport = broker.entity("news/Subscriptions/sport").unwrap().messages();
    assert_eq!(Vec::from_iter(sport.iter().map(|message| message.subject())), [Some("sport")]);

    // Our client finds nothing to change in what the SDK has made.
    let admin =
        ServiceBusClient::from_connection_string(broker.connection_string()).unwrap().admin();
    let invoices = Queue::new("invoices").lock_duration(Duration::from_secs(30));
    let changes = admin.plan(invoices.max_delivery_count(7)).await.unwrap();
    assert!(changes.is_empty(), "{changes:?}");
    let rule = Rule::sql("only-sport", "sys.Label = @section").parameter("@section", "sport");
    let news = Topic::new("news").subscription(Subscription::new("sport").rule(rule));
    let changes = admin.plan(news).await.unwrap();
    assert!(changes.is_empty(), "{changes:?}");
}
