//! The certificate that `servicebus broker` makes for itself.

use std::net::IpAddr;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};

const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
/// Apple's systems refuse a server certificate that is valid for more than 825 days.
const VALID_DAYS: i64 = 800;

/// A server's certificate and key, and the authority that signed it, all in PEM form.
///
/// The authority's own key is dropped, so trusting it trusts this one server and nothing else.
pub struct Certificate {
    pub authority: String,
    pub server: String,
    pub key: String,
}

impl Certificate {
    /// Covers the loopback names, and `address` if it is that of one interface.
    pub fn generate(address: IpAddr) -> Result<Self, rcgen::Error> {
        // Clients look an authority up by name, and may trust those of several brokers.
        let name = format!("servicebus broker {}", Timestamp::now());
        let mut authority = parameters(&name, Vec::new())?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let mut hosts = LOOPBACK.map(str::to_owned).to_vec();
        if !address.is_unspecified() && !hosts.contains(&address.to_string()) {
            hosts.push(address.to_string());
        }
        let mut server = parameters("localhost", hosts)?;
        server.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 insists on it.
        server.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let server = server.signed_by(&key, &authority)?;
        Ok(Self { authority: authority.pem(), server: server.pem(), key: key.serialize_pem() })
    }
}

fn parameters(name: &str, hosts: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let in_days = |days: i64| {
        let date =
            TimeZone::UTC.to_datetime(Timestamp::now() + SignedDuration::from_hours(24 * days));
        rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
    };
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = in_days(-1);
    parameters.not_after = in_days(VALID_DAYS);
    Ok(parameters)
}
