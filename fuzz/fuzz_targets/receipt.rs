//! A receipt, as far as `replay` takes it before it runs the model: its settings, its grammar and each token's mask.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use verbatim::Receipt;
use verbatim_chat::Chat;

const VOCABULARY: usize = 256;

static CHAT: LazyLock<Chat> = LazyLock::new(|| {
    Chat::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata/text"), None, VOCABULARY).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(receipt) = Receipt::parse(&String::from_utf8_lossy(bytes)) {
        let _ = receipt.picks(VOCABULARY, Some(&CHAT));
    }
});
