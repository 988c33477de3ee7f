//! Tokens from Microsoft Entra ID, by the one credential that the user named.

mod https;

use std::env;
use std::error::Error as StdError;
use std::iter::successors;
use std::sync::Arc;

use async_trait::async_trait;
use azure_core::credentials::TokenCredential;
use azure_core::error::ErrorKind as AzureErrorKind;
use azure_identity::{
    AzureCliCredential, AzureCliCredentialOptions, ClientSecretCredential,
    ClientSecretCredentialOptions, ManagedIdentityCredential, ManagedIdentityCredentialOptions,
    UserAssignedId, WorkloadIdentityCredential, WorkloadIdentityCredentialOptions,
};
use clap::ValueEnum;
use servicebus_processor::{AccessToken, BoxError, Error, ErrorKind, TokenProvider};

use https::TokenRoute;

const TENANT: &str = "AZURE_TENANT_ID";
const CLIENT: &str = "AZURE_CLIENT_ID";

#[derive(Clone, Copy, ValueEnum)]
pub enum Auth {
    /// Whoever ran `az login`, in AZURE_TENANT_ID if that is set
    AzureCli,
    /// A Kubernetes pod's, from AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_FEDERATED_TOKEN_FILE
    WorkloadIdentity,
    /// The Azure host's own, or the user-assigned one in AZURE_CLIENT_ID
    ManagedIdentity,
    /// An application's, from AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET
    ClientSecret,
}

impl Auth {
    fn credential(self) -> Result<Arc<dyn TokenCredential>, BoxError> {
        Ok(match self {
            Self::AzureCli => {
                let tenant_id = variable(TENANT).ok();
                let options = AzureCliCredentialOptions { tenant_id, ..Default::default() };
                AzureCliCredential::new(Some(options))?
            }
            Self::WorkloadIdentity => {
                let mut options = WorkloadIdentityCredentialOptions {
                    tenant_id: Some(variable(TENANT)?),
                    client_id: Some(variable(CLIENT)?),
                    token_file_path: Some(variable("AZURE_FEDERATED_TOKEN_FILE")?.into()),
                    ..Default::default()
                };
                options.credential_options.client_options =
                    https::options(TokenRoute::ThroughProxy)?;
                WorkloadIdentityCredential::new(Some(options))?
            }
            Self::ManagedIdentity => {
                ManagedIdentityCredential::new(Some(ManagedIdentityCredentialOptions {
                    user_assigned_id: variable(CLIENT).ok().map(UserAssignedId::ClientId),
                    client_options: https::options(TokenRoute::Direct)?,
                }))?
            }
            Self::ClientSecret => {
                let (tenant, client) = (variable(TENANT)?, variable(CLIENT)?);
                let secret = variable("AZURE_CLIENT_SECRET")?.into();
                let client_options = https::options(TokenRoute::ThroughProxy)?;
                let options = ClientSecretCredentialOptions { client_options };
                ClientSecretCredential::new(&tenant, client, secret, Some(options))?
            }
        })
    }

    /// Says on one line what failed, down to the first cause.
    fn failure(self, error: &(dyn StdError + 'static)) -> String {
        let name = self.to_possible_value().expect("no variant is hidden");
        let mut text = error.to_string();
        if let Some(first) = causes(error).skip(1).last().map(ToString::to_string) {
            // Some errors repeat their cause, and others leave it out.
            if !text.contains(first.trim()) {
                text = format!("{first}: {text}");
            }
        }
        let words: Vec<_> = text.split_whitespace().collect();
        format!("cannot sign in with --auth {}: {}", name.get_name(), words.join(" "))
    }
}

/// A file of variables that was saved on Windows leaves a carriage return on each.
fn variable(name: &str) -> Result<String, String> {
    let value = env::var(name).ok().map(|value| value.trim().to_owned());
    value.filter(|value| !value.is_empty()).ok_or_else(|| format!("{name} is not set"))
}

pub struct SignIn {
    auth: Auth,
    credential: Arc<dyn TokenCredential>,
}

impl SignIn {
    /// Checks what the credential needs, and asks for no token yet.
    pub fn new(auth: Auth) -> Result<Self, String> {
        let credential = auth.credential().map_err(|error| auth.failure(&*error))?;
        Ok(Self { auth, credential })
    }
}

#[async_trait]
impl TokenProvider for SignIn {
    async fn token(&self, scope: &str) -> Result<AccessToken, BoxError> {
        match self.credential.get_token(&[scope], None).await {
            Ok(token) => Ok(AccessToken::new(token.token.secret(), token.expires_on.into())),
            Err(error) if may_pass(&error) => Err(self.auth.failure(&error).into()),
            Err(error) => {
                Err(Error::new(ErrorKind::InvalidConfiguration, self.auth.failure(&error)).into())
            }
        }
    }
}

/// Asking again mends neither a wrong secret nor a missing `az login`.
fn may_pass(error: &azure_core::Error) -> bool {
    let mut errors = causes(error).filter_map(|cause| cause.downcast_ref::<azure_core::Error>());
    errors.any(|error| matches!(error.kind(), AzureErrorKind::Connection | AzureErrorKind::Io))
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    successors(Some(error), |&error| error.source())
}
