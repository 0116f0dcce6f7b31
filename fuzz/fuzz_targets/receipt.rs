//! A file of receipts, replies or streams, through all of `replay` but the model: its request, its grammar, each token's
//! mask, and the reply that is written again and compared.

#![no_main]

use std::path::Path;
use std::sync::{Arc, LazyLock};

use verbatim_chat::Chat;

const VOCABULARY: usize = 256;

static CHAT: LazyLock<Arc<Chat>> = LazyLock::new(|| {
    Chat::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata/text"), None, VOCABULARY).unwrap().into()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbatim::fuzz_receipts(&String::from_utf8_lossy(bytes), &CHAT, VOCABULARY);
});
