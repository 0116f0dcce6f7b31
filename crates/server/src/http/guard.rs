//! Who gets in. A web page can make a browser send requests to a local port, or rebind its own name to it, so Host and
//! Origin are checked even with no key.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha2::{Digest, Sha256};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::Options;
use crate::{Error, Result};

/// The longest name that DNS has.
const MAX_HOST_BYTES: usize = 255;

pub(super) struct Guard {
    /// Digests, so that the time a comparison takes says nothing about a key.
    keys: Vec<[u8; 32]>,
    hosts: Vec<String>,
    origins: Vec<String>,
}

/// The API key that a request was let in with. A server with no keys tells no clients apart.
#[derive(Clone, Copy, Default)]
pub(super) struct Key(Option<[u8; 32]>);

impl Key {
    pub(super) fn digest(&self) -> Option<&[u8]> {
        self.0.as_ref().map(<[u8; 32]>::as_slice)
    }
}

fn header(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("\u{FFFD}"))
}

fn is_listed(list: &[String], item: &str) -> bool {
    list.iter().any(|listed| listed == "*" || listed.trim_end_matches('/').eq_ignore_ascii_case(item))
}

impl Guard {
    pub(super) fn new(options: &Options) -> Self {
        // No browser can reach a Unix socket, and clients make up a name for it.
        let own = if options.unix_socket.is_some() { "*" } else { &options.host };
        Self {
            keys: options.api_keys.iter().map(|key| Sha256::digest(key).into()).collect(),
            hosts: options.allowed_hosts.iter().cloned().chain(["localhost".to_owned(), own.to_owned()]).collect(),
            origins: options.allowed_origins.clone(),
        }
    }

    /// Gives CORS headers to the origins that were listed. `None` if there are none.
    pub(super) fn cors(&self) -> Option<CorsLayer> {
        let origins = Some(self.origins.clone()).filter(|origins| !origins.is_empty())?;
        let listed =
            AllowOrigin::predicate(move |origin, _| origin.to_str().is_ok_and(|name| is_listed(&origins, name)));
        let cors = CorsLayer::new().allow_origin(listed).allow_methods([Method::GET, Method::POST]);
        Some(cors.allow_headers(AllowHeaders::mirror_request()))
    }

    pub(super) fn check_host(&self, headers: &HeaderMap) -> Result<()> {
        let Some(host) = header(headers, HOST).filter(|host| !self.allows_host(host)) else { return Ok(()) };
        let authority = host.parse::<Authority>().ok().filter(|_| host.len() <= MAX_HOST_BYTES);
        let name = authority.as_ref().map_or("NAME", Authority::host);
        Err(Error::rejected(403, format!("this Host is not allowed; start the server with --allowed-host {name}")))
    }

    pub(super) fn check_origin(&self, headers: &HeaderMap) -> Result<()> {
        let host = header(headers, HOST);
        let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, authority)| Some(authority) == host);
        if header(headers, ORIGIN).is_some_and(|origin| !is_own(origin) && !is_listed(&self.origins, origin)) {
            return Err(Error::rejected(403, "this Origin is not allowed; add it with --allowed-origin"));
        }
        Ok(())
    }

    /// An address cannot be rebound, so every one is allowed.
    fn allows_host(&self, host: &str) -> bool {
        let allows =
            |name: &str| name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || is_listed(&self.hosts, name);
        is_listed(&self.hosts, host) || host.parse::<Authority>().is_ok_and(|authority| allows(authority.host()))
    }

    /// The key may come as a bearer token, in `x-api-key`, or as the password of Basic authentication.
    pub(super) fn check_key(&self, headers: &HeaderMap) -> Result<Key> {
        let authorization = header(headers, AUTHORIZATION).and_then(|value| value.split_once(' '));
        let authorization =
            authorization.and_then(|(scheme, credentials)| match scheme.to_ascii_lowercase().as_str() {
                "bearer" => Some(credentials.trim().as_bytes().to_vec()),
                "basic" => {
                    STANDARD.decode(credentials).ok()?.splitn(2, |&byte| byte == b':').nth(1).map(<[u8]>::to_vec)
                }
                _ => None,
            });
        let given = authorization.as_deref().into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        let known = given.map(|key| <[u8; 32]>::from(Sha256::digest(key))).find(|digest| self.keys.contains(digest));
        if known.is_none() && !self.keys.is_empty() {
            return Err(Error::rejected(401, "the API key is missing or wrong"));
        }
        Ok(Key(known))
    }
}

/// A page can send these types without asking first.
pub(super) fn check_content_type(headers: &HeaderMap) -> Result<()> {
    let kind = header(headers, CONTENT_TYPE).unwrap_or_default().to_ascii_lowercase();
    if kind.starts_with("text/") || kind.starts_with("multipart/") {
        return Err(Error::rejected(415, "the Content-Type must be application/json"));
    }
    Ok(())
}
