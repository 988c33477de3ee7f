//! The page's files, which are part of the binary.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

/// Each file's address and text.
macro_rules! files {
    ($($name:literal),*) => {
        [$((concat!("/", $name), include_str!(concat!("../web/", $name)))),*]
    };
}

pub fn routes() -> Router {
    let page = [("/", include_str!("../web/index.html"))];
    let files = files![
        "api.js",
        "body.js",
        "browse.js",
        "change.js",
        "chart.js",
        "consumers.js",
        "counts.js",
        "dead-letters.js",
        "dom.js",
        "entity.js",
        "format.js",
        "icon.svg",
        "jobs.js",
        "main.js",
        "message.js",
        "overview.js",
        "parts.js",
        "send.js",
        "sessions.js",
        "style.css"
    ];
    page.into_iter().chain(files).fold(Router::new(), |router, (path, text)| {
        router.route(path, get(([(CONTENT_TYPE, media_type(path))], text)))
    })
}

fn media_type(path: &str) -> &'static str {
    match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    }
}
