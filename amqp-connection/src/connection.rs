//! One open connection.

use std::sync::Arc;
use std::time::Duration;

use fe2o3_amqp::connection::{ConnectionHandle, OpenError};
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp_types::definitions::Fields;
use servicebus_message::{Error, ErrorKind};
use tokio::sync::Mutex;
use uuid::Uuid;

use crate::dialer::Dialer;
use crate::frame::MAX_FRAME;
use crate::link::late;
use crate::request::RequestLink;
use crate::tap::{Tap, lost};
use crate::{Link, Live, Options, Slot};

/// Each link takes a channel, and fe2o3's default allows only 256. This is what Service Bus allows.
const CHANNEL_MAX: u16 = 4999;

/// What the tasks that drive links need of their connection.
pub(crate) struct Wire {
    pub(crate) tap: Arc<Tap>,
    pub(crate) engine: Mutex<ConnectionHandle<()>>,
    pub(crate) try_timeout: Duration,
}

/// How much sooner than us the broker is asked to give up, so that its answer arrives in time.
pub(crate) fn margin(try_timeout: Duration) -> Duration {
    (try_timeout / 2).min(Duration::from_secs(5))
}

/// It closes when it is dropped.
pub(crate) struct Connection {
    pub(crate) wire: Arc<Wire>,
    /// Service Bus allows one pair of `$cbs` links on a connection.
    cbs: Slot<RequestLink>,
}

impl Connection {
    pub(crate) async fn open(
        dialer: &Dialer,
        hostname: &str,
        sasl: SaslProfile,
        options: &Options,
    ) -> Result<Self, Error> {
        let opening = async {
            let (tap, pipe) = Tap::start(dialer.dial().await?, options.idle_timeout);
            let engine = fe2o3_amqp::Connection::builder()
                .container_id(Uuid::new_v4().to_string())
                .hostname(hostname)
                .sasl_hostname(hostname)
                .sasl_profile(sasl)
                .max_frame_size(MAX_FRAME as u32)
                .channel_max(CHANNEL_MAX)
                .properties(identification())
                .open_with_stream(pipe);
            let opened = engine.await.map_err(|fault| match fault {
                OpenError::NotImplemented(_) | OpenError::ProtocolHeaderMismatch(_) => {
                    let text =
                        format!("it does not offer AMQP 1.0 with our SASL mechanism: {fault}");
                    Error::new(ErrorKind::Connection, text).lasting()
                }
                _ => tap.kill(lost(fault)),
            });
            let engine = opened.map_err(|cause| dialer.failed(cause))?;
            let wire = Arc::new(Wire {
                tap,
                engine: Mutex::new(engine),
                try_timeout: options.try_timeout,
            });
            Ok(Self { wire, cbs: Slot::default() })
        };
        let opened = tokio::time::timeout(options.try_timeout, opening).await;
        opened.unwrap_or_else(|_| Err(dialer.failed(late("answer", options.try_timeout))))
    }

    pub(crate) async fn cbs(&self) -> Result<Arc<RequestLink>, Error> {
        let wire = self.wire.clone();
        let open = || async move {
            let deadline = wire.try_timeout;
            let plan = RequestLink::plan("$cbs".into(), deadline - margin(deadline));
            Ok(RequestLink::new(Link::attach(&wire, plan).await?, deadline))
        };
        self.cbs.get(open).await
    }
}

impl Live for Connection {
    fn is_live(&self) -> bool {
        self.wire.tap.is_open()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.wire.tap.close();
    }
}

fn identification() -> Fields {
    let properties = [
        ("product", "servicebus-processor"),
        ("version", env!("CARGO_PKG_VERSION")),
        ("platform", std::env::consts::OS),
        ("framework", "rust"),
    ];
    properties.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}
