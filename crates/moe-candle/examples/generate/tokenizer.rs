//! The byte-level BPE that a GGUF file describes.

use candle_core::quantized::gguf_file::{Content, Value};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer};

use crate::Result;
use crate::files::text;

/// The words of Qwen's tokenizers, from their `tokenizer.json`.
const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// GGUF's types of the tokens that are matched whole: control and user-defined.
const ADDED_TYPES: [i32; 2] = [3, 4];

pub fn from_gguf(content: &Content) -> Result<Tokenizer> {
    let list = |name: &str| -> Result<&Vec<Value>> {
        let key = format!("tokenizer.ggml.{name}");
        Ok(content.metadata.get(&key).ok_or(format!("the setting `{key}` is missing"))?.to_vec()?)
    };
    let tokens =
        list("tokens")?.iter().map(|token| Ok(token.to_string()?.clone())).collect::<Result<Vec<_>>>()?;
    let merges = list("merges")?.iter().map(|merge| {
        let (left, right) = merge.to_string()?.split_once(' ').ok_or("a merge is not a pair of tokens")?;
        Ok((left.into(), right.into()))
    });
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();
    let mut tokenizer =
        Tokenizer::new(BPE::builder().vocab_and_merges(vocabulary, merges.collect::<Result<_>>()?).build()?);
    let bytes = |splits_words| ByteLevel::new(false, false, splits_words).into();
    let steps = match text(content, "tokenizer.ggml.pre").unwrap_or("unnamed") {
        "refact" => vec![Digits::new(true).into(), bytes(true)],
        "qwen2" => {
            let words =
                Split::new(SplitPattern::Regex(QWEN_WORDS.into()), SplitDelimiterBehavior::Isolated, false)?;
            vec![words.into(), bytes(false)]
        }
        other => return Err(format!("the pre-tokenizer is `{other}`, expected `refact` or `qwen2`").into()),
    };
    tokenizer.with_pre_tokenizer(Some(Sequence::new(steps))).with_decoder(Some(ByteLevel::default()));
    let is_added = |kind: &Value| kind.to_i32().is_ok_and(|kind| ADDED_TYPES.contains(&kind));
    let added = tokens.iter().zip(list("token_type")?).filter(|(_, kind)| is_added(kind));
    tokenizer.add_special_tokens(&Vec::from_iter(added.map(|(token, _)| AddedToken::from(token, true))));
    Ok(tokenizer)
}
