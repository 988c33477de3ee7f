//! A connection's authorization for one entity, kept fresh.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use servicebus_message::{Error, ErrorKind};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::credential::{Credential, Token};
use crate::connection::Connection;
use crate::errors::caused_by;
use crate::request;
use crate::slot::Live;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

/// The source of tokens for one entity.
#[derive(Clone)]
pub(crate) struct Issuer {
    pub(crate) credential: Credential,
    pub(crate) audience: String,
    pub(crate) lifetime: Duration,
}

impl Issuer {
    pub(crate) async fn token(&self) -> Result<Option<Token>, Error> {
        self.credential.token(&self.audience, self.lifetime).await
    }

    async fn put(&self, token: &Token, connection: &Connection) -> Result<(), Error> {
        let properties = vec![
            ("operation", "put-token".into()),
            ("type", token.kind.into()),
            ("name", self.audience.as_str().into()),
        ];
        let cbs = connection.cbs().await?;
        let Err(error) = request::call(&cbs, properties, token.text.reveal().into(), None).await
        else {
            return Ok(());
        };
        Err(match error.kind() {
            // What the caller came to do has not been sent, so its outcome is not in doubt.
            ErrorKind::OutcomeUnknown => {
                caused_by(error, ErrorKind::Connection, "the broker did not confirm the token")
            }
            ErrorKind::Unauthorized => {
                self.credential.refused(token);
                error
            }
            _ => error,
        })
    }

    /// Puts a token that outlasts `current`. A provider with a cache of its own may have none yet.
    async fn renew(
        &self,
        current: &Token,
        connection: &Connection,
    ) -> Result<Option<Token>, Error> {
        let newer = self.token().await?.filter(|token| token.text != current.text);
        if let Some(token) = &newer {
            self.put(token, connection).await?;
        }
        Ok(newer)
    }

    async fn keep_fresh(&self, mut token: Token, connection: &Connection) {
        while let Some(remaining) = token.renew_within {
            // Half, so that a broker whose clock is minutes ahead still sees the next token in time.
            sleep((remaining / 2).max(FIRST_PAUSE)).await;
            let mut pauses = ExponentialBuilder::new()
                .with_min_delay(FIRST_PAUSE)
                .with_max_delay(LONGEST_PAUSE)
                .with_jitter()
                .without_max_times()
                .build();
            token = loop {
                match self.renew(&token, connection).await {
                    Ok(Some(newer)) => break newer,
                    Ok(None) => {}
                    Err(error) => {
                        tracing::warn!(audience = self.audience, %error, "can't refresh the token");
                    }
                }
                sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
            };
        }
    }
}

/// Tokens are refreshed until this is dropped or the connection ends.
pub(crate) struct Grant {
    pub(crate) connection: Arc<Connection>,
    _refresher: Option<AbortOnDropHandle<()>>,
}

impl Grant {
    pub(crate) async fn obtain(
        issuer: Issuer,
        token: Option<Token>,
        connection: Arc<Connection>,
    ) -> Result<Self, Error> {
        let Some(token) = token else {
            return Ok(Self { connection, _refresher: None });
        };
        issuer.put(&token, &connection).await?;
        let kept = connection.clone();
        let refresher = tokio::spawn(async move {
            tokio::select! {
                biased;
                () = kept.engine.stopped.cancelled() => {}
                () = issuer.keep_fresh(token, &kept) => {}
            }
        });
        let _refresher = Some(AbortOnDropHandle::new(refresher));
        Ok(Self { connection, _refresher })
    }
}

impl Live for Grant {
    fn is_live(&self) -> bool {
        self.connection.is_live()
    }
}
