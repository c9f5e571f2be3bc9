// SPDX-License-Identifier: MPL-2.0
//! Job ids: Flux Locally Unique IDs and their encodings (RFC 19).

mod array;
mod emoji;
mod generator;

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

pub use array::{ArrayId, JobSelector};
pub use generator::Generator;

const F58_DIGITS: &[u8; 58] = b"123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz";

/// Whether this process's terminal can be expected to show `ƒ`.
///
/// As in flux-core's commands, the C locale counts as UTF-8 unless `LC_ALL` chose it: workflow tools that run with no
/// locale look for the `ƒ`.
static UNICODE_PREFIX: LazyLock<bool> = LazyLock::new(|| {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let locale = ["LC_ALL", "LC_CTYPE", "LANG"]
        .into_iter()
        .find_map(variable)
        .unwrap_or_default()
        .to_lowercase();
    let is_default = matches!(locale.as_str(), "" | "c" | "posix") && variable("LC_ALL").is_none();
    let is_unicode = is_default || locale.contains("utf-8") || locale.contains("utf8");
    is_unicode && std::env::var_os("FLUX_F58_FORCE_ASCII").is_none()
});

/// A job's id: 40 bits of milliseconds, 14 of generator and 10 of sequence. In JSON it is an integer.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobId(pub u64);

/// A way to write a job id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// `6731191091817518`
    Decimal,
    /// `ƒuZZybuNNy`, with a plain `f` in a locale that lacks `ƒ` or when `FLUX_F58_FORCE_ASCII` is set.
    F58,
    /// `fuZZybuNNy`
    F58Plain,
    /// `0x17e9fb8df16c2e`
    Hex,
    /// `0017.e9fb.8df1.6c2e`
    DotHex,
    /// `job.0017.e9fb.8df1.6c2e`
    Kvs,
    /// `reform-remote-galileo--heart-package-academy`
    Words,
    /// Base 576, with an emoji for each digit.
    Emoji,
}

/// Text that is not a job id, or not the name of an encoding.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JobIdError {
    /// Not an id in any encoding.
    #[error("invalid job id {0:?}")]
    Invalid(String),
    /// `@ID`, where a single job is needed.
    #[error("{0} names an array, and a single job is needed here: `flux job id --index=N {0}` gives the id of one")]
    Array(String),
    /// Not the name of an encoding.
    #[error("unknown job id encoding {0:?}: choose dec, f58, f58plain, hex, dothex, kvs, words or emoji")]
    UnknownEncoding(String),
}

impl FromStr for Encoding {
    type Err = JobIdError;

    fn from_str(name: &str) -> Result<Encoding, JobIdError> {
        Ok(match name.to_ascii_lowercase().as_str() {
            "dec" => Encoding::Decimal,
            "f58" => Encoding::F58,
            "f58plain" => Encoding::F58Plain,
            "hex" => Encoding::Hex,
            "dothex" => Encoding::DotHex,
            "kvs" => Encoding::Kvs,
            "words" => Encoding::Words,
            "emoji" => Encoding::Emoji,
            _ => return Err(JobIdError::UnknownEncoding(name.to_owned())),
        })
    }
}

impl JobId {
    /// In a request, this stands for any job.
    pub const ANY: JobId = JobId(u64::MAX);

    /// Writes the id in an encoding.
    pub fn encode(self, encoding: Encoding) -> String {
        let base58 = |prefix: &str| {
            let digits = digits(self.0, 58).map(|digit| char::from(F58_DIGITS[digit]));
            prefix.chars().chain(digits).collect()
        };
        match encoding {
            Encoding::Decimal => self.0.to_string(),
            Encoding::F58 if *UNICODE_PREFIX => base58("ƒ"),
            Encoding::F58 | Encoding::F58Plain => base58("f"),
            Encoding::Hex => format!("{:#x}", self.0),
            Encoding::DotHex => self.kvs_dir().split_off("job.".len()),
            Encoding::Kvs => self.kvs_dir(),
            Encoding::Words => mnemonic::to_string(self.0.to_le_bytes()),
            Encoding::Emoji => emoji::encode(self.0),
        }
    }

