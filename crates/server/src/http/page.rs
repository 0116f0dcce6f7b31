//! The page at `/`, embedded in the binary.

use axum::Router;

pub(super) fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
}
