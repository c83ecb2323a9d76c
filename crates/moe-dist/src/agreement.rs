//! Making one rank's failure, or a difference between ranks, an error on all of them.
//!
//! Every transfer follows an agreement, so no rank waits in one for a rank that will never come.

use std::fmt::Display;

use moe_core::{Error, ErrorKind, Result};

use crate::{OP, Ranks, invalid};

/// A message starts with one of these if the rank has failed, counted from 1, or else with 0.
const KINDS: [ErrorKind; 6] = [
    ErrorKind::Device,
    ErrorKind::InvalidArgument,
    ErrorKind::Unsupported,
    ErrorKind::Unavailable,
    ErrorKind::OutOfMemory,
    ErrorKind::File,
];

/// What a rank brings to an agreement.
#[derive(Default)]
pub(crate) struct Statement {
    /// Named values, which must be the same on every rank.
    pub terms: Vec<(&'static str, String)>,
    /// For the other ranks to read.
    pub data: Vec<u8>,
}

/// `result` if it is a success on every rank. Otherwise each gets the error of the first that failed.
///
/// Wrap in it whatever may fail on some ranks only, such as loading.
pub fn agree<T>(ranks: &dyn Ranks, result: Result<T>) -> Result<T> {
    Ok(settle(ranks, "`agree`", result.map(|value| (value, Statement::default())))?.0)
}

/// Fails on every rank unless all have the same `value`. The error calls it `name`.
pub fn agree_on(ranks: &dyn Ranks, name: &'static str, value: impl Display) -> Result<()> {
    let statement = Statement { terms: vec![(name, value.to_string())], data: Vec::new() };
    settle(ranks, "`agree_on`", Ok(((), statement))).map(drop)
}

/// The value, and each rank's data, if all have reached `step` and succeeded with the same terms.
pub(crate) fn settle<T>(
    ranks: &dyn Ranks,
    step: &str,
    result: Result<(T, Statement)>,
) -> Result<(T, Vec<Vec<u8>>)> {
    let message = match &result {
        Ok((_, Statement { terms, data })) => {
            let line = |(name, value): &(&str, String)| {
                format!("\n{}", format!("{name}\t{value}").replace(['\n', '\0'], " "))
            };
            let text = format!("the call\t{step}{}", terms.iter().map(line).collect::<String>());
            [&[0], text.as_bytes(), &[0], data].concat()
        }
        Err(error) => {
            let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
            [&[kind as u8 + 1], error.to_string().as_bytes()].concat()
        }
    };
    let messages = ranks.all_gather(&message)?;
    let failure = messages.iter().enumerate().find_map(|(rank, message)| {
        let (status, words) = message.split_first()?;
        let kind = *KINDS.get(usize::from(status.checked_sub(1)?))?;
        Some(Error::new(kind, OP, format!("rank {rank} failed: {}", String::from_utf8_lossy(words))))
    });
    if let Some(failure) = failure {
        return Err(failure);
    }
    let (texts, data): (Vec<_>, Vec<_>) = messages.iter().map(|message| split(message)).unzip();
    match texts.iter().position(|text| *text != texts[0]) {
        Some(rank) => Err(difference(&texts[0], &texts[rank], rank)),
        None => Ok((result?.0, data)),
    }
}

/// The terms and the data of a message of success.
fn split(message: &[u8]) -> (String, Vec<u8>) {
    let mut parts = message.splitn(3, |&byte| byte == 0).skip(1);
    let [text, data] = [(); 2].map(|()| parts.next().unwrap_or_default());
    (String::from_utf8_lossy(text).into_owned(), data.to_vec())
}

fn difference(first: &str, other: &str, rank: usize) -> Error {
    let lines =
        first.lines().zip(other.lines()).find(|(first, other)| first != other).unwrap_or((first, other));
    let [(name, first), (other_name, other)] =
        [lines.0, lines.1].map(|line| line.split_once('\t').unwrap_or(("the call", line)));
    let other = if other_name == name { other.into() } else { format!("{other} as {other_name}") };
    invalid(format!("the ranks disagree on {name}: rank 0 has {first}, but rank {rank} has {other}"))
}

/// Counts as data.
pub(crate) fn encode(counts: impl IntoIterator<Item = usize>) -> Vec<u8> {
    counts.into_iter().flat_map(|count| (count as u64).to_le_bytes()).collect()
}

/// Each rank's counts, of which it must have sent `length`.
pub(crate) fn decode(data: &[Vec<u8>], length: usize) -> Result<Vec<Vec<usize>>> {
    let counts = |(rank, bytes): (usize, &Vec<u8>)| match bytes.as_chunks() {
        (words, []) if words.len() == length => {
            Ok(words.iter().map(|&word| u64::from_le_bytes(word) as usize).collect())
        }
        _ => Err(invalid(format!("rank {rank} sent {} bytes, expected {length} counts", bytes.len()))),
    };
    data.iter().enumerate().map(counts).collect()
}
