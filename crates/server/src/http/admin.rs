//! The routes with which a trainer changes the server, in vLLM's and SGLang's forms, and those that it reads first.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{RawQuery, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use verbatim_program::{MAX_ADAPTER_RANK, MAX_ADAPTERS};

use super::exchange::Exchanges;
use super::routes::json;
use crate::served::Served;
use crate::{Error, Result};

/// What becomes of the open requests when the model stops.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Halt {
    /// They end at once. New ones are refused.
    Abort,
    /// They finish first. New ones are refused.
    Wait,
    /// They stand still, or finish first if their state is about to be lost. New ones wait.
    Keep,
}

/// What a sleeping model is to take back. It serves once it has been told of both.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct WakeTags {
    pub weights: bool,
    pub cache: bool,
}

/// Whoever loaded the model, and can change it. Each method blocks until its change has taken effect.
pub trait Control: Send + Sync {
    /// The open requests finish on the old weights, unless they are to be aborted.
    fn update_weights(&self, folder: &Path, aborts: bool) -> verbatim_core::Result<()>;
    fn load_adapter(&self, name: &str, folder: &Path, replaces: bool) -> verbatim_core::Result<()>;
    fn unload_adapter(&self, name: &str) -> verbatim_core::Result<()>;
    fn pause(&self, halt: Halt);
    fn resume(&self);
    /// Level 0 only stops. Level 1 also frees the cache and moves the weights to the host, and 2 frees both.
    fn sleep(&self, level: u8, halt: Halt) -> verbatim_core::Result<()>;
    fn wake(&self, tags: WakeTags) -> verbatim_core::Result<()>;
    /// These two do not block.
    fn is_paused(&self) -> bool;
    fn is_sleeping(&self) -> bool;
}

/// The means to change a server, and the folder under which the paths in its requests must lie.
#[derive(Clone)]
pub struct Admin {
    folder: PathBuf,
    control: Arc<dyn Control>,
}

/// One request to change the server.
struct Order {
    admin: Admin,
    served: Arc<Served>,
    query: Vec<(String, String)>,
    body: Vec<u8>,
}

type Action = fn(&Order) -> Result<Response>;

const ACTIONS: [(&str, Action); 8] = [
    ("/update_weights_from_disk", update_weights),
    ("/v1/load_lora_adapter", load_adapter),
    ("/v1/unload_lora_adapter", unload_adapter),
    ("/pause", pause),
    ("/resume", resume),
    ("/sleep", sleep),
    ("/wake_up", wake_up),
    ("/reset_prefix_cache", reset_prefix_cache),
];

pub(super) fn router(admin: Option<Admin>, exchanges: Arc<Exchanges>) -> Router<Arc<Served>> {
    let takes_adapters = admin.is_some();
    let info = async move |State(served): State<Arc<Served>>| json(&server_info(&served, takes_adapters));
    let mut router = Router::new()
        .route("/server_info", get(info))
        .route("/get_world_size", get(async || json(&json!({"world_size": 1}))));
    let Some(admin) = admin else { return router };
    for (path, action) in ACTIONS {
        let (admin, exchanges) = (admin.clone(), exchanges.clone());
        // A change goes on to its end even if the client leaves.
        let obey = async move |RawQuery(query): RawQuery, body: Body| {
            let (body, _share) = exchanges.intake.receive(body).await?;
            let query = form_urlencoded::parse(query.unwrap_or_default().as_bytes()).into_owned().collect();
            let order = Order { admin, served: exchanges.served.clone(), query, body };
            spawn_blocking(move || action(&order)).await.map_err(|_| Error::internal("the change failed"))?
        };
        router = router.route(path, post(obey));
    }
    let (paused, sleeping) = (admin.control.clone(), admin.control);
    router
        .route("/is_paused", get(async move || json(&json!({"is_paused": paused.is_paused()}))))
        .route("/is_sleeping", get(async move || json(&json!({"is_sleeping": sleeping.is_sleeping()}))))
}

/// The parts of vLLM's configuration that TRL reads. A null `weight_transfer_config` says that there is no NCCL sync.
fn server_info(served: &Served, takes_adapters: bool) -> Value {
    let profile = served.service.profile();
    let logprobs_mode = if profile.sampling.processed_logprobs { "processed_logprobs" } else { "raw_logprobs" };
    let lora_config = takes_adapters.then(|| json!({"max_lora_rank": MAX_ADAPTER_RANK, "max_loras": MAX_ADAPTERS}));
    json!({"vllm_config": {
        "model_config": {
            "model": profile.name,
            "max_model_len": profile.context,
            "dtype": "torch.bfloat16",
            "logprobs_mode": logprobs_mode,
            "return_sampling_mask": false,
        },
        "lora_config": lora_config,
        "weight_transfer_config": null,
        "parallel_config": {"data_parallel_size": 1},
    }})
}

impl Admin {
    /// The form of `folder` that [`new`](Self::new) takes. Fails unless it is a folder.
    pub fn resolve_folder(folder: &Path) -> io::Result<PathBuf> {
        folder.read_dir()?;
        folder.canonicalize()
    }

