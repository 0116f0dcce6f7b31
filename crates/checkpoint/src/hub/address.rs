//! A model's address on the hub, as it is copied from a browser.

/// Beside that of the endpoint.
const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];

/// The `owner/name[:TAG][@revision]` that `address` stands for, if it is that of a model or of one of its files.
pub(super) fn id_at(address: &str, endpoint: &str) -> Option<String> {
    fn without_scheme(address: &str) -> &str {
        address.split_once("://").map_or(address, |(_, rest)| rest).trim_end_matches('/')
    }
    let place = without_scheme(address.split(['?', '#']).next()?);
    let mut hosts = HOSTS.into_iter().chain([without_scheme(endpoint)]);
    let path = hosts.find_map(|host| place.strip_prefix(host)?.strip_prefix('/'))?;
    let parts: Vec<&str> = path.split('/').collect();
    let (owner, name, revision, file) = match parts[..] {
        ["datasets" | "spaces", ..] => return None,
        [owner, name] => (owner, name, "main", ""),
        [owner, name, "tree", revision] => (owner, name, revision, ""),
        [owner, name, "blob" | "resolve", revision, file] => (owner, name, revision, file),
        [owner, name, "blob" | "resolve", revision, .., file] if file.ends_with(".gguf") => {
            (owner, name, revision, file)
        }
        _ => return None,
    };
    let tag = if file.ends_with(".gguf") { format!(":{file}") } else { String::new() };
    let revision = if revision == "main" { String::new() } else { format!("@{}", revision.replace("%2F", "/")) };
    Some(format!("{owner}/{name}{tag}{revision}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_gives_its_id() {
        for (address, id) in [
            ("https://huggingface.co/a/b", Some("a/b")),
            ("https://huggingface.co/a/b/?library=transformers#usage", Some("a/b")),
            ("hf.co/a/b:Q8_0", Some("a/b:Q8_0")),
            ("http://mirror:81/hub/a/b/tree/main", Some("a/b")),
            ("huggingface.co/a/b/tree/refs%2Fpr%2F1", Some("a/b@refs/pr/1")),
            ("https://huggingface.co/a/b/blob/v2/config.json", Some("a/b@v2")),
            ("https://huggingface.co/a/b/resolve/main/q/b-Q8_0.gguf?download=true", Some("a/b:b-Q8_0.gguf")),
            ("https://huggingface.co/a/b/tree/main/another-model", None),
            ("https://huggingface.co/datasets/a", None),
            ("https://huggingface.com/a/b", None),
            ("a/b", None),
        ] {
            assert_eq!(super::id_at(address, "http://mirror:81/hub/").as_deref(), id, "{address}");
        }
    }
}
