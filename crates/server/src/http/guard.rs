//! Who gets in. A web page can make a browser send requests to a local port, or rebind its own name to it, so Host and
//! Origin are checked even with no key.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha2::{Digest, Sha256};

use super::Options;
use crate::{Error, Result};

pub(super) struct Guard {
    /// Digests, so that the time a comparison takes says nothing about a key.
    keys: Vec<[u8; 32]>,
    hosts: Vec<String>,
    origins: Vec<String>,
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

    /// The origin to name in CORS headers: only one that was asked for.
    pub(super) fn cors_origin(&self, headers: &HeaderMap) -> Option<HeaderValue> {
        header(headers, ORIGIN).filter(|origin| is_listed(&self.origins, origin)).and(headers.get(ORIGIN).cloned())
    }

    pub(super) fn check_source(&self, headers: &HeaderMap) -> Result<()> {
        let host = header(headers, HOST);
        if host.is_some_and(|host| !self.allows_host(host)) {
            return Err(Error::rejected(403, "this Host is not allowed; add it with --allowed-host"));
        }
        let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, authority)| Some(authority) == host);
        if header(headers, ORIGIN).is_some_and(|origin| !is_own(origin) && !is_listed(&self.origins, origin)) {
            return Err(Error::rejected(403, "this Origin is not allowed; add it with --allowed-origin"));
        }
        let kind = header(headers, CONTENT_TYPE).unwrap_or_default().to_ascii_lowercase();
        if kind.starts_with("text/") || kind.starts_with("multipart/") {
            return Err(Error::rejected(415, "the Content-Type must be application/json"));
        }
        Ok(())
    }

    /// An address cannot be rebound, so every one is allowed.
    fn allows_host(&self, host: &str) -> bool {
        let allows =
            |name: &str| name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || is_listed(&self.hosts, name);
        is_listed(&self.hosts, host) || host.parse::<Authority>().is_ok_and(|authority| allows(authority.host()))
    }

    /// The key may come as a bearer token, in `x-api-key`, or from a browser as the password of Basic authentication.
    pub(super) fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let authorization = header(headers, AUTHORIZATION).and_then(|value| value.split_once(' '));
        let authorization =
            authorization.and_then(|(scheme, credentials)| match scheme.to_ascii_lowercase().as_str() {
                "bearer" => Some(credentials.trim().as_bytes().to_vec()),
                "basic" => {
                    STANDARD.decode(credentials).ok()?.splitn(2, |&byte| byte == b':').nth(1).map(<[u8]>::to_vec)
                }
                _ => None,
            });
        let mut given = authorization.as_deref().into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        if self.keys.is_empty() || given.any(|key| self.keys.contains(&Sha256::digest(key).into())) {
            return Ok(());
        }
        Err(Error::rejected(401, "the API key is missing or wrong"))
    }
}
