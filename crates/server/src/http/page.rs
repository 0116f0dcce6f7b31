//! The page at `/`, embedded in the binary.

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";

macro_rules! file_of_page {
    ($name:literal, $kind:expr) => {
        (concat!("/page/", $name), $kind, include_str!(concat!("../../page/", $name)))
    };
}

/// The path, the type and the text of each.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    file_of_page!("style.css", "text/css; charset=utf-8"),
    file_of_page!("api.js", SCRIPT),
    file_of_page!("card.js", SCRIPT),
    file_of_page!("chat.js", SCRIPT),
    file_of_page!("dom.js", SCRIPT),
    file_of_page!("images.js", SCRIPT),
    file_of_page!("main.js", SCRIPT),
    file_of_page!("markdown.js", SCRIPT),
    file_of_page!("reply.js", SCRIPT),
    file_of_page!("status.js", SCRIPT),
    file_of_page!("store.js", SCRIPT),
    file_of_page!("vendor/marked.js", SCRIPT),
    file_of_page!("vendor/marked.LICENSE", TEXT),
    file_of_page!("vendor/purify.js", SCRIPT),
    file_of_page!("vendor/purify.LICENSE", TEXT),
];

/// Nothing from elsewhere, and no way for a string to become markup but through the sanitiser.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types dompurify";

/// These need no key: they are the same on every server, and the page is where a key is typed.
pub(super) fn has_file(path: &str) -> bool {
    FILES.iter().any(|&(own, ..)| own == path)
}

pub(super) fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
