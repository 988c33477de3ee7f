//! Keys, tokens and the rights that they give.

use std::collections::HashMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::percent_decode_str;
pub(crate) use servicebus_message::description::Rights;
use sha2::Sha256;

use crate::clock::{END_OF_TIME, Millis};
use crate::condition::{Condition, Refusal};
use crate::entities::address::{covers, key_of, path_of};

const MAX_TOKENS: usize = 10_000;
const SIGNATURE_PREFIX: &str = "SharedAccessSignature ";

/// The secrets that the broker accepts.
#[derive(Clone, Default)]
pub(crate) struct Credentials {
    /// Each key's text and rights, by name.
    pub keys: HashMap<String, (String, Rights)>,
    /// Each bearer token's expiry.
    pub bearer_tokens: HashMap<String, Millis>,
}

#[derive(Clone, Copy)]
pub(crate) struct Grant {
    rights: Rights,
    expiry: Millis,
}

fn unauthorized(text: impl Into<String>) -> Refusal {
    Condition::Unauthorized.because(text)
}

impl Credentials {
    /// Checks a SASL PLAIN response: a key's name and its text.
    pub fn check_plain(&self, response: &[u8]) -> Option<Grant> {
        let mut parts = str::from_utf8(response).ok()?.splitn(3, '\0').skip(1);
        let (key, rights) = self.keys.get(parts.next()?)?;
        (key == parts.next()?).then_some(Grant { rights: *rights, expiry: Millis::MAX })
    }

    /// Checks a token that is put for the entity with the key `audience`.
    pub fn check_token(
        &self,
        kind: &str,
        token: &str,
        audience: &str,
        now: Millis,
    ) -> Result<Grant, Refusal> {
        let grant = match kind {
            "servicebus.windows.net:sastoken" => self.check_signature(token, audience)?,
            // Python calls its shared access signatures JWTs.
            "jwt" if token.starts_with(SIGNATURE_PREFIX) => {
                self.check_signature(token, audience)?
            }
            "jwt" => Grant {
                rights: Rights::Manage,
                expiry: *(self.bearer_tokens.get(token))
                    .ok_or_else(|| unauthorized("InvalidIssuer: the bearer token is unknown."))?,
            },
            _ => {
                let text = "The token type has to be servicebus.windows.net:sastoken or jwt.";
                return Err(Condition::ArgumentError.because(text));
            }
        };
        match grant.expiry > now {
            true => Ok(grant),
            false => Err(unauthorized("ExpiredToken: the token has expired.")),
        }
    }

    fn check_signature(&self, token: &str, audience: &str) -> Result<Grant, Refusal> {
        let malformed = || unauthorized("MalformedToken: expected sr, sig, se and skn.");
        let invalid = || unauthorized("InvalidSignature: the token has an invalid signature.");
        let pairs = token.strip_prefix(SIGNATURE_PREFIX).ok_or_else(malformed)?;
        let field = |name: &str| {
            let mut pairs = pairs.split('&').filter_map(|pair| pair.split_once('='));
            let value = pairs.find_map(|(key, value)| (key == name).then_some(value));
            value.ok_or_else(malformed)
        };
        let decoded =
            |name: &str| field(name).map(|text| percent_decode_str(text).decode_utf8_lossy());
        let seconds: u64 = field("se")?.parse().map_err(|_| malformed())?;
        let signature = STANDARD.decode(&*decoded("sig")?).map_err(|_| invalid())?;
        let (key, rights) = self.keys.get(&*decoded("skn")?).ok_or_else(invalid)?;

        let mut mac = Hmac::<Sha256>::new_from_slice(key.as_bytes()).map_err(|_| invalid())?;
        mac.update(format!("{}\n{}", field("sr")?, field("se")?).as_bytes());
        mac.verify_slice(&signature).map_err(|_| invalid())?;

        if !covers(&scope_of(&decoded("sr")?), audience) {
            let text = format!("InvalidAudience: the token does not cover '{audience}'.");
            return Err(unauthorized(text));
        }
        Ok(Grant {
            rights: *rights,
            expiry: seconds.min(END_OF_TIME as u64 / 1000) as Millis * 1000,
        })
    }
}

/// The key of the path in a resource URI, which may lack its scheme.
fn scope_of(resource: &str) -> String {
    match resource.contains("://") {
        true => key_of(&path_of(resource)),
        false => key_of(&path_of(&format!("sb://{resource}"))),
    }
}

/// What one connection has been granted, by audience.
#[derive(Default)]
pub(super) struct Grants(HashMap<String, Grant>);

impl Grants {
    pub fn add(&mut self, audience: String, grant: Grant) -> Result<(), Refusal> {
        if self.0.len() >= MAX_TOKENS && !self.0.contains_key(&audience) {
            let text = format!("A connection may hold at most {MAX_TOKENS} tokens.");
            return Err(Condition::ResourceLimitExceeded.because(text));
        }
        self.0.insert(audience, grant);
        Ok(())
    }

    /// Checks for a grant on `path` or above it, with the right `needed` or with any.
    pub fn check(&self, path: &str, needed: Option<Rights>) -> Result<(), Refusal> {
        let key = key_of(path);
        let ends = key.match_indices('/').map(|(at, _)| at);
        let mut grants = (ends.chain([0, key.len()])).filter_map(|end| self.0.get(&key[..end]));
        if grants.any(|grant| needed.is_none_or(|needed| grant.rights.allows(needed))) {
            return Ok(());
        }
        let claim = needed.map_or("Send or Listen".to_owned(), |right| format!("{right:?}"));
        Err(unauthorized(format!(
            "Unauthorized access. A current token with the '{claim}' claim is required for '{path}'."
        )))
    }

    pub fn next_expiry(&self) -> Option<Millis> {
        self.0.values().map(|grant| grant.expiry).min()
    }

    /// Forgets the grants that have expired, and tells whether there were any.
    pub fn expire(&mut self, now: Millis) -> bool {
        let before = self.0.len();
        self.0.retain(|_, grant| grant.expiry > now);
        self.0.len() < before
    }
}
