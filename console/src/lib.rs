//! The web page of the `servicebus` command.
//!
//! This is an inner crate, and a thin face of `servicebus-operations`. It listens on loopback only,
//! answers only a page that holds the token of this run, and has all of that page within it.

mod assets;
mod body;
mod causes;
mod change;
mod consumers;
mod counts;
mod description;
mod fault;
mod guard;
mod jobs;
mod message;
mod peeker;
mod search;
mod sessions;
mod shell;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
pub use reqwest::Url;
use serde::Deserialize;
use serde_json::{Value, json};
use servicebus_processor::{BoxError, Entity, Error, ServiceBusClient};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::guard::Token;

/// Room for the largest body that can be edited, however much of it JSON has to escape.
const MAX_REQUEST_BYTES: usize = 8 * body::MAX_SHOWN;

/// How a console is to run. By default it takes a free port, and changes nothing.
#[derive(Default)]
pub struct Options {
    /// The port to listen on, or 0 for a free one.
    pub port: u16,
    /// Whether the page may replay, move, purge and send.
    pub allow_changes: bool,
    /// Where services serve the health of their hosts.
    pub health: Vec<Url>,
}

/// A console that has its port.
pub struct Console {
    listener: TcpListener,
    address: SocketAddr,
    token: Token,
    app: App,
}

type App = Arc<Parts>;

struct Parts {
    client: ServiceBusClient,
    peeker: peeker::Peeker,
    counts: counts::Counts,
    scans: causes::Scans,
    jobs: jobs::Jobs,
    consumers: consumers::Consumers,
}

impl Console {
    /// Takes the port. `log` is told when each change begins and how it ends.
    pub async fn bind(
        client: ServiceBusClient,
        options: Options,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<Self, BoxError> {
        let Options { port, allow_changes, health } = options;
        let listener = (TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await)
            .map_err(|error| format!("cannot listen on port {port}: {error}"))?;
        let app = Arc::new(Parts {
            peeker: peeker::Peeker::new(client.clone()),
            counts: counts::Counts::default(),
            scans: causes::Scans::default(),
            jobs: jobs::Jobs::new(allow_changes, Box::new(log)),
            consumers: consumers::Consumers::new(health)?,
            client,
        });
        Ok(Self { address: listener.local_addr()?, listener, token: Token::new()?, app })
    }

    /// The address to open. The token is in its fragment, which a browser sends nowhere.
    pub fn url(&self) -> String {
        format!("http://{}/#token={}", self.address, self.token.as_str())
    }

    /// Serves until `stop` is cancelled, and then lets each job finish the messages in its hands.
    ///
    /// It gives the number of jobs that this cut short.
    pub async fn serve(self, stop: &CancellationToken) -> usize {
        let api = api().layer(middleware::from_fn_with_state(self.token, guard::own_page_only));
        let routes = assets::routes().nest("/api", api.with_state(Arc::clone(&self.app)));
        let routes = routes.layer(middleware::from_fn(guard::local_only));
        // It outlasts a failure to accept, and so never ends by itself.
        stop.run_until_cancelled(axum::serve(self.listener, routes).into_future()).await;
        self.app.jobs.stop_all().await
    }
}

fn api() -> Router<App> {
    let consumers = async |State(app): State<App>| Json(app.consumers.ask_all().await);
    Router::new()
        .route("/about", get(about))
        .route("/overview", get(counts::overview))
        .route("/destinations", get(counts::destinations))
        .route("/entity", get(description::get))
        .route("/peek", post(search::step))
        .route("/causes", post(causes::step))
        .route("/message", get(message::detail))
        .route("/draft", get(message::draft))
        .route("/download", get(message::download))
        .route("/sessions", get(sessions::list))
        .route("/session-state", post(sessions::state))
        .route("/consumers", get(consumers))
        .route("/jobs", get(jobs::list).post(jobs::begin))
        .route("/jobs/{id}", get(jobs::get))
        .route("/jobs/{id}/{step}", post(jobs::step))
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
}

async fn about(State(app): State<App>) -> Json<Value> {
    Json(json!({ "namespace": app.client.namespace(), "allow_changes": app.jobs.are_allowed() }))
}

/// An entity as the page names it: by its path.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct EntityPath(Entity);

impl TryFrom<String> for EntityPath {
    type Error = Error;

    fn try_from(path: String) -> Result<Self, Error> {
        let entity = Entity::from(path);
        entity.validate()?;
        Ok(Self(entity))
    }
}

fn cut(text: &str, most_chars: usize) -> String {
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