    pub fn new(folder: PathBuf, control: Arc<dyn Control>) -> Self {
        Self { folder, control }
    }

    /// The place that a request's `field` names, with links followed. A relative path starts at the admin's folder, or
    /// else where the server was started. The refusal does not say whether a place outside exists.
    fn locate(&self, field: &str, path: &Path) -> Result<PathBuf> {
        let mut places =
            [self.folder.join(path), path.to_owned()].into_iter().filter_map(|path| path.canonicalize().ok());
        let found = places.find(|place| place.starts_with(&self.folder));
        found.ok_or_else(|| Error::invalid(field, "must name something that lies under the server's --admin-dir"))
    }
}

impl Order {
    fn body<T: DeserializeOwned>(&self) -> Result<T> {
        let text =
            verbatim_checkpoint::decode_text(&self.body).ok_or_else(|| Error::invalid("body", "is not UTF-8"))?;
        serde_json::from_str(&text).map_err(|error| Error::invalid("body", error))
    }

    /// What each value of a query's parameter stands for, among these `choices`.
    fn all<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Vec<T>> {
        let choose = |(_, given): &(String, String)| {
            let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(given));
            let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
            found
                .map(|&(_, choice)| choice)
                .ok_or_else(|| Error::invalid(name, format!("must be {}", words.join(" or "))))
        };
        self.query.iter().filter(|(key, _)| key == name).map(choose).collect()
    }

    /// The same for a parameter with one value. The first of `choices` is its default.
    fn one<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        Ok(self.all(name, choices)?.pop().unwrap_or(choices[0].1))
    }

    fn halt(&self) -> Result<Halt> {
        self.one("mode", &[("abort", Halt::Abort), ("wait", Halt::Wait), ("keep", Halt::Keep)])
    }
}

/// SGLang's route, whose refusals also have `success` and `message`.
fn update_weights(order: &Order) -> Result<Response> {
    #[derive(Deserialize)]
    struct Update {
        model_path: PathBuf,
        #[serde(default)]
        abort_all_requests: bool,
        #[serde(default)]
        keep_pause: bool,
    }

    let Update { model_path, abort_all_requests, keep_pause } = order.body()?;
    let (folder, control) = (order.admin.locate("model_path", &model_path)?, &order.admin.control);
    control.update_weights(&folder, abort_all_requests)?;
    if keep_pause {
        control.pause(Halt::Keep);
    }
    Ok(json(&json!({
        "success": true,
        "message": "the new weights are loaded",
        "num_paused_requests": 0,
        "system_fingerprint": order.served.service.profile().fingerprint,
    })))
}

fn load_adapter(order: &Order) -> Result<Response> {
    #[derive(Deserialize)]
    struct Load {
        lora_name: String,
        lora_path: PathBuf,
        #[serde(default)]
        load_inplace: bool,
    }

    let Load { lora_name, lora_path, load_inplace } = order.body()?;
    order.admin.control.load_adapter(&lora_name, &order.admin.locate("lora_path", &lora_path)?, load_inplace)?;
    Ok(format!("Success: LoRA adapter '{lora_name}' added successfully.").into_response())
}

fn unload_adapter(order: &Order) -> Result<Response> {
    #[derive(Deserialize)]
    struct Unload {
        lora_name: String,
    }

    let Unload { lora_name } = order.body()?;
    order.admin.control.unload_adapter(&lora_name)?;
    Ok(format!("Success: LoRA adapter '{lora_name}' removed successfully.").into_response())
}

fn pause(order: &Order) -> Result<Response> {
    let clears_cache = order.one("clear_cache", &[("true", true), ("false", false), ("1", true), ("0", false)])?;
    order.admin.control.pause(order.halt()?);
    if clears_cache {
        order.served.service.engine().clear_cache();
    }
    Ok(json(&json!({"status": "paused"})))
}

fn resume(order: &Order) -> Result<Response> {
    order.admin.control.resume();
    Ok(json(&json!({"status": "resumed"})))
}

fn sleep(order: &Order) -> Result<Response> {
    let level = order.one("level", &[("1", 1), ("2", 2), ("0", 0)])?;
    order.admin.control.sleep(level, order.halt()?)?;
    Ok(json(&json!({"status": "sleeping", "level": level})))
}

fn wake_up(order: &Order) -> Result<Response> {
    let tags = order.all("tags", &[("weights", "weights"), ("kv_cache", "kv_cache")])?;
    let [weights, cache] = ["weights", "kv_cache"].map(|tag| tags.is_empty() || tags.contains(&tag));
    order.admin.control.wake(WakeTags { weights, cache })?;
    let status = if order.admin.control.is_sleeping() { "sleeping" } else { "awake" };
    Ok(json(&json!({"status": status, "tags": (!tags.is_empty()).then_some(tags)})))
}

fn reset_prefix_cache(order: &Order) -> Result<Response> {
    order.served.service.engine().clear_cache();
    Ok(json(&json!({"success": true})))
}
