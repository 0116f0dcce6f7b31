//! An entry of the prompt cache on disk, whatever its checksum.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = verbatim_engine::check_cache_file(bytes);
});
