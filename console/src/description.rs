//! An entity's settings and rules, in words. Its keys are left out.

use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use serde::{Deserialize, Serialize};
use servicebus_operations::describe_rule;
use servicebus_processor::admin::Settings;

use crate::fault::Fault;
use crate::{App, EntityPath};

#[derive(Deserialize)]
pub struct Place {
    path: EntityPath,
}

#[derive(Serialize)]
pub struct Description {
    settings: Vec<(&'static str, String)>,
    rules: Option<Vec<(String, String)>>,
}

pub async fn get(
    State(app): State<App>,
    Query(place): Query<Place>,
) -> Result<Json<Description>, Fault> {
    let (admin, entity) = (app.client.admin(), place.path.0);
    let (name, missing) = (entity.name(), || Fault::not_found(format!("there is no {entity}")));
    let (settings, rules) = if let Some(subscription) = entity.subscription_name() {
        let found = admin.subscription(name, subscription).await?.ok_or_else(missing)?;
        let rules = admin.rules(name, subscription).await?;
        let settings = [of_receiving(found.settings()), of_any(found.settings())].concat();
        (settings, Some(rules.iter().map(|it| (it.name.clone(), describe_rule(it))).collect()))
    } else if let Some(queue) = admin.queue(name).await? {
        let settings = queue.settings();
        ([of_receiving(settings), of_sending(settings), of_any(settings)].concat(), None)
    } else {
        let topic = admin.topic(name).await?.ok_or_else(missing)?;
        ([of_sending(topic.settings()), of_any(topic.settings())].concat(), None)
    };
    Ok(Json(Description { settings, rules }))
}

/// The page leaves out a setting whose text is empty.
fn of_receiving(settings: &Settings) -> Vec<(&'static str, String)> {
    vec![
        ("Lock duration", span(settings.lock_duration)),
        ("Maximum delivery count", settings.max_delivery_count.to_string()),
        ("Requires sessions", yes_or_no(settings.requires_session)),
        ("Dead-letters what expires", yes_or_no(settings.dead_letter_on_expiration)),
        ("Forwards to", settings.forward_to.clone().unwrap_or_default()),
        ("Forwards dead letters to", settings.forward_dead_letters_to.clone().unwrap_or_default()),
    ]
}

fn of_sending(settings: &Settings) -> Vec<(&'static str, String)> {
    let window = settings.detects_duplicates.then_some(settings.duplicate_window);
    let message_size = settings.max_message_size.map(|bytes| format!("{} KiB", bytes >> 10));
    vec![
        ("Duplicate detection", window.map_or("no".into(), span)),
        ("Partitioned", yes_or_no(settings.partitioned)),
        ("Maximum size", format!("{} MiB", settings.max_size >> 20)),
        ("Maximum message size", message_size.unwrap_or_default()),
    ]
}

fn of_any(settings: &Settings) -> Vec<(&'static str, String)> {
    vec![
        ("Time to live", settings.time_to_live.map_or("unlimited".into(), span)),
        ("Deleted when idle for", settings.auto_delete_on_idle.map(span).unwrap_or_default()),
        ("Status", format!("{:?}", settings.status)),
        ("Metadata", settings.user_metadata.clone().unwrap_or_default()),
    ]
}

fn span(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

fn yes_or_no(holds: bool) -> String {
    if holds { "yes" } else { "no" }.to_owned()
}
