// SPDX-License-Identifier: MPL-2.0
//! Sizes in bytes, as people write them: `512`, `4G`, `1.5MiB`. Every multiple is a power of 1024, as in flux-core.

const PREFIXES: [char; 6] = ['K', 'M', 'G', 'T', 'P', 'E'];

/// Text that is not a size.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid size {0:?}: expected a number of 0 or more with an optional unit (K, M, G, T, P, E)")]
pub struct SizeError(String);

/// The number of bytes in a unit such as `B`, `k`, `GB` or `GiB`.
pub fn unit(name: &str) -> Option<u64> {
    if name == "B" {
        return Some(1);
    }
    let mut letters = name.chars();
    let prefix = letters.next()?.to_ascii_uppercase();
    let power = PREFIXES.iter().position(|&known| known == prefix)? + 1;
    matches!(letters.as_str(), "" | "B" | "b" | "iB").then_some(1 << (10 * power))
}

/// Parses a size. A bare number is bytes, and a fraction of a byte is dropped.
pub fn parse(text: &str) -> Result<u64, SizeError> {
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let suffix = &text[number.len()..];
    let multiple = if suffix.is_empty() { Some(1) } else { unit(suffix) };
    let bytes = multiple.and_then(|multiple| match number.parse::<u64>() {
        Ok(whole) => whole.checked_mul(multiple),
        Err(_) => {
            let bytes = number.parse::<f64>().ok()? * multiple as f64;
            (0.0..u64::MAX as f64).contains(&bytes).then_some(bytes as u64)
        }
    });
    bytes.ok_or_else(|| SizeError(text.to_owned()))
}

/// Writes a size in the largest unit that leaves a number of at least 1, to at most two decimals: `1.5G`.
pub fn format(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10) as usize;
    if power == 0 {
        return bytes.to_string();
    }
    let number = bytes as f64 / (1u64 << (10 * power)) as f64;
    format!("{}{}", (number * 100.0).round() / 100.0, PREFIXES[power - 1])
}
