//! Any bytes as the `config.json` of a quantised checkpoint, and after a zero byte a list of its tensors.
//!
//! A line of the list is `name dtype extents hex`, such as `gate.weight F32 2,64 0000803f`, whose bytes repeat to fill
//! the tensor. Mutating a safetensors file itself would only change weights, or break its offsets.

#![no_main]

use moekit::models::LoadOptions;
use moekit::models::internal::quantization_targets;
use moekit_fuzz::{FOLDER, load_with_and_run, write};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

const MAX_TENSOR_BYTES: usize = 1 << 18;

fn tensor(line: &str) -> Option<(&str, Dtype, Vec<usize>, Vec<u8>)> {
    let [name, dtype, extents, hex] = Vec::from_iter(line.split(' ')).try_into().ok()?;
    let dtype: Dtype = serde_json::from_value(dtype.into()).ok()?;
    let shape: Vec<usize> =
        extents.split_terminator(',').map(|extent| extent.parse().ok()).collect::<Option<_>>()?;
    let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &extent| bits.checked_mul(extent))?;
    let length = Some(bits / 8).filter(|&length| length <= MAX_TENSOR_BYTES)?;
    let digit = |letter: u8| char::from(letter).to_digit(16).unwrap_or(letter.into()) as u8;
    let pattern: Vec<_> =
        hex.as_bytes().as_chunks().0.iter().map(|&[high, low]| digit(high) << 4 ^ digit(low)).collect();
    let mut bytes = pattern.repeat(length.checked_div(pattern.len())? + 1);
    bytes.truncate(length);
    Some((name, dtype, shape, bytes))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let (config, list) = (parts.next().unwrap(), String::from_utf8_lossy(parts.next().unwrap_or_default()));
    write("config.json", config);
    // It is read if the config has no `quantization_config`, and then gives its key `quantization`.
    write("hf_quant_config.json", config);

    let mut tensors: Vec<_> = list.lines().filter_map(tensor).collect();
    tensors.sort_by_key(|tensor| tensor.0);
    tensors.dedup_by_key(|tensor| tensor.0);
    let views = tensors.iter().filter_map(|(name, dtype, shape, bytes)| {
        Some((name, TensorView::new(*dtype, shape.clone(), bytes).ok()?))
    });
    write("model.safetensors", &safetensors::serialize(views, None).unwrap_or_default());

    // The config's length picks the conversion, so that every fixture is a valid input as it is.
    let conversions = quantization_targets().map(|packing| LoadOptions::new().quantize(packing));
    let choices: Vec<_> = conversions.chain([LoadOptions::new().dequantize(), LoadOptions::new()]).collect();
    load_with_and_run(FOLDER.path(), &choices[config.len() % choices.len()]);
});
