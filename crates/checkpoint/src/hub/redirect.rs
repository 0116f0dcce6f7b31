//! Where a redirect leads, and whether that is still the hub.

use std::fmt;

use ureq::http::Uri;

/// The server that a URL names. It holds no password and no signed query, so messages may show it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Origin {
    is_secure: bool,
    host: String,
    /// `None` for the scheme's own.
    port: Option<u16>,
}

impl Origin {
    /// `None` unless `url` is an absolute HTTP or HTTPS one.
    pub fn of(url: &Uri) -> Option<Self> {
        let (is_secure, usual_port) = match url.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        let port = url.port_u16().filter(|&port| port != usual_port);
        Some(Self { is_secure, host: url.host()?.to_ascii_lowercase(), port })
    }

    pub fn is_loopback(&self) -> bool {
        matches!(self.host.as_str(), "127.0.0.1" | "localhost" | "[::1]")
    }

    /// Whether a token for this server may go to `other`, which is the same one, or the same after a move to HTTPS.
    pub fn vouches_for(&self, other: &Self) -> bool {
        self.host == other.host && self.port == other.port && (other.is_secure || !self.is_secure)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}://{}", if self.is_secure { "https" } else { "http" }, self.host)?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

/// The URL that the `Location` header in an answer from `base` stands for.
pub(super) fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let on_same_server = |path: &str| format!("{scheme}://{authority}{path}").parse::<Uri>().ok();
    let target: Uri = match location.split('/').next() {
        _ if location.starts_with("//") => format!("{scheme}:{location}").parse().ok()?,
        Some("") => return on_same_server(location),
        Some(start) if start.ends_with(':') => location.parse().ok()?,
        _ => return on_same_server(&join(base.path(), location)),
    };
    // A mirror behind a proxy may not know that it is reached by HTTPS. The server's own URL also keeps any password.
    if Origin::of(&target)?.vouches_for(&Origin::of(base)?) {
        return on_same_server(target.path_and_query()?.as_str());
    }
    Some(target)
}

/// The path that `relative` names from the folder of `path`.
fn join(path: &str, mut relative: &str) -> String {
    fn parent(path: &str) -> &str {
        path.rsplit_once('/').map_or("", |(parent, _)| parent)
    }
    let mut folder = parent(path);
    while let Some(rest) = relative.strip_prefix("../") {
        (folder, relative) = (parent(folder), rest);
    }
    format!("{folder}/{}", relative.trim_start_matches("./"))
}

#[cfg(test)]
mod tests {
    use super::{Origin, resolve};

    #[test]
    fn locations_are_resolved_and_never_leave_https_for_the_same_server() {
        let base = "https://me:word@hub.test/a/b/c".parse().unwrap();
        let cases = [
            ("/x?y=1", "https://me:word@hub.test/x?y=1"),
            ("./d", "https://me:word@hub.test/a/b/d"),
            ("../../../d", "https://me:word@hub.test/d"),
            ("http://HUB.test:80/x", "https://me:word@hub.test/x"),
            ("//storage.test/x", "https://storage.test/x"),
            ("http://hub.test:9000/x", "http://hub.test:9000/x"),
        ];
        for (location, expected) in cases {
            assert_eq!(resolve(&base, location).unwrap().to_string(), expected);
        }
        assert_eq!(resolve(&base, "ftp://hub.test/x"), None);
    }

    #[test]
    fn a_token_follows_a_move_to_https_and_no_other() {
        let origin = |url: &str| Origin::of(&url.parse().unwrap()).unwrap();
        assert!(origin("http://hub.test").vouches_for(&origin("https://hub.test:443")));
        for other in ["http://hub.test", "https://hub.test:8443", "https://storage.hub.test"] {
            assert!(!origin("https://hub.test").vouches_for(&origin(other)), "{other}");
        }
    }
}
