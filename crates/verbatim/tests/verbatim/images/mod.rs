//! Images from the request to the reply, on tiny vision models. `tools/goldens/image_prompts.py` wrote their text side.

mod exactness;
mod limits;
mod prompts;
mod ways_in;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;
use verbatim::Image;

use crate::support::{Server, copy_folder, testdata};

const CHAT: &str = "/v1/chat/completions";
const QWEN: &str = "qwen3_5_vl";
const GEMMA: &str = "gemma4_vl";
const FAMILIES: [&str; 3] = [QWEN, GEMMA, "idefics3"];

/// A tiny vision model with its text side, in a folder of its own.
struct Seer {
    model: String,
    scratch: TempDir,
}

impl Seer {
    fn new(name: &str) -> Self {
        Self::with_text_side(name, &testdata().join("vision-text"))
    }

    fn with_text_side(name: &str, text_side: &Path) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join(name);
        for part in [testdata().join("vision").join(name), text_side.join("tokenizer"), text_side.join(name)] {
            copy_folder(part.to_str().unwrap(), &folder);
        }
        Self { model: folder.display().to_string(), scratch }
    }

    fn serve(&self, flags: &[&str]) -> Server {
        Server::start(&[&[self.model.as_str(), "--threads", "1"], flags].concat())
    }

    /// Writes a file beside the model, and gives its path.
    fn save(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.scratch.path().join(name), contents).unwrap();
        self.scratch.path().join(name).display().to_string()
    }
}

fn path_of(name: &str) -> PathBuf {
    testdata().join("images/files").join(name)
}

fn file(name: &str) -> Image {
    Image::new(fs::read(path_of(name)).unwrap()).unwrap()
}

fn png(width: u32, height: u32, (colours, depth): (png::ColorType, png::BitDepth), samples: &[u8]) -> Image {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width, height);
    encoder.set_color(colours);
    encoder.set_depth(depth);
    encoder.set_compression(png::Compression::NoCompression);
    encoder.write_header().unwrap().write_image_data(samples).unwrap();
    Image::new(bytes).unwrap()
}

/// Upright stripes in black and white, which are the bits of `pattern`.
fn stripes(width: u32, height: u32, pattern: u8) -> Image {
    let samples = vec![pattern; (width.div_ceil(8) * height) as usize];
    png(width, height, (png::ColorType::Grayscale, png::BitDepth::One), &samples)
}

fn part(image: &Image) -> Value {
    json!({"type": "image_url", "image_url": {"url": image}})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn user(parts: impl IntoIterator<Item = Value>) -> Value {
    json!({"role": "user", "content": Value::from_iter(parts)})
}

fn with(body: &Value, more: Value) -> Value {
    body.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()).collect()
}

/// A seeded request for a short reply with a receipt.
fn ask(messages: impl IntoIterator<Item = Value>) -> Value {
    json!({"messages": Value::from_iter(messages), "max_tokens": 4, "ignore_eos": true, "seed": 1, "receipt": true})
}

fn about(image: &Image) -> Value {
    ask([user([text("Look: "), part(image), text("What is it?")])])
}

/// All that must not depend on how a request was served, or on which API it came through.
fn bits(reply: &Value) -> [Value; 4] {
    let receipt = &reply["verbatim"]["receipt"];
    assert!(receipt["logprobs_sha256"].is_string(), "{reply}");
    ["logprobs_sha256", "token_ids", "prompt_token_ids", "prompt_pictures"].map(|field| receipt[field].clone())
}

fn pictures(reply: &Value) -> &[Value] {
    reply["verbatim"]["receipt"]["prompt_pictures"].as_array().map_or(&[], Vec::as_slice)
}

fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// The message of a request that must get a 400.
#[track_caller]
fn refusal(server: &Server, route: &str, body: &Value) -> String {
    let (status, reply) = server.exchange("POST", route, &body.to_string());
    assert_eq!(status, 400, "{reply:.300}");
    serde_json::from_str::<Value>(&reply).unwrap()["error"]["message"].as_str().unwrap().to_owned()
}

fn metric(server: &Server, name: &str) -> f64 {
    let (_, metrics) = server.exchange("GET", "/metrics", "");
    let line = metrics.lines().find(|line| line.starts_with(name)).unwrap_or_else(|| panic!("no {name}"));
    line.rsplit(' ').next().unwrap().parse().unwrap()
}
