//! One entity of a namespace: its authorization, its links and its management node.

use std::sync::Arc;

use servicebus_message::time::whole_millis;
use servicebus_message::{Entity, Error, ErrorKind, Value};

use crate::auth::Grant;
use crate::request::RequestLink;
use crate::{Events, Link, Namespace, Plan, Slot};

/// An entity. Its token is refreshed for as long as this lives, so keep it beside its links.
pub struct Node {
    namespace: Arc<Namespace>,
    entity: Entity,
    address: String,
    grant: Slot<Grant>,
    management: Slot<RequestLink>,
}

impl Node {
    /// Checks that the namespace can have this entity, and does no I/O.
    pub fn new(namespace: Arc<Namespace>, entity: &Entity) -> Result<Arc<Self>, Error> {
        entity.validate()?;
        if let Some(allowed) = namespace.entity_path()
            && !lies_within(&entity.path(), allowed)
        {
            let text = format!(
                "the connection string's `EntityPath` is {allowed:?}, which does not cover {:?}",
                entity.path()
            );
            return Err(Error::new(ErrorKind::InvalidConfiguration, text));
        }
        Ok(Arc::new(Self {
            address: namespace.dialect().address(entity)?,
            namespace,
            entity: entity.clone(),
            grant: Slot::default(),
            management: Slot::default(),
        }))
    }

    /// The namespace that the entity is in.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// A plan for a link to the entity, with neither a sender nor a receiver yet.
    pub fn plan(&self) -> Plan {
        Plan {
            address: self.address.clone(),
            sends: false,
            receives: None,
            session: None,
            patience: self.namespace.patience(),
        }
    }

    /// Connects and puts a token, where that is not done yet.
    pub async fn connect(&self) -> Result<(), Error> {
        self.grant().await.map(drop)
    }

    async fn grant(&self) -> Result<Arc<Grant>, Error> {
        let obtain = || {
            let namespace = self.namespace.clone();
            let issuer = namespace.issuer(&self.entity);
            async move {
                // The token comes first: Service Bus drops a connection that has none after 20 s.
                let token = issuer.token().await?;
                Grant::obtain(issuer, token, namespace.connection().await?).await
            }
        };
        self.namespace.unless_closed(self.grant.get(obtain)).await
    }

    /// Attaches a link. If the broker no longer honours an earlier token, it gets a new one first.
    pub async fn attach(&self, plan: Plan) -> Result<(Link, Events), Error> {
        if let Some(earlier) = self.grant.current() {
            match Link::attach(&earlier.connection.wire, plan.clone()).await {
                Err(error) if error.kind() == ErrorKind::Unauthorized => {
                    self.grant.discard(&earlier)
                }
                attached => return attached,
            }
        }
        Link::attach(&self.grant().await?.connection.wire, plan).await
    }

    /// Makes a management request, in the name of the link called `link_name` if there is one.
    pub async fn request(
        self: &Arc<Self>,
        operation: &str,
        link_name: Option<&str>,
        arguments: Vec<(&str, Value)>,
    ) -> Result<Value, Error> {
        let patience = self.namespace.patience();
        let millis = u32::try_from(whole_millis(patience)).unwrap_or(u32::MAX);
        let mut properties = vec![
            ("operation", format!("com.microsoft:{operation}").into()),
            ("com.microsoft:server-timeout", millis.into()),
        ];
        properties.extend(link_name.map(|name| ("associated-link-name", name.into())));
        let arguments = arguments.into_iter().map(|(name, value)| (name.into(), value));
        let open = || {
            let this = self.clone();
            async move {
                let plan = RequestLink::plan(format!("{}/$management", this.address), patience);
                Ok(RequestLink::new(this.attach(plan).await?, this.namespace.try_timeout()))
            }
        };
        let management = self.management.get(open).await?;
        let reply = management.call(properties, Value::Map(arguments.collect())).await;
        if reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unauthorized) {
            // Attaching again is what brings a new token.
            self.management.discard(&management);
        }
        reply
    }
}

fn lies_within(path: &str, allowed: &str) -> bool {
    let (path, allowed) = (path.to_lowercase(), allowed.to_lowercase());
    path.strip_prefix(&allowed).is_some_and(|rest| {
        rest.is_empty() || rest.starts_with("/$") || rest.starts_with("/subscriptions/")
    })
}
