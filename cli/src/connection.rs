//! The options that name a namespace, and say how to sign in to it.

use std::env;
use std::time::Duration;

use clap::Args;
use servicebus_processor::{BoxError, ServiceBusClient, Transport};

use crate::sign_in::{Auth, SignIn};
use crate::target::duration;

const SHORTEST_TRY: Duration = Duration::from_millis(10);
const LONGEST_TRY: Duration = Duration::from_secs(24 * 3600);

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionArgs {
    /// The namespace's connection string. Other users can see an argument, so prefer the variable
    /// [env: SERVICEBUS_CONNECTION_STRING]
    // Not read by clap, for which the variable would clash with --namespace.
    #[arg(long, value_name = "TEXT")]
    connection_string: Option<String>,

    /// The namespace's host, such as contoso.servicebus.windows.net. It needs --auth
    #[arg(long, value_name = "HOST", conflicts_with = "connection_string")]
    namespace: Option<String>,

    /// Sign in with Entra ID, by exactly this credential, in place of any key
    #[arg(long, value_name = "HOW", env = "SERVICEBUS_AUTH")]
    auth: Option<Auth>,

    /// Carry AMQP over WebSockets, for networks that allow only port 443
    #[arg(long)]
    websockets: bool,

    /// An HTTP proxy for WebSockets and the administration API, as http://[user:password@]host:port
    #[arg(long, value_name = "URL", env = "SERVICEBUS_PROXY", hide_env_values = true)]
    proxy: Option<String>,

    /// How long to wait for each answer of the broker
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = duration)]
    try_timeout: Duration,
}

impl ConnectionArgs {
    /// It has not touched the network yet.
    pub fn client(&self) -> Result<ServiceBusClient, BoxError> {
        if !(SHORTEST_TRY..=LONGEST_TRY).contains(&self.try_timeout) {
            return Err("--try-timeout must be from 10ms to 1 day".into());
        }
        let builder = ServiceBusClient::builder().try_timeout(self.try_timeout);
        let mut builder = match &self.namespace {
            Some(host) => builder.namespace(self.checked_host(host)?),
            None => builder.connection_string(&self.connection_string()?),
        };
        if let Some(auth) = self.auth {
            builder = builder.token_provider(SignIn::new(auth)?);
        }
        if self.websockets {
            builder = builder.transport(Transport::WebSockets);
        }
        if let Some(url) = self.proxy.as_deref().filter(|url| !url.is_empty()) {
            builder = builder.proxy(url);
        }
        Ok(builder.build()?)
    }

    fn checked_host<'a>(&self, host: &'a str) -> Result<&'a str, &'static str> {
        if self.auth.is_none() {
            Err("--namespace needs a way to sign in: add --auth, such as --auth azure-cli")
        } else if !host.contains(['.', ':']) && host != "localhost" {
            Err("--namespace takes the whole host, such as contoso.servicebus.windows.net")
        } else {
            Ok(host)
        }
    }

    fn connection_string(&self) -> Result<String, &'static str> {
        let variable = || env::var("SERVICEBUS_CONNECTION_STRING").ok();
        let text = self.connection_string.clone().or_else(variable);
        text.filter(|text| !text.trim().is_empty()).ok_or(
            "set SERVICEBUS_CONNECTION_STRING, or give --connection-string, \
             or --namespace and --auth",
        )
    }
}
