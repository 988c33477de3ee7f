//! Reading, listing, writing and deleting any resource, with retries.

use hyper::Method;
use hyper::header::HeaderName;
use servicebus_message::{Error, ErrorKind};
use servicebus_topology::atom::{self, Content, Document};

use super::client::Admin;
use super::http::Request;
use super::resource::{Resource, escaped};
use super::rules::MAX_LISTED;
use servicebus_topology::target_name;

/// The most that Azure gives.
const PAGE: usize = 100;
const TARGET_TOKENS: [&str; 2] =
    ["servicebussupplementaryauthorization", "servicebusdlqsupplementaryauthorization"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Write {
    Create,
    Replace,
}

impl Admin {
    async fn get(&self, path: &str, query: String) -> Result<Document, Error> {
        let request = Request { path: path.to_owned(), query, ..Request::default() };
        match self.retry.run(|| self.http.send(&request)).await {
            Err(error) if error.kind() == ErrorKind::EntityNotFound => Ok(Document::NotFound),
            answer => atom::read(&answer?),
        }
    }

    pub(super) async fn read_path(&self, path: &str) -> Result<Option<Content>, Error> {
        match self.get(path, String::new()).await? {
            Document::Entry(content) => Ok(Some(content)),
            // A name that is only the start of other entities' names gets a feed of those.
            Document::Feed { .. } | Document::NotFound => Ok(None),
        }
    }

    pub(super) async fn read(&self, resource: &Resource) -> Result<Option<Content>, Error> {
        let read = self.read_path(&resource.path()).await;
        read.map_err(|error| error.context(format_args!("can't read '{resource}'")))
    }

    /// All pages of `list`, beneath `parent` if it has one.
    pub(super) async fn list<T>(
        &self,
        parent: Option<&Resource>,
        list: &str,
        pick: fn(Content) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let path = format!("{}/{list}", parent.map_or("$Resources".into(), Resource::path));
        let failed = |error: Error| match parent {
            Some(parent) => error.context(format_args!("can't list the {list} of '{parent}'")),
            None => error.context(format_args!("can't list the {list}")),
        };
        let odd = |text: String| failed(Error::new(ErrorKind::InvalidEncoding, text));
        let mut all = Vec::new();
        while all.len() <= MAX_LISTED {
            // The link to the next page is not followed: it might name another host.
            let query = format!("&$skip={}&$top={PAGE}", all.len());
            let (entries, has_next) = match (self.get(&path, query).await.map_err(failed)?, parent)
            {
                (Document::Feed { entries, has_next }, _) => (entries, has_next),
                (Document::NotFound, Some(parent)) => return Err(parent.not_found()),
                _ => return Err(odd("the answer is not a list".into())),
            };
            let is_last = entries.is_empty() || (entries.len() < PAGE && !has_next);
            for entry in entries {
                all.push(pick(entry).ok_or_else(|| odd("an entry is of another kind".into()))?);
            }
            if is_last {
                return Ok(all);
            }
        }
        Err(odd(format!("there are more than {MAX_LISTED}")))
    }

    pub(super) async fn write(
        &self,
        resource: &Resource,
        mut content: Content,
        write: Write,
    ) -> Result<(), Error> {
        let verb = if write == Write::Create { "create" } else { "update" };
        let failed = |error: Error| error.context(format_args!("can't {verb} '{resource}'"));
        let targets = self.address_targets(&mut content);
        let request = Request {
            method: Method::PUT,
            path: resource.path(),
            body: atom::write_request(&content).map_err(failed)?.into(),
            is_update: write == Write::Replace,
            targets,
            ..Request::default()
        };
        let send = || self.http.send(&request);
        let answer = match write {
            Write::Create => self.retry.run_until_sent(send).await,
            Write::Replace => self.retry.run(send).await,
        };
        answer.map(drop).map_err(failed)
    }

    pub(super) async fn remove(&self, resource: &Resource) -> Result<(), Error> {
        let request =
            Request { method: Method::DELETE, path: resource.path(), ..Request::default() };
        let answer = self.retry.run_until_sent(|| self.http.send(&request)).await;
        answer.map(drop).map_err(|error| error.context(format_args!("can't delete '{resource}'")))
    }

    /// Azure wants each forwarding target as a URL, and with a token of its own.
    fn address_targets(&self, content: &mut Content) -> Vec<(HeaderName, String)> {
        let Some(settings) = content.settings_mut() else {
            return Vec::new();
        };
        let targets = [&mut settings.forward_to, &mut settings.forward_dead_letters_to];
        let mut headers = Vec::new();
        for (target, header) in targets.into_iter().zip(TARGET_TOKENS) {
            let Some(target) = target.as_mut().filter(|target| !target.is_empty()) else {
                continue;
            };
            let path = escaped(&target_name(target));
            if !target.contains("://") {
                *target = self.http.namespace.http().url_of(&path);
            }
            headers.push((HeaderName::from_static(header), path));
        }
        headers
    }
}
