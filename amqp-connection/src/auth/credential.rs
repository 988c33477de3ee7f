//! Who the client is, and the tokens that prove it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use fe2o3_amqp::sasl_profile::SaslProfile;
use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use servicebus_message::{Error, clock};
use sha2::Sha256;

use super::provider::TokenCache;

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(String);

impl Secret {
    pub(crate) fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub(crate) fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Credential {
    Key { name: String, key: Secret },
    Signature(Secret),
    Provider(Arc<TokenCache>),
    Password { user: String, password: Secret },
    Anonymous,
}

pub(crate) struct Token {
    pub(crate) kind: &'static str,
    pub(crate) text: Secret,
    /// How long it lasts from now, if a newer one can be had.
    pub(crate) renew_within: Option<Duration>,
}

const SAS: &str = "servicebus.windows.net:sastoken";

impl Credential {
    pub(crate) fn sasl_profile(&self) -> SaslProfile {
        match self {
            Self::Password { user, password } => SaslProfile::Plain {
                username: user.clone(),
                password: password.reveal().to_owned(),
            },
            _ => SaslProfile::Anonymous,
        }
    }

    /// A token for `audience`, or none where SASL has already said who we are.
    pub(crate) async fn token(
        &self,
        audience: &str,
        lifetime: Duration,
    ) -> Result<Option<Token>, Error> {
        let (kind, text, renew_within) = match self {
            Self::Key { name, key } => {
                let now = clock::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                let expiry = (now + lifetime).as_secs() + 1;
                (SAS, sign(audience, name, key, expiry), Some(lifetime))
            }
            Self::Signature(signature) => (SAS, signature.clone(), None),
            Self::Provider(cache) => {
                let (text, remaining) = cache.token().await?;
                let is_sas = text.reveal().starts_with("SharedAccessSignature ");
                (if is_sas { SAS } else { "jwt" }, text, Some(remaining))
            }
            Self::Password { .. } | Self::Anonymous => return Ok(None),
        };
        Ok(Some(Token { kind, text, renew_within }))
    }

    /// Makes sure that a token which the broker refused is not offered again from a cache.
    pub(crate) fn refused(&self, token: &Token) {
        if let Self::Provider(cache) = self {
            cache.forget(&token.text);
        }
    }
}

/// All but the characters that RFC 3986 leaves unreserved.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(crate) fn percent_encoded(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// The key looks like base64, but Service Bus signs with its text.
fn sign(audience: &str, key_name: &str, key: &Secret, expiry: u64) -> Secret {
    let resource = percent_encoded(audience);
    let mac = Hmac::<Sha256>::new_from_slice(key.reveal().as_bytes())
        .expect("HMAC takes a key of any length")
        .chain_update(format!("{resource}\n{expiry}"));
    let signature = percent_encoded(&BASE64_STANDARD.encode(mac.finalize().into_bytes()));
    let key_name = percent_encoded(key_name);
    Secret(format!(
        "SharedAccessSignature sr={resource}&sig={signature}&se={expiry}&skn={key_name}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signs_as_microsofts_python_sdk_does() {
        let audience = "sb://contoso.servicebus.windows.net/orders";
        let token = sign(audience, "send & listen", &Secret::new("c2VjcmV0"), 1_700_000_000);
        assert_eq!(
            token.reveal(),
            "SharedAccessSignature sr=sb%3A%2F%2Fcontoso.servicebus.windows.net%2Forders\
             &sig=WqKahrHKbLfNqB%2FExLHTo1P8YZJDlkTfNIqlDF0z0QI%3D&se=1700000000\
             &skn=send%20%26%20listen"
        );
    }
}
