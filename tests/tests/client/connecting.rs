//! Options, TLS and WebSockets.

use std::time::Duration;

use rcgen::{CertifiedKey, KeyPair};
use servicebus_broker::{Broker, BrokerBuilder};
use servicebus_processor::{ErrorKind, ServiceBusClient};

use crate::setting::{Setting, failure, next};

pub fn tls_broker(host: &str) -> (BrokerBuilder, String) {
    let CertifiedKey::<KeyPair> { cert, signing_key } =
        rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
    let broker = Broker::builder().queue("orders");
    (broker.tls(cert.pem(), signing_key.serialize_pem()), cert.pem())
}

/// A message of many frames, before and after a lost connection.
async fn works_and_recovers(setting: &Setting) {
    let large = "0123456789".repeat(20_000);
    for _ in 0..2 {
        setting.sender.send(large.as_str()).await.unwrap();
        let message = next(&setting.receiver).await;
        assert_eq!(message.text().unwrap(), large);
        setting.receiver.complete(&message).await.unwrap();
        setting.broker.cut_connections();
    }
    assert_eq!(setting.broker.traffic().connections, 2);
}

#[tokio::test]
async fn tls_works_with_a_trusted_certificate() {
    let (broker, certificate) = tls_broker("localhost");
    let setting = Setting::with(broker, |client| client.root_certificates(certificate)).await;
    works_and_recovers(&setting).await;
}

#[cfg(feature = "websockets")]
#[tokio::test]
async fn websockets_work_with_and_without_tls() {
    let (with_tls, certificate) = tls_broker("localhost");
    for broker in [with_tls, Broker::builder().queue("orders")] {
        let trusting =
            |client: servicebus_processor::ClientBuilder| client.root_certificates(&*certificate);
        works_and_recovers(&Setting::with(broker.websockets(), trusting).await).await;
    }
}

#[tokio::test]
async fn an_untrusted_certificate_or_one_for_another_host_is_refused_for_good() {
    let (untrusted, _) = tls_broker("localhost");
    let (for_another_host, trusted) = tls_broker("another.example");
    for broker in [untrusted, for_another_host] {
        let setting = Setting::with(broker, |client| client.root_certificates(&*trusted)).await;
        let error = setting.sender.send("secret").await.unwrap_err();
        assert!(!error.is_transient());
        assert!(error.to_string().contains("is not trusted"), "{error}");
        assert_eq!(setting.broker.traffic().tokens_accepted, 0);
    }
}

#[tokio::test]
async fn tls_is_never_given_up_for_a_broker_that_lacks_it() {
    let broker = Broker::builder().queue("orders").start().await.unwrap();
    let text = broker.connection_string().replace("UseDevelopmentEmulator=true", "");
    let (_, some_root) = tls_broker("localhost");
    let client = ServiceBusClient::builder().connection_string(&text).root_certificates(some_root);
    let sent = client.max_retries(0).build().unwrap().sender("orders").send("secret").await;
    assert!(failure(sent, ErrorKind::Connection).contains("`UseDevelopmentEmulator=true`"));
}

#[tokio::test]
async fn a_custom_endpoint_is_dialled_in_place_of_the_namespace() {
    let (broker, certificate) = tls_broker("localhost");
    let broker = broker.start().await.unwrap();
    let gateway = format!("localhost:{}", broker.address().port());
    let client = ServiceBusClient::builder()
        .connection_string(&broker.connection_string().replace(&gateway, "contoso.invalid"))
        .custom_endpoint(format!("https://{gateway}"))
        .root_certificates(certificate)
        .build()
        .unwrap();
    client.sender("orders").send("through").await.unwrap();
    assert_eq!(client.namespace(), "contoso.invalid");
}

#[test]
fn a_wrong_option_is_named() {
    let good = || ServiceBusClient::builder().connection_string("amqp://localhost");
    let cases = [
        (ServiceBusClient::builder(), "`connection_string`"),
        (ServiceBusClient::builder().namespace("localhost"), "`token_provider`"),
        (good().try_timeout(Duration::ZERO), "`try_timeout`"),
        (good().idle_timeout(Duration::MAX), "`idle_timeout`"),
        (good().token_lifetime(Duration::ZERO), "`token_lifetime`"),
        (good().retry_delay(Duration::MAX), "`retry_delay`"),
        (good().custom_endpoint("no host"), "`custom_endpoint`"),
        (good().root_certificates("roots.pem"), "`root_certificates`"),
    ];
    for (builder, option) in cases {
        let text = failure(builder.build(), ErrorKind::InvalidConfiguration);
        assert!(text.contains(option), "{text}");
    }
}

#[tokio::test]
async fn one_connection_opens_on_first_use_and_closes_with_the_last_user() {
    let setting = Setting::new().await;
    assert_eq!(setting.broker.traffic().connections, 0);
    let Setting { broker, client, sender, receiver, .. } = setting;
    drop(client);
    let (sent, _) = tokio::join!(sender.send("one"), next(&receiver));
    sent.unwrap();
    assert_eq!(broker.traffic().connections, 1);

    drop((sender, receiver));
    crate::setting::soon(broker.wait_until(|| broker.traffic().open_connections == 0)).await;
}

#[tokio::test]
async fn closing_the_client_ends_waiting_calls_and_fails_later_ones() {
    let setting = Setting::new().await;
    let closing = async {
        setting.until(|it| it.orders.ledger().credit == 1).await;
        setting.client.close().await;
    };
    let (received, ()) = tokio::join!(setting.receiver.receive(1, Duration::MAX), closing);
    failure(received, ErrorKind::Closed);
    failure(setting.sender.send("late").await, ErrorKind::Closed);
    setting.until(|it| it.broker.traffic().open_connections == 0).await;
}
