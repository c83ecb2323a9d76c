//! Any bytes as a GGUF file.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| moekit_fuzz::load_and_run(&moekit_fuzz::write(
    "model.gguf",
    bytes
)));
