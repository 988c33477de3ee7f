//! The `$cbs` node, which takes tokens.

use super::Server;
use super::requests::{Request, Response};
use crate::condition::{Condition, Refusal};
use crate::entities::address::{key_of, managed_entity, path_of};
use crate::fault::Operation;

impl Server {
    pub(super) fn on_cbs_request(&mut self, request: Request) {
        let audience = request.property("name").as_str().map(path_of);
        let path = audience.clone().unwrap_or_default();
        let entity = managed_entity(&path).unwrap_or(&path);
        self.intercept(&[Operation::PutToken], entity, move |server, verdict| {
            let result = verdict.permit.and_then(|()| server.put_token(&request, audience));
            match result {
                Ok(_) => server.traffic.tokens_accepted += 1,
                Err(_) => server.traffic.tokens_refused += 1,
            }
            server.reply(verdict.reply, move |server| server.respond(&request, result));
        });
    }

    fn put_token(
        &mut self,
        request: &Request,
        audience: Option<String>,
    ) -> Result<Response, Refusal> {
        if request.operation() != "put-token" {
            return Err(Condition::NotImplemented.because("$cbs knows only put-token."));
        }
        let (kind, token) = (request.property("type").as_str(), request.body().as_str());
        let (Some(audience), Some(kind), Some(token)) = (audience, kind, token) else {
            let text = "put-token needs a name, a type and a string as its body.";
            return Err(Condition::ArgumentError.because(text));
        };
        let audience = key_of(&audience);
        let grant = self.check_put_token(kind, token, &audience)?;
        self.namespace.check_audience(&audience)?;
        let connection = self.connection(request.connection)?;
        connection.grants.add(audience, grant)?;
        connection.activity.has_authorized = true;
        self.watch_connection_soon(request.connection);
        Ok(Response::accepted())
    }
}
