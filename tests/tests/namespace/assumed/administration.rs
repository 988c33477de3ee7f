//! Requests to the HTTP API that this project's client never makes.

use servicebus_processor::admin::Queue;
use servicebus_tests::within;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::{Survey, answer};
use crate::namespace::PATIENCE;

/// Makes one request, and gives the status of the answer.
async fn status(survey: &Survey, method: &str, path: &str, headers: &str, body: &str) -> String {
    let bare = survey.bare();
    let (http, length) = (bare.http(), body.len());
    let (_, host) = http.origin().split_once("://").unwrap();
    let token = http.token(path).await.unwrap().header();
    let request = format!(
        "{method} /{path}?api-version=2021-05 HTTP/1.1\r\nHost: {host}\r\n\
         Authorization: {token}\r\nContent-Type: application/atom+xml\r\n\
         Content-Length: {length}\r\n{headers}\r\n{body}"
    );
    let exchange = async {
        let (mut stream, mut line) = (BufReader::new(http.dial().await.unwrap()), String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.flush().await.unwrap();
        stream.read_line(&mut line).await.unwrap();
        line.split(' ').nth(1).unwrap_or("no answer").to_owned()
    };
    within(PATIENCE, exchange).await
}

async fn put_queue(survey: &Survey, name: &str, headers: &str, elements: &str) -> String {
    let body = format!(
        "<entry xmlns=\"http://www.w3.org/2005/Atom\"><content type=\"application/xml\">\
         <QueueDescription \
         xmlns=\"http://schemas.microsoft.com/netservices/2010/10/servicebus/connect\">\
         {elements}</QueueDescription></content></entry>"
    );
    status(survey, "PUT", name, headers, &body).await
}

#[tokio::test]
async fn requests_are_stale_disordered_or_for_nothing() {
    let Some(survey) = Survey::begin().await else { return };
    let seen = put_queue(&survey, survey.queue(), "If-Match: 1\r\n", "").await;
    survey.compare("an update with an old ETag", 412, seen);
    let path = format!("{}/Subscriptions/all", survey.new_name());
    let seen = status(&survey, "GET", &path, "", "").await;
    survey.compare("a subscription is read below a missing topic", 404, seen);

    let name = survey.new_name();
    let disordered =
        "<MaxDeliveryCount>3</MaxDeliveryCount><RequiresSession>true</RequiresSession>";
    assert_eq!(put_queue(&survey, &name, "", disordered).await, "201");
    let queue = survey.client.admin().queue(&name).await.unwrap().unwrap();
    survey.compare("an element out of order is applied", true, queue.settings().requires_session);
}

#[tokio::test]
async fn a_forwarding_target_is_odd() {
    let Some(survey) = Survey::begin().await else { return };
    let (bare, target) = (survey.bare(), survey.queue());
    let token = bare.http().token(target).await.unwrap().header();
    let proof = format!("ServiceBusSupplementaryAuthorization: {token}\r\n");
    let forward_to = |target: &str| format!("<ForwardTo>{target}</ForwardTo>");

    let seen = put_queue(&survey, &survey.new_name(), &proof, &forward_to(target)).await;
    survey.compare("a forwarding target is a bare name", 400, seen);
    let url = bare.http().url_of(target);
    let seen = put_queue(&survey, &survey.new_name(), "", &forward_to(&url)).await;
    survey.compare("no token proves a right on the target", 201, seen);
    let updated = survey.client.admin().ensure(Queue::new(target).forward_to(target)).await;
    survey.compare("an update makes a queue forward to itself", "ok", answer(&updated));
}
