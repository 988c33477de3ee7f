//! The health of the services that the user named. The page can't name another.

use std::error::Error;
use std::iter::successors;
use std::time::Duration;

use futures::future::join_all;
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use serde::{Deserialize, Serialize};
use servicebus_processor::BoxError;
use tokio_rustls::rustls::crypto::ring;

const PATIENCE: Duration = Duration::from_secs(3);
const MAX_ANSWER_BYTES: usize = 1 << 20;

pub struct Consumers {
    client: Client,
    urls: Vec<Url>,
}

#[derive(Serialize)]
pub struct Consumer {
    url: String,
    health: Option<HostHealth>,
    fault: Option<String>,
}

/// Only these members are passed on, so a wrong URL shows nothing of what it serves.
#[derive(Deserialize, Serialize)]
struct HostHealth {
    live: bool,
    ready: bool,
    working: Option<bool>,
    processors: Vec<Processor>,
    #[serde(default)]
    relays: Vec<Processor>,
}

/// All but the entity are optional, since a service may be of another release, and a relay has few.
#[derive(Deserialize, Serialize)]
struct Processor {
    entity: String,
    state: Option<String>,
    cause: Option<Cause>,
    stalled: Option<Cause>,
    stuck: Option<bool>,
    concurrency: Option<u64>,
    in_handlers: Option<u64>,
    parked: Option<u64>,
    parking_full: Option<bool>,
    completed: Option<u64>,
    failed: Option<u64>,
    dead_lettered: Option<u64>,
    oldest_handler_seconds: Option<f64>,
    oldest_row_seconds: Option<f64>,
    oldest_parked: Option<Parked>,
}

#[derive(Deserialize, Serialize)]
struct Parked {
    age_seconds: f64,
    last_error: Cause,
}

#[derive(Deserialize, Serialize)]
struct Cause {
    text: String,
}

impl Consumers {
    pub fn new(urls: Vec<Url>) -> Result<Self, BoxError> {
        // rustls frowns on ring for having no post-quantum key exchange, but ring builds anywhere.
        #[allow(deprecated)]
        let _ = ring::default_provider().install_default();
        // A redirect would let a service choose whom the console calls.
        let mut builder = Client::builder().no_proxy().redirect(Policy::none()).timeout(PATIENCE);
        if urls.iter().all(|url| url.scheme() == "http") {
            // A system without root certificates would otherwise refuse to make the client.
            builder = builder.tls_certs_only([]);
        }
        let client = builder.build().map_err(|error| root_cause(&error))?;
        Ok(Self { client, urls })
    }

    pub async fn ask_all(&self) -> Vec<Consumer> {
        join_all(self.urls.iter().map(|url| async move {
            let answer = self.ask(url).await;
            // A password or a query may be a secret.
            let url = format!("{}{}", url.origin().ascii_serialization(), url.path());
            Consumer { url, fault: answer.as_ref().err().cloned(), health: answer.ok() }
        }))
        .await
    }

    /// Any status will do, since a host that is not ready answers 503 with its health.
    async fn ask(&self, url: &Url) -> Result<HostHealth, String> {
        let failed = |error: reqwest::Error| root_cause(&error.without_url());
        let mut answer = self.client.get(url.clone()).send().await.map_err(failed)?;
        let mut body = Vec::new();
        while let Some(chunk) = answer.chunk().await.map_err(failed)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err("its answer is larger than 1 MiB".into());
            }
        }
        serde_json::from_slice(&body).map_err(|_| {
            format!("it answered {}, and not with the JSON of a host's health", answer.status())
        })
    }
}

fn root_cause(error: &reqwest::Error) -> String {
    let error: &dyn Error = error;
    successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
