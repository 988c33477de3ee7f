//! What a plain AMQP broker is told of a queue.

use servicebus_amqp_connection::LinkKind;
use servicebus_message::Value;

use crate::peer::*;

#[tokio::test]
async fn rabbitmq_gets_its_own_form_and_any_other_the_bare_name_as_a_queue() {
    let queue = || Value::Array(vec![Value::Symbol("queue".into())]);
    let cases = [
        (Some("RabbitMQ"), "/queues/orders", NULL),
        (Some("apache-activemq-artemis"), "orders", queue()),
        (None, "orders", queue()),
    ];
    for (product, address, capabilities) in cases {
        let mut stage = Stage::new().await;
        stage.product = product;
        let mut peer = stage.connect().await;
        let attach = tokio::select! {
            _ = stage.node.attach(LinkKind::Sender) => unreachable!(),
            attach = async { peer.begin().await; peer.expect(ATTACH).await } => attach,
        };
        let Value::Described(_, target) = attach.field(6) else { panic!("it has no target") };
        let target = target.as_slice().unwrap();
        assert_eq!(target[0], address.into());
        assert_eq!(target.get(6).cloned().unwrap_or_default(), capabilities);
    }
}