    /// The job's directory in the KVS, such as `job.0017.e9fb.8df1.6c2e`.
    pub fn kvs_dir(self) -> String {
        self.kvs_dir_with_room(0)
    }

    /// A key in the job's directory, such as `job.0017.e9fb.8df1.6c2e.eventlog`.
    pub fn kvs_key(self, name: &str) -> String {
        self.kvs_dir_with_room(1 + name.len()) + "." + name
    }

    fn kvs_dir_with_room(self, room: usize) -> String {
        let mut path = String::with_capacity("job.0000.0000.0000.0000".len() + room);
        path.push_str("job");
        for nibble in (0..16).rev() {
            if nibble % 4 == 3 {
                path.push('.');
            }
            path.push(char::from(b"0123456789abcdef"[(self.0 >> (4 * nibble)) as usize & 0xf]));
        }
        path
    }
}

/// The digits of a number, most significant first.
fn digits(number: u64, base: u64) -> impl Iterator<Item = usize> {
    let highest_place = base.pow(number.max(1).ilog(base));
    std::iter::successors(Some(highest_place), move |place| (*place > 1).then_some(place / base))
        .map(move |place| (number / place % base) as usize)
}

/// The number with these digits. `None` if there are no digits, one is invalid, or the number overflows.
fn from_digits(digits: impl Iterator<Item = Option<usize>>, base: u64) -> Option<u64> {
    let mut digits = digits.peekable();
    digits.peek()?;
    digits.try_fold(0u64, |number, digit| {
        number.checked_mul(base)?.checked_add(digit? as u64)
    })
}

fn from_radix(text: &str, radix: u32) -> Option<u64> {
    from_digits(
        text.chars().map(|digit| Some(digit.to_digit(radix)? as usize)),
        radix.into(),
    )
}

fn from_dothex(text: &str) -> Option<u64> {
    let groups = text.strip_prefix("job.").unwrap_or(text).split('.');
    let group = |group| {
        from_radix(group, 16)
            .filter(|&value| value <= 0xffff)
            .map(|value| value as usize)
    };
    from_digits(groups.clone().map(group), 0x10000).filter(|_| groups.count() == 4)
}

fn from_words(text: &str) -> Option<u64> {
    let mut bytes = Vec::new();
    mnemonic::decode(text, &mut bytes).ok()?;
    let number = u64::from_le_bytes(bytes.try_into().ok()?);
    // The decoder skips unknown words and wraps on overflow. So the result is encoded again, and must give the same
    // words.
    let words = |text: &str| {
        text.split('-')
            .filter(|word| !word.is_empty())
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    (words(&JobId(number).encode(Encoding::Words)) == words(text)).then_some(number)
}

impl FromStr for JobId {
    type Err = JobIdError;

    /// Reads any encoding, ignoring white space around it.
    fn from_str(given: &str) -> Result<JobId, JobIdError> {
        let text = given.trim();
        if text
            .strip_prefix('@')
            .is_some_and(|id| !id.contains('@') && id.parse::<JobId>().is_ok())
        {
            return Err(JobIdError::Array(text.to_owned()));
        }
        let number = if text.contains('.') {
            from_dothex(text)
        } else if text.contains('-') {
            from_words(text)
        } else if let Some(digits) = text.strip_prefix(['ƒ', 'f']) {
            from_digits(digits.bytes().map(|digit| F58_DIGITS.binary_search(&digit).ok()), 58)
        } else if let Some(digits) = text.strip_prefix("0x") {
            from_radix(digits, 16)
        } else {
            from_radix(text, 10).or_else(|| emoji::decode(text))
        };
        number.map(JobId).ok_or_else(|| JobIdError::Invalid(given.to_owned()))
    }
}

/// The [`Encoding::F58`] form.
impl fmt::Display for JobId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.encode(Encoding::F58))
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "JobId({})", self.0)
    }
}
