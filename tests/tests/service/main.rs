//! What a whole service is made of: routers, hosts and settings, in virtual time.

mod host;
mod rotation;
mod router;
mod stream;
