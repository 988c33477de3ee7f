//! Counts for the overview and for one entity. Nothing is counted unless a page asks.

mod history;
mod watch;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::Json;
use axum::extract::{Query, State};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use servicebus_message::time::to_unix_millis;
use servicebus_operations::counts::{self, EntityStats, EntityType, Scope};
use servicebus_operations::{Event, Observer};
use servicebus_processor::Entity;

use self::history::{Histories, Sample};
use self::watch::Watch;
use crate::fault::Fault;
use crate::{App, EntityPath};

/// A request that starts a count waits this long for it, and then answers with what there is.
const WAIT: Duration = Duration::from_millis(300);
const MAX_WATCHES: usize = 64;
/// The sums of the namespace have their history under this path, which no entity can have.
const NAMESPACE: &str = "";

/// The namespace's watch is under `None`.
#[derive(Default)]
pub struct Counts {
    watches: Mutex<HashMap<Option<Entity>, Arc<Mutex<Watch>>>>,
    histories: Mutex<Histories>,
}

impl Counts {
    fn watch(&self, entity: Option<Entity>) -> Arc<Mutex<Watch>> {
        let mut watches = self.watches.lock();
        if watches.len() > MAX_WATCHES {
            watches.retain(|entity, watch| entity.is_none() || watch.lock().is_counting());
        }
        Arc::clone(watches.entry(entity).or_default())
    }

    /// As far as any count has told.
    pub fn is_topic(&self, name: &str) -> bool {
        let is_it = |line: &EntityStats| {
            line.kind == EntityType::Topic && line.entity.eq_ignore_ascii_case(name)
        };
        self.watches.lock().values().any(|watch| watch.lock().lines.iter().any(is_it))
    }

    fn record(&self, lines: &[EntityStats], is_namespace: bool, now: i64) {
        let mut histories = self.histories.lock();
        histories.forget_old(now);
        for line in lines {
            histories.add(&line.entity, Sample(now, line.active, line.dead_letters));
        }
        if is_namespace {
            let total = Total::of(lines);
            histories.add(NAMESPACE, Sample(now, total.active, total.dead_letters));
        }
    }
}

/// The watch of an entity or of the namespace, brought up to date if that is due and quick.
async fn refreshed(app: &App, entity: Option<Entity>) -> Arc<Mutex<Watch>> {
    let watch = app.counts.watch(entity.clone());
    if watch.lock().begin(Instant::now()) {
        let counting = tokio::spawn(count(Arc::clone(app), entity, Arc::clone(&watch)));
        let _ = tokio::time::timeout(WAIT, counting).await;
    }
    watch
}

async fn count(app: App, entity: Option<Entity>, watch: Arc<Mutex<Watch>>) {
    let is_namespace = entity.is_none();
    // A connection string for one entity can list no others.
    let only = entity.or_else(|| app.client.entity_path().map(Entity::from));
    let early = Arc::clone(&watch);
    let observer = Observer::new(move |event| {
        if let Event::Counted(lines) = event {
            early.lock().add_early(lines);
        }
    });
    let scope = only.map_or(Scope::Namespace, Scope::Entity);
    let counted = counts::count_with_quiet_topics(&app.client, &scope, &observer).await;
    let wall = SystemTime::now();
    if let Ok(lines) = &counted {
        app.counts.record(lines, is_namespace, to_unix_millis(wall));
    }
    watch.lock().end(counted, Instant::now(), wall);
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Wanted {
    path: Option<EntityPath>,
    filter: String,
    only_dead: bool,
    limit: Option<usize>,
}

impl Wanted {
    fn worst_first<'a>(&self, watch: &'a Watch) -> Vec<&'a EntityStats> {
        // The page shows a subscription as "topic › name", so that is what gets pasted.
        let filter = self.filter.trim().to_lowercase().replace(" › ", "/subscriptions/");
        let mut lines = Vec::from_iter(watch.lines.iter().filter(|line| {
            (has_row(line) || watch.uncounted(line) > 0)
                && line.entity.to_lowercase().contains(&filter)
                && (!self.only_dead || all_dead(line) > 0)
        }));
        lines.sort_by_cached_key(|line| (Reverse(badness(line)), line.entity.to_lowercase()));
        lines
    }
}

#[derive(Serialize)]
pub struct Overview {
    entities: Vec<Row>,
    matching: usize,
    total: Total,
    history: Vec<Sample>,
    is_partial: bool,
    counted_at: Option<i64>,
    fault: Option<String>,
}

