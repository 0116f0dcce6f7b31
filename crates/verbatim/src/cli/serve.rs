//! `verbatim serve`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use verbatim_core::Service;
use verbatim_ranks::{Alarm, Ending};
use verbatim_server::Admin;

use super::DEFAULT_MODEL;
use super::signals::ExitOnSignal;
use crate::model::Serving;
use crate::options::SamplingOptions;
use crate::{Model, Options, ranks};

/// Once a rank is lost, the server answers 503 for this long before it exits, so that clients and probes learn of it.
const LAST_ANSWERS: Duration = Duration::from_secs(5);

#[derive(Args)]
#[group(id = "serving")]
pub struct Command {
    /// A folder, a GGUF file, a Hugging Face id (`owner/name[:QUANT][@revision]`) or a model in Ollama's store
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// Another way to give MODEL
    #[arg(long = "model", value_name = "MODEL", conflicts_with = "model")]
    model_flag: Option<String>,
    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes a free port, which the log gives
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Listen on an owner-only socket instead of a port
    #[arg(long, value_name = "PATH", conflicts_with_all = ["host", "port"])]
    unix_socket: Option<PathBuf>,
    /// The id in /v1/models [default: MODEL]
    #[arg(long, visible_alias = "served-model-name", value_name = "ID")]
    name: Option<String>,
    /// Require this key. May be repeated
    #[arg(long, value_name = "KEY", env = "VERBATIM_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Vec<String>,
    /// Require one of the keys in this file, which has one on each line
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Also answer to this Host. May be repeated
    #[arg(long, value_name = "HOST")]
    allowed_host: Vec<String>,
    /// Also answer pages from this Origin. May be repeated
    #[arg(long, value_name = "ORIGIN")]
    allowed_origin: Vec<String>,
    /// Let clients change the weights, load adapters, and pause the model. They may name only what lies in this folder
    #[arg(long, value_name = "DIR")]
    pub admin_dir: Option<PathBuf>,
    /// Least time between a streamed reply's events, which then carry several tokens
    #[arg(long, value_name = "MS", default_value_t = 0)]
    stream_interval_ms: u16,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub(super) sampling: SamplingOptions,
}

impl Command {
    pub fn model(&self) -> &str {
        self.model_flag.as_ref().unwrap_or(&self.model)
    }

    pub fn run(self, while_loading: ExitOnSignal) -> Result<()> {
        let source = self.model().to_owned();
        let Options { device, weights, engine, .. } = &self.options;
        if device.is_follower() {
            return ranks::follow(&source, device, weights, engine);
        }
        let mut api_keys = self.api_key;
        if let Some(path) = &self.api_key_file {
            api_keys.extend(read_keys(path).with_context(|| format!("cannot use the key file {}", path.display()))?);
        }
        let resolve = |folder: &Path| {
            Admin::resolve_folder(folder).with_context(|| format!("cannot use {} as --admin-dir", folder.display()))
        };
        let admin_folder = self.admin_dir.as_deref().map(resolve).transpose()?;
        let mut listening = verbatim_server::Options {
            host: self.host,
            port: self.port,
            unix_socket: self.unix_socket,
            api_keys,
            allowed_hosts: self.allowed_host,
            allowed_origins: self.allowed_origin,
            stream_interval: Duration::from_millis(self.stream_interval_ms.into()),
            admin: None,
        };
        match listening.check_address() {
            Err(error) if error.kind() == ErrorKind::AddrInUse && listening.unix_socket.is_none() => {
                bail!("{error}; choose another with --port")
            }
            checked => checked?,
        }
        let name = self.name.as_deref().unwrap_or(&source);
        let serving = Serving { name, sampling: self.sampling.into(), can_change: admin_folder.is_some() };
        let (model, controller) = Model::load_as(&source, &self.options, serving)?;
        listening.admin = admin_folder.map(|folder| Admin::new(folder, Arc::new(controller)));
        // From here a signal lets the open requests finish.
        drop(while_loading);
        let Model { service, alarm, .. } = model;
        if let Some(alarm) = alarm.clone() {
            let service = service.clone();
            thread::Builder::new().spawn(move || stop_if_a_rank_is_lost(&alarm, &service))?;
        }
        verbatim_server::serve(service, listening)?;
        match alarm.and_then(|alarm| alarm.wait_for(Duration::ZERO)) {
            Some(Ending::Failed(cause)) => bail!("rank 0 stops: {cause}"),
            Some(Ending::Finished) | None => Ok(()),
        }
    }
}

/// The model cannot run without all its ranks, so the server exits for its supervisor to start them again.
fn stop_if_a_rank_is_lost(alarm: &Alarm, service: &Service) {
    if let Ending::Failed(cause) = alarm.wait() {
        tracing::error!("{cause}; stopping in {LAST_ANSWERS:?}");
        service.drain();
        thread::sleep(LAST_ANSWERS);
        drop(signal_hook::low_level::raise(signal_hook::consts::SIGTERM));
    }
}

/// A file with no key is an error, since it would leave the server open.
fn read_keys(path: &Path) -> Result<Vec<String>> {
    let text = verbatim_checkpoint::TextFile::read(path)?.text;
    let lines = text.split(['\r', '\n']).map(str::trim);
    let keys: Vec<String> = lines.filter(|line| !line.is_empty()).map(str::to_owned).collect();
    ensure!(!keys.is_empty(), "it holds no key");
    Ok(keys)
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_are_read_as_editors_save_them() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}first\r\n\r\n second \r\n").unwrap();
        assert_eq!(super::read_keys(file.path()).unwrap(), ["first", "second"]);
        std::fs::write(&file, "first\rsecond\r").unwrap();
        assert_eq!(super::read_keys(file.path()).unwrap(), ["first", "second"]);
        std::fs::write(&file, "\u{feff}\r\n").unwrap();
        assert!(super::read_keys(file.path()).is_err());
    }
}
