//! The three requests that a download needs: list a revision, describe a file, read a file.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::Hub;
use super::cache::is_hex;
use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A mirror may fetch a whole file before it sends the first byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 5;

#[derive(Debug)]
pub(super) enum Failure {
    /// Worth trying again.
    Unreachable(String),
    Refused(String),
    Local(Error),
}

pub(super) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn about(self, model: &str) -> Error {
        match self {
            Self::Unreachable(cause) | Self::Refused(cause) => {
                Error::Hub { model: model.escape_debug().to_string(), cause }
            }
            Self::Local(error) => error,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

/// What the hub says a file holds.
pub(super) struct Description {
    /// In hexadecimal: the SHA-256 of a large file, or the Git hash of a small one.
    pub hash: String,
    pub size: u64,
}

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    id: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, id: &'a str) -> Self {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but the alternative takes minutes to build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let mut config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("verbatim/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files come from another host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT));
        let endpoint = hub.endpoint.trim_end_matches('/');
        if endpoint.parse::<Uri>().is_ok_and(|uri| matches!(uri.host(), Some("127.0.0.1" | "localhost" | "[::1]"))) {
            config = config.proxy(None);
        }
        Self { agent: config.build().into(), endpoint, token: hub.token.as_deref(), id }
    }

    /// The commit that `revision` stands for, and the names of its files.
    pub fn list(&self, revision: &str) -> Result<(String, Vec<String>)> {
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, self.id, escape(revision));
        let body = self.send(self.agent.get(url))?.body_mut().read_to_vec().map_err(|cause| self.unreachable(cause))?;
        let Listing { sha, siblings } = serde_json::from_slice(&body)
            .map_err(|_| Failure::Unreachable(format!("{} does not answer as a hub does", self.host())))?;
        Ok((sha, siblings.into_iter().map(|sibling| sibling.rfilename).collect()))
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Description> {
        let mut url = self.file_url(commit, name);
        // The hash is in the hub's own answer, so only redirects within the hub are followed.
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            let either = |linked, own| header(&response, linked).or_else(|| header(&response, own));
            if let Some(path) = header(&response, "location").filter(|to| to.starts_with('/')) {
                url = format!("{}{path}", self.origin());
                continue;
            }
            let hash = either("x-linked-etag", "etag").map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
            match hash.filter(|hash| is_hex(hash, 40) || is_hex(hash, 64)).zip(size) {
                Some((hash, size)) => return Ok(Description { hash: hash.to_owned(), size }),
                None => break,
            }
        }
        Err(Failure::Refused(format!("the hub gave no hash and size for {name}")))
    }

    /// The file from byte `start` on, or from 0 if the server cannot resume. Returns which.
    pub fn read(&self, commit: &str, name: &str, start: u64) -> Result<(u64, impl Read + use<>)> {
        let request = self.agent.get(self.file_url(commit, name));
        let response =
            self.send(if start > 0 { request.header("range", format!("bytes={start}-")) } else { request })?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    fn file_url(&self, commit: &str, name: &str) -> String {
        format!(
            "{}/{}/resolve/{commit}/{}",
            self.endpoint,
            self.id,
            name.split('/').map(escape).collect::<Vec<_>>().join("/")
        )
    }

    /// The endpoint without its path.
    fn origin(&self) -> &str {
        self.endpoint.match_indices('/').nth(2).map_or(self.endpoint, |(slash, _)| &self.endpoint[..slash])
    }

    /// The endpoint for messages: without any password.
    fn host(&self) -> &str {
        self.endpoint.rsplit('@').next().unwrap_or_default()
    }

    fn unreachable(&self, cause: ureq::Error) -> Failure {
        Failure::Unreachable(format!("cannot reach {}: {cause}", self.host()))
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|cause| self.unreachable(cause))?;
        let (status, page) = (response.status().as_u16(), format!("{}/{}", self.host(), self.id));
        let advice = if self.token.is_some() { "check that HF_TOKEN has access to it" } else { "set HF_TOKEN" };
        Err(Failure::Refused(match (status, header(&response, "x-error-code")) {
            (..=399, _) => return Ok(response),
            (408 | 429 | 500.., _) => return Err(Failure::Unreachable(format!("{} answered {status}", self.host()))),
            (_, Some("GatedRepo")) => format!("the model is gated: accept its terms at {page}, then {advice}"),
            (_, Some("RevisionNotFound")) => format!("{page} has no such revision"),
            (_, Some("EntryNotFound")) => format!("{page} lacks a file that its index names"),
            (401 | 403 | 404, _) => {
                format!("it is not a folder, and {page} does not exist or is private ({status}); if private, {advice}")
            }
            _ => format!("{} answered {status}", self.host()),
        }))
    }
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// `text` as one segment of a URL's path.
fn escape(text: &str) -> String {
    let escape_byte = |byte: u8| match byte {
        b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'-' | b'_' | b'.' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escape_byte).collect()
}
