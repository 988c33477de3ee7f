//! Entra ID, with a script for `az` and a token server on loopback.
//!
//! Managed identity is not run: it would call the host's metadata address.

use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use servicebus_broker::{Broker, EntityHandle};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::harness::{Servicebus, bodies, servicebus};

const TOKEN: &str = "t0ken-of-the-day";
const SIGNED_IN: &str =
    r#"echo '{"accessToken":"t0ken-of-the-day","expires_on":4102444800,"tokenType":"Bearer"}'"#;
const GRANTED: (u16, &str) = (200, r#"{"access_token":"t0ken-of-the-day","expires_in":3600}"#);

/// A broker that takes only TLS, and a token server with the same certificate.
struct Cloud {
    broker: Broker,
    orders: EntityHandle,
    folder: TempDir,
    authority: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Cloud {
    /// The token server gives `answers` in turn, and the last one from then on.
    async fn start(az: &str, answers: &'static [(u16, &'static str)]) -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
        let broker = Broker::builder().tls(certificate.clone(), key).start().await.unwrap();
        broker.accept_bearer_token(TOKEN, SystemTime::now() + Duration::from_secs(3600));

        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("roots.pem"), certificate).unwrap();
        let script = folder.path().join("az");
        fs::write(&script, format!("#!/bin/sh\necho \"$@\" >>\"$0.log\"\n{az}\n")).unwrap();
        fs::set_permissions(script, PermissionsExt::from_mode(0o755)).unwrap();

        #[allow(deprecated)]
        let tls = ServerConfig::builder_with_provider(crypto::ring::default_provider().into());
        let key = made.signing_key.serialize_der().try_into().unwrap();
        let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls = Arc::new(tls.with_single_cert(vec![made.cert.der().clone()], key).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let authority = format!("https://localhost:{}", listener.local_addr().unwrap().port());
        let requests = Arc::default();
        tokio::spawn(serve_tokens(listener, tls.into(), answers, Arc::clone(&requests)));
        Self { orders: broker.add_queue("orders").unwrap(), broker, folder, authority, requests }
    }

    /// Every credential would find what it needs, so that one which is tried unasked is seen.
    fn command(&self, auth: &str, words: &str) -> Servicebus {
        fs::write(self.file("pod-token"), "assertion-of-the-pod").unwrap();
        let port = self.broker.address().port();
        servicebus(&format!("{words} --namespace localhost:{port} --auth {auth}"))
            .env("PATH", self.folder.path())
            .env("SSL_CERT_FILE", self.file("roots.pem"))
            .env("NO_PROXY", "localhost")
            .env("AZURE_AUTHORITY_HOST", &self.authority)
            .env("AZURE_TENANT_ID", "contoso")
            .env("AZURE_CLIENT_ID", "billing\r")
            .env("AZURE_CLIENT_SECRET", "hunter2&=")
            .env("AZURE_FEDERATED_TOKEN_FILE", self.file("pod-token"))
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The calls of `az`, and the requests to the token server.
    fn asked(&self) -> Vec<String> {
        let calls = fs::read_to_string(self.file("az.log")).unwrap_or_default();
        calls.lines().map(str::to_owned).chain(self.requests.lock().unwrap().clone()).collect()
    }
}

async fn serve_tokens(
    listener: TcpListener,
    tls: TlsAcceptor,
    answers: &'static [(u16, &'static str)],
    requests: Arc<Mutex<Vec<String>>>,
) {
    let answer = async |request: Request<Incoming>| {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        let mut requests = requests.lock().unwrap();
        let (status, text) = answers[requests.len().min(answers.len() - 1)];
        requests.push(format!("{} {} {}", head.method, head.uri, str::from_utf8(&body).unwrap()));
        Ok::<_, Infallible>(Response::builder().status(status).body(text.to_owned()).unwrap())
    };
    while let Ok((socket, _)) = listener.accept().await {
        if let Ok(stream) = tls.accept(socket).await {
            let service = service_fn(&answer);
            let _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
        }
    }
}

#[tokio::test]
async fn only_the_credential_that_is_named_is_asked_and_only_once() {
    let (path, scope) = ("POST /contoso/oauth2/v2.0/token ", "servicebus.azure.net%2F.default");
    for (auth, parts) in [
        (
            "azure-cli",
            ["get-access-token", "https://servicebus.azure.net/.default", "--tenant contoso"],
        ),
        ("client-secret", [path, scope, "client_id=billing&client_secret=hunter2%26%3D&"]),
        ("workload-identity", [path, scope, "client_assertion=assertion-of-the-pod"]),
    ] {
        let cloud = Cloud::start(SIGNED_IN, &[GRANTED]).await;
        cloud.command(auth, "send --queue orders hello").run().await.ok();
        assert_eq!(bodies(cloud.orders.messages()), ["hello"]);
        let asked = cloud.asked();
        assert!(asked.len() == 1 && parts.iter().all(|part| asked[0].contains(part)), "{asked:?}");
    }
}

