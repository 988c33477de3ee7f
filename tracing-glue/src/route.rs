//! The routes of a processor, by which its spans and metrics are told apart.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use opentelemetry::KeyValue;
use servicebus_message::ReceivedMessage;

pub(crate) const ROUTE: &str = "messaging.servicebus.route";

/// A router's routes. A message can only pick one of them, so a sender can't make a name up.
#[derive(Clone)]
pub struct RouteTable {
    /// The name of each route.
    pub names: Vec<Arc<str>>,
    /// Finds a message's route.
    pub select: SelectRoute,
}

/// Gives the position of a message's route among the names, if it has one.
pub type SelectRoute = Arc<dyn Fn(&ReceivedMessage) -> Option<usize> + Send + Sync>;

#[derive(Debug)]
pub(crate) struct Route {
    pub(crate) name: Arc<str>,
    attributes: Vec<KeyValue>,
}

impl Route {
    pub(crate) fn attributes(&self) -> &[KeyValue] {
        &self.attributes
    }
}

pub(crate) struct Routes {
    routes: Vec<Arc<Route>>,
    select: SelectRoute,
}

impl Routes {
    /// `attributes` are those of processing, to which each route adds its name.
    pub(crate) fn new(table: RouteTable, attributes: &[KeyValue]) -> Self {
        let route = |name: Arc<str>| {
            let attributes = [attributes, &[KeyValue::new(ROUTE, Arc::clone(&name))]].concat();
            Arc::new(Route { name, attributes })
        };
        Self { routes: table.names.into_iter().map(route).collect(), select: table.select }
    }

    pub(crate) fn of(&self, message: &ReceivedMessage) -> Option<Arc<Route>> {
        // Selecting may run the user's code. It will panic again in the handler, which reports it.
        let position = catch_unwind(AssertUnwindSafe(|| (self.select)(message))).ok()??;
        self.routes.get(position).cloned()
    }
}
