//! Any bytes as the `config.json` of a quantised checkpoint, and after a zero byte as its safetensors file.

#![no_main]

use moekit::models::LoadOptions;
use moekit::models::internal::quantization_targets;
use moekit_fuzz::{FOLDER, load_with_and_run, write};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let config = parts.next().unwrap();
    write("config.json", config);
    // It is read if the config has no `quantization_config`, and then gives its key `quantization`.
    write("hf_quant_config.json", config);
    write("model.safetensors", parts.next().unwrap_or_default());
    // The config's length picks the conversion, so that every fixture is a valid input as it is.
    let conversions = quantization_targets().map(|packing| LoadOptions::new().quantize(packing));
    let choices: Vec<_> = conversions.chain([LoadOptions::new().dequantize(), LoadOptions::new()]).collect();
    load_with_and_run(FOLDER.path(), &choices[config.len() % choices.len()]);
});
