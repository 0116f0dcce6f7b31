//! The variables of Hugging Face's own tools, read as `huggingface_hub` reads them.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use regex_lite::{Captures, Regex};

use super::{Hub, ollama};
use crate::TextFile;

/// A mirror may fetch a whole file before it sends the first byte.
const USUAL_TIMEOUT: Duration = Duration::from_secs(120);

impl Hub {
    /// Follows the variables and the saved token of Hugging Face's own tools.
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok(), etcetera::home_dir().ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>, user_home: Option<PathBuf>) -> Self {
        let text = |name| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let path = |name| text(name).map(|value| expand(&value, &variable, user_home.as_deref()));
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")))?;
            Some(TextFile::read(&file).ok()?.text.trim().to_owned()).filter(|token| !token.is_empty())
        };
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let timeout = |name| match text(name).and_then(|value| value.parse::<u32>().ok()) {
            None | Some(0) => USUAL_TIMEOUT,
            Some(seconds) => Duration::from_secs(seconds.into()),
        };
        let usual_stores =
            user_home.iter().map(|home| home.join(".ollama/models")).chain([ollama::SERVICE_STORE.into()]);
        Self {
            ollama_stores: path("OLLAMA_MODELS").map_or_else(|| usual_stores.collect(), |store| vec![store]),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: cache.or_else(|| Some(home.as_ref()?.join("hub"))),
            token: token.filter(|_| !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on)),
            offline: text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE")).is_some_and(is_on),
            question_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            uses_links: !text("HF_HUB_DISABLE_SYMLINKS").is_some_and(is_on),
        }
    }
}

/// Replaces a leading `~`, and each `$NAME` or `${NAME}` that is set. Unit files and `.env` files leave these in.
fn expand(path: &str, variable: impl Fn(&str) -> Option<String>, user_home: Option<&Path>) -> PathBuf {
    let reference = Regex::new(r"\$(\w+|\{[^}]*\})").expect("the pattern is valid");
    let value_of =
        |found: &Captures| variable(found[1].trim_matches(['{', '}'])).unwrap_or_else(|| found[0].to_owned());
    let path = PathBuf::from(reference.replace_all(path, value_of).into_owned());
    match (path.strip_prefix("~"), user_home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use super::Hub;

    fn hub(variables: &[(&str, &str)], home: Option<PathBuf>) -> Hub {
        Hub::from_variables(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, v)| (*v).to_owned()), home)
    }

    #[test]
    fn the_cache_is_where_hugging_faces_tools_have_it() {
        let cases: [(&[(&str, &str)], &str); 7] = [
            (&[("HF_HOME", "")], "/home/me/.cache/huggingface/hub"),
            (&[("HF_HOME", "~")], "/home/me/hub"),
            (&[("HF_HOME", "~/h"), ("XDG_CACHE_HOME", "~/x")], "/home/me/h/hub"),
            (&[("HF_HOME", "~/h"), ("HUGGINGFACE_HUB_CACHE", "/old")], "/old"),
            (&[("HUGGINGFACE_HUB_CACHE", "/old"), ("HF_HUB_CACHE", "~/c")], "/home/me/c"),
            (&[("HF_HOME", "$DISK/${USER}s/$UNSET"), ("DISK", "/big"), ("USER", "me")], "/big/mes/$UNSET/hub"),
            (&[("XDG_CACHE_HOME", "$DISK"), ("DISK", "/big")], "/big/huggingface/hub"),
        ];
        for (variables, expected) in cases {
            assert_eq!(hub(variables, Some("/home/me".into())).cache.unwrap(), Path::new(expected));
        }
    }

    #[test]
    fn tokens_rank_as_in_hugging_faces_tools() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "\u{feff}saved\r\n").unwrap();
        let token =
            |more: &[(&str, &str)]| hub(&[&[("HF_HOME", home.path().to_str().unwrap())], more].concat(), None).token;
        assert_eq!(token(&[]).unwrap(), "saved");
        assert_eq!(token(&[("HUGGING_FACE_HUB_TOKEN", "old")]).unwrap(), "old");
        assert_eq!(token(&[("HUGGING_FACE_HUB_TOKEN", "old"), ("HF_TOKEN", "given")]).unwrap(), "given");
        assert_eq!(token(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), None);
        assert_eq!(token(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "yes"), ("HF_TOKEN", "given")]), None);
    }

    #[test]
    fn timeouts_and_links_follow_their_variables() {
        let read = |variables: &[(&str, &str)]| {
            let hub = hub(variables, None);
            (hub.question_timeout.as_secs(), hub.download_timeout.as_secs(), hub.uses_links)
        };
        assert_eq!(read(&[("HF_HUB_ETAG_TIMEOUT", "0"), ("HF_HUB_DOWNLOAD_TIMEOUT", "900")]), (120, 900, true));
        assert_eq!(read(&[("HF_HUB_ETAG_TIMEOUT", "2"), ("HF_HUB_DISABLE_SYMLINKS", "ON")]), (2, 120, false));
    }

    #[test]
    fn either_variable_means_offline_and_the_hubs_own_decides() {
        assert!(
            hub(&[("HF_HUB_OFFLINE", "True")], None).offline && hub(&[("TRANSFORMERS_OFFLINE", "1")], None).offline
        );
        assert!(!hub(&[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")], None).offline);
    }
}
