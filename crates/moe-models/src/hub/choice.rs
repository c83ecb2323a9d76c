//! Choosing one model among a repository's GGUF files, by their names.

use super::Result;
use super::reference::GGUF_EXTENSION;

/// As in llama.cpp.
const DEFAULT_QUANTIZATION: &str = "Q4_K_M";

/// The first file of each GGUF model among `files`.
pub fn models(files: &[String]) -> Vec<String> {
    let first = |file: &String| split_name(file).map_or(file.clone(), |(stem, count)| split(stem, 1, count));
    let mut models: Vec<_> = files.iter().filter(|file| is_model(file)).map(first).collect();
    models.sort();
    models.dedup();
    models
}

/// A GGUF file may also be an image encoder, or the statistics for quantising. A model that was quantised with those
/// may have `imatrix` in its name too, but then beside its quantisation.
fn is_model(file: &str) -> bool {
    let name = file.to_ascii_lowercase();
    let is_quantization =
        |word: &str| matches!(word.trim_start_matches('i').as_bytes(), [b'q', b'1'..=b'8', b'_', ..]);
    let is_statistics = name.ends_with("imatrix.gguf") && !name.split(['-', '.', '/']).any(is_quantization);
    file.ends_with(GGUF_EXTENSION) && !name.contains("mmproj") && !is_statistics
}

/// The one of `models` that has `quantization`. Without that, it is the only one or else the usual one.
pub fn choose(models: &[String], quantization: Option<&str>) -> Result<String> {
    if let ([only], None) = (models, quantization) {
        return Ok(only.clone());
    }
    let wanted = quantization.unwrap_or(DEFAULT_QUANTIZATION);
    let mut matching: Vec<_> = models.iter().filter(|file| has_word(file, wanted)).cloned().collect();
    // `UD-Q4_K_M` is another quantisation than `Q4_K_M`, but stands in for it where it is alone.
    let is_plain = |file: &String| !has_word(file, &format!("UD-{wanted}"));
    if matching.iter().any(is_plain) {
        matching.retain(is_plain);
    }
    let (cause, others) = match matching.as_slice() {
        [only] => return Ok(only.clone()),
        [] if models.is_empty() => return Err("it has no GGUF model".into()),
        [] => (format!("no GGUF file has {wanted} in its name"), models),
        several => (format!("several GGUF files have {wanted} in their names"), several),
    };
    Err(format!("{cause}; add `:QUANTISATION` or `/FILE` for one of {}", others.join(", ")).into())
}

/// All the files of the model that `file` is part of, in order.
pub fn splits(file: &str) -> Vec<String> {
    match split_name(file) {
        Some((stem, count)) => (1..=count).map(|number| split(stem, number, count)).collect(),
        None => vec![file.into()],
    }
}

fn split(stem: &str, number: usize, count: usize) -> String {
    format!("{stem}-{number:05}-of-{count:05}{GGUF_EXTENSION}")
}

/// The stem and the count in a name like `stem-00002-of-00003.gguf`.
fn split_name(file: &str) -> Option<(&str, usize)> {
    let (rest, count) = file.strip_suffix(GGUF_EXTENSION)?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let (number, count) = (number.parse().ok()?, count.parse().ok()?);
    (count < 100_000 && (1..=count).contains(&number) && file == split(stem, number, count))
        .then_some((stem, count))
}

/// Whether `word` is in `file`, in any case, and not as a part of a longer one: `Q4_K` is not in `Q4_K_M`.
fn has_word(file: &str, word: &str) -> bool {
    let (file, word) = (file.to_ascii_lowercase(), word.to_ascii_lowercase());
    file.match_indices(&word).any(|(start, _)| {
        !file[..start].ends_with(char::is_alphanumeric)
            && file[start + word.len()..].starts_with(['-', '.', '/'])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_may_be_named_after_its_statistics() {
        let files =
            ["m-IQ4_XS-imatrix.gguf", "m.Q4_K_M.imatrix.gguf", "qwen3_moe-imatrix.gguf"].map(String::from);
        assert_eq!(models(&files), files[..2]);
    }

    #[test]
    fn a_quantisation_is_a_whole_word() {
        let files = "m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m.q4_k.gguf m-IQ4_XS.gguf m-BF16.gguf mmproj-F16.gguf README.md \
                     m-UD-Q2_K_XL.gguf Q8_0/m-00002-of-00002.gguf a-Q6_K.gguf b-Q6_K.gguf m.imatrix.gguf";
        let models = models(&files.split(' ').map(String::from).collect::<Vec<_>>());
        let cases = [
            (None, "m-Q4_K_M.gguf"),
            (Some("ud-q4_k_m"), "m-UD-Q4_K_M.gguf"),
            (Some("Q4_K"), "m.q4_k.gguf"),
            (Some("Q2_K_XL"), "m-UD-Q2_K_XL.gguf"),
            (Some("q8_0"), "Q8_0/m-00001-of-00002.gguf"),
        ];
        for (quantization, file) in cases {
            assert_eq!(choose(&models, quantization).unwrap(), file);
        }
        let refusals =
            [("F16", "no GGUF"), ("Q4_XS", "no GGUF"), ("Q2_K", "no GGUF"), ("Q6_K", "of a-Q6_K.gguf, b-")];
        for (quantization, words) in refusals {
            let error = choose(&models, Some(quantization)).unwrap_err().to_string();
            assert!(error.contains(words) && !error.contains("imatrix"), "{error}");
        }
    }
}