#[tokio::test]
async fn a_token_serves_administration_and_websockets_and_no_log_shows_it() {
    let cloud = Cloud::start(SIGNED_IN, &[GRANTED]).await;
    cloud.orders.send_all(["one", "two"]).unwrap();
    for auth in ["azure-cli", "client-secret"] {
        let run = |words| cloud.command(auth, words).env("RUST_LOG", "trace").run();
        let (stats, peek) =
            (run("stats").await.ok(), run("peek --queue orders --websockets").await.ok());
        assert_eq!((stats.json()[0]["active"].as_u64(), peek.json().len()), (Some(2), 2));
        for secret in [TOKEN, "hunter2"] {
            assert!(!stats.stderr.contains(secret) && !peek.stderr.contains(secret), "{auth}");
        }
    }
}

#[tokio::test]
async fn the_flags_and_the_variables_combine() {
    let cloud = Cloud::start(SIGNED_IN, &[GRANTED]).await;
    let command = cloud.command("azure-cli", "send --queue orders one");
    command.env("SERVICEBUS_CONNECTION_STRING", "not read").run().await.ok();

    servicebus("send --queue orders two")
        .env("SERVICEBUS_CONNECTION_STRING", cloud.broker.connection_string().replace("SAS_", ""))
        .env("SERVICEBUS_AUTH", "azure-cli")
        .env("PATH", cloud.folder.path())
        .env("SSL_CERT_FILE", cloud.file("roots.pem"))
        .run()
        .await
        .ok();
    assert_eq!(bodies(cloud.orders.messages()), ["one", "two"]);
}

#[tokio::test]
async fn a_refusal_is_one_line_and_is_neither_repeated_nor_passed_to_another_credential() {
    const REFUSED: &str =
        r#"{"error_description":"AADSTS7000215: Invalid client secret.\r\nTrace ID: 1"}"#;
    let old_az = r#"echo '{"accessToken":"t0ken-of-the-day"}'"#;
    for (auth, az, cause) in [
        ("azure-cli", "printf 'Please run\\naz login\\n' >&2; exit 1", "Please run az login"),
        ("azure-cli", old_az, "missing field"),
        ("client-secret", SIGNED_IN, "AADSTS7000215"),
    ] {
        let cloud = Cloud::start(az, &[(401, REFUSED)]).await;
        let ended = cloud.command(auth, "peek --queue orders").run().await;
        let said =
            ended.failed_with(&[&format!("cannot sign in with --auth {auth}"), cause]).stderr;
        assert!(!said.contains(TOKEN) && !said.contains("hunter2"), "{said}");
        assert_eq!(cloud.asked().len(), 1, "{auth}");
    }
}

#[tokio::test]
async fn a_busy_token_server_is_asked_again() {
    let cloud = Cloud::start(SIGNED_IN, &[(503, "<html>Busy</html>"), GRANTED]).await;
    cloud.command("client-secret", "peek --queue orders").run().await.ok();
    assert_eq!(cloud.asked().len(), 2);
}

#[tokio::test]
async fn what_a_credential_lacks_is_named() {
    let cloud = Cloud::start(SIGNED_IN, &[GRANTED]).await;
    for (auth, variable, value, cause) in [
        ("azure-cli", "PATH", "/absent", "az not found"),
        ("azure-cli", "AZURE_TENANT_ID", "a; id", "invalid tenant"),
        ("client-secret", "AZURE_CLIENT_SECRET", "", "AZURE_CLIENT_SECRET is not set"),
        ("client-secret", "AZURE_AUTHORITY_HOST", "http://localhost", "HTTPS"),
        ("workload-identity", "AZURE_CLIENT_ID", " ", "AZURE_CLIENT_ID is not set"),
        ("workload-identity", "AZURE_FEDERATED_TOKEN_FILE", "/absent", "/absent"),
    ] {
        let command = cloud.command(auth, "peek --queue orders");
        command.env(variable, value).run().await.failed_with(&["cannot sign in", cause]);
    }
    assert_eq!(cloud.asked(), [""; 0]);

    servicebus("stats --namespace localhost:0").run().await.failed_with(&["add --auth"]);
}