#[derive(Serialize)]
struct Total {
    entities: u64,
    active: u64,
    scheduled: u64,
    dead_letters: u64,
}

impl Total {
    fn of(lines: &[EntityStats]) -> Self {
        let sum = |of: fn(&EntityStats) -> u64| lines.iter().map(of).fold(0, u64::saturating_add);
        Self {
            entities: sum(|line| if has_row(line) { 1 } else { 0 }),
            active: sum(|line| line.active),
            scheduled: sum(|line| line.scheduled),
            dead_letters: sum(all_dead),
        }
    }
}

#[derive(Serialize)]
struct Row {
    path: String,
    kind: EntityType,
    active: u64,
    scheduled: u64,
    dead_letters: u64,
    transfer_dead_letters: u64,
    active_per_second: Option<f64>,
    dead_letters_per_second: Option<f64>,
    empty_in_seconds: Option<u64>,
    subscriptions: u64,
    /// Whether it stands in for subscriptions that have yet to be counted.
    is_counting: bool,
    notes: String,
    history: Vec<Sample>,
}

impl Row {
    fn new(line: &EntityStats, watch: &Watch, histories: &Histories) -> Self {
        let trend = line.trend.as_ref();
        Self {
            path: line.entity.clone(),
            kind: line.kind,
            active: line.active,
            scheduled: line.scheduled,
            dead_letters: line.dead_letters,
            transfer_dead_letters: line.not_forwarded(),
            active_per_second: trend.and_then(|trend| trend.active_per_second),
            dead_letters_per_second: trend.and_then(|trend| trend.dead_letters_per_second),
            empty_in_seconds: trend.and_then(|trend| trend.empty_in_seconds),
            subscriptions: line.subscriptions,
            is_counting: watch.uncounted(line) > 0,
            notes: line.notes(),
            history: histories.of(&line.entity),
        }
    }
}

pub async fn overview(
    State(app): State<App>,
    Query(mut wanted): Query<Wanted>,
) -> Result<Json<Overview>, Fault> {
    let entity = wanted.path.take().map(|path| path.0);
    let watch = refreshed(&app, entity.clone()).await;
    let watch = watch.lock();
    let trouble = match watch.trouble(Instant::now()) {
        Some(error) if watch.counted_at.is_none() => return Err(error.into()),
        trouble => trouble,
    };
    let lines = match entity {
        // A topic's own line comes before those of its subscriptions.
        Some(_) => Vec::from_iter(watch.lines.first()),
        None => wanted.worst_first(&watch),
    };
    let mut total = Total::of(&watch.lines);
    let uncounted = watch.lines.iter().map(|line| watch.uncounted(line));
    total.entities = uncounted.fold(total.entities, u64::saturating_add);
    let histories = app.counts.histories.lock();
    let shown = lines.iter().take(wanted.limit.unwrap_or(usize::MAX));
    Ok(Json(Overview {
        entities: shown.map(|line| Row::new(line, &watch, &histories)).collect(),
        matching: lines.len(),
        total,
        history: histories.of(NAMESPACE),
        is_partial: watch.counted_at.is_none(),
        counted_at: watch.counted_at.map(to_unix_millis),
        fault: trouble.map(|error| error.to_string()),
    }))
}

/// A topic is shown by its subscriptions, unless it has none or there is more to say.
fn has_row(line: &EntityStats) -> bool {
    !line.is_quiet_topic() || line.subscriptions == 0
}

/// What is going wrong now comes before what went wrong earlier.
fn badness(line: &EntityStats) -> impl Ord + use<> {
    let trend = line.trend.as_ref();
    let is_dying = trend.is_some_and(|trend| trend.dead_letters_per_second > Some(0.0));
    let is_falling_behind = trend.is_some_and(|trend| trend.active_per_second >= Some(1.0));
    (is_dying, !line.notes().is_empty(), is_falling_behind, all_dead(line), line.active)
}

fn all_dead(line: &EntityStats) -> u64 {
    line.dead_letters.saturating_add(line.not_forwarded())
}

/// The names of the queues and topics.
pub async fn destinations(State(app): State<App>) -> Json<BTreeSet<String>> {
    let watch = refreshed(&app, None).await;
    let name = |line: &EntityStats| Entity::from(&line.entity).name().to_owned();
    Json(watch.lock().lines.iter().map(name).collect())
}
