//! The sessions of an entity, with their first messages, and on request a session's state.

use std::collections::HashMap;

use axum::Json;
use axum::extract::{Query, State};
use serde::{Deserialize, Serialize};
use servicebus_operations::sessions;
use servicebus_processor::{Entity, Error};

use crate::body::Shown;
use crate::fault::Fault;
use crate::search::{FIRST_LOOK, Summary};
use crate::{App, EntityPath};

const PAGE: usize = 100;

#[derive(Deserialize)]
pub struct Wanted {
    path: EntityPath,
    #[serde(default)]
    skip: usize,
}

#[derive(Serialize)]
pub struct Page {
    sessions: Vec<Session>,
    has_more: bool,
    /// Whether a session without a first message is known to have none.
    is_whole: bool,
}

#[derive(Serialize)]
struct Session {
    id: String,
    first: Option<Summary>,
}

/// Gives nothing if the entity does not use sessions.
pub async fn list(
    State(app): State<App>,
    Query(wanted): Query<Wanted>,
) -> Result<Json<Option<Page>>, Fault> {
    let EntityPath(entity) = wanted.path;
    let Some(page) = sessions::list(&app.client.receiver(&entity), wanted.skip, PAGE).await? else {
        return Ok(Json(None));
    };
    let (mut firsts, is_whole) = first_messages(&app, &entity, &page.ids).await?;
    let sessions = page.ids.into_iter().map(|id| Session { first: firsts.remove(&id), id });
    Ok(Json(Some(Page { sessions: sessions.collect(), has_more: page.has_more, is_whole })))
}

/// It peeks at the entity, since to peek within a session it would have to hold that session.
async fn first_messages(
    app: &App,
    entity: &Entity,
    ids: &[String],
) -> Result<(HashMap<String, Summary>, bool), Error> {
    let (mut peek, mut firsts, mut looked_at) = (app.peeker.open(entity, 0), HashMap::new(), 0);
    while firsts.len() < ids.len() {
        if looked_at >= FIRST_LOOK {
            return Ok((firsts, false));
        }
        let Some(page) = peek.next(usize::MAX).await? else { break };
        looked_at += page.len();
        for message in &page {
            if let Some(id) = ids.iter().find(|id| message.session_id() == Some(id)) {
                firsts.entry(id.clone()).or_insert_with(|| Summary::of(message));
            }
        }
    }
    Ok((firsts, true))
}

#[derive(Deserialize)]
pub struct Address {
    path: EntityPath,
    id: String,
}

pub async fn state(
    State(app): State<App>,
    Json(address): Json<Address>,
) -> Result<Json<Option<Shown>>, Fault> {
    let state = sessions::state(&app.client.receiver(&address.path.0), &address.id).await?;
    Ok(Json(state.map(|bytes| Shown::of_bytes(&bytes))))
}
