//! Microsoft Entra ID, through the credentials of the Azure SDK.

use std::sync::Arc;

use async_trait::async_trait;
use azure_core::credentials::TokenCredential;
use servicebus_amqp_connection::{AccessToken, TokenProvider};
use servicebus_message::BoxError;

use super::ClientBuilder;

impl ClientBuilder {
    /// Takes tokens from any credential of the Azure SDK, such as those of `azure_identity`.
    ///
    /// It needs the `entra` feature.
    pub fn token_credential(self, credential: Arc<dyn TokenCredential>) -> Self {
        self.token_provider(Entra(credential))
    }
}

struct Entra(Arc<dyn TokenCredential>);

#[async_trait]
impl TokenProvider for Entra {
    async fn token(&self, scope: &str) -> Result<AccessToken, BoxError> {
        let token = self.0.get_token(&[scope], None).await?;
        Ok(AccessToken::new(token.token.secret(), token.expires_on.into()))
    }
}
