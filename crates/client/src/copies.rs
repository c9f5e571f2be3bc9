// SPDX-License-Identifier: MPL-2.0
//! The numbers of the copies of a job, as `--cc` gives them.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::str::FromStr;

use ferroflux_wire::Error;

/// The numbers of a job's copies: an idset whose parts may have steps and come in any order, with an optional `%N`.
///
/// ```
/// let copies: ferroflux_client::Copies = "20,1-9:4%2".parse()?;
/// assert_eq!(copies.numbers, [20, 1, 5, 9]);
/// # Ok::<(), ferroflux_client::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Copies {
    /// Each number once, in the order in which it was first written. There is at least one.
    pub numbers: Vec<u32>,
    /// The most copies that may run at a time.
    pub max_running: Option<NonZeroU32>,
}

impl Copies {
    /// More jobs than this from one command are taken for a mistake.
    pub const MAX: u64 = 10_000_000;

    /// Adds `N`, `FIRST-LAST` or `FIRST-LAST:STEP`. A range counts down if its last number is the smaller.
    fn add_range(&mut self, part: &str) -> Result<(), Error> {
        let malformed = || {
            Error::invalid(format_args!(
                "{part:?} is not a number from 0 to {}, or a range such as 1-10 or 0-100:5",
                u32::MAX
            ))
        };
        let number = |text: &str| match text.as_bytes() {
            // Whoever writes 001-100 expects the zeros in {cc}.
            [b'0', b'0'..=b'9', ..] => Err(Error::invalid(format_args!(
                "{text} has a leading zero: leave it out, and pad the number with a field such as {{cc:03d}}"
            ))),
            [b'0'..=b'9', ..] => text.parse::<u32>().map_err(|_| malformed()),
            _ => Err(malformed()),
        };
        let (first, last, step) = match part.split_once('-') {
            Some((first, rest)) => {
                let (last, step) = rest.split_once(':').unwrap_or((rest, "1"));
                (number(first)?, number(last)?, number(step)?)
            }
            None => (number(part)?, number(part)?, 1),
        };
        if step == 0 {
            return Err(Error::invalid(format_args!("the step of {part} must be at least 1")));
        }
        let count = u64::from(first.abs_diff(last) / step) + 1;
        if self.numbers.len() as u64 + count > Copies::MAX {
            return Err(Error::invalid(format_args!(
                "that is more than {} jobs, the most for one command",
                Copies::MAX
            )));
        }
        if first <= last {
            self.numbers.extend((first..=last).step_by(step as usize));
        } else {
            self.numbers.extend((last..=first).rev().step_by(step as usize));
        }
        Ok(())
    }
}

impl FromStr for Copies {
    type Err = Error;

    fn from_str(text: &str) -> Result<Copies, Error> {
        let (set, max_running) = match text.split_once('%') {
            Some((set, limit)) => {
                let malformed = |_| Error::invalid("% takes the most jobs that may run at a time, as in 1-100%8");
                (set, Some(limit.parse().map_err(malformed)?))
            }
            None => (text, None),
        };
        let bracketed = set.strip_prefix('[').and_then(|set| set.strip_suffix(']'));
        let set = bracketed.unwrap_or(set);
        if set.is_empty() {
            return Err(Error::invalid("the set of copies is empty: write one such as 1-10"));
        }
        let mut copies = Copies {
            numbers: Vec::new(),
            max_running,
        };
        for part in set.split(',') {
            copies.add_range(part.trim_ascii())?;
        }
        if set.contains(',') && !copies.numbers.is_sorted_by(|one, next| one < next) {
            let mut seen = HashSet::new();
            copies.numbers.retain(|&number| seen.insert(number));
        }
        Ok(copies)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_have_steps_and_keep_their_order() {
        for (text, numbers) in [
            ("7", &[7][..]),
            ("[0-2,9]", &[0, 1, 2, 9]),
            ("1-10:4", &[1, 5, 9]),
            ("5,1-2,3-3", &[5, 1, 2, 3]),
            ("10-1:4", &[10, 6, 2]),
            ("1-3, 2-4", &[1, 2, 3, 4]),
            ("4294967294-4294967295:9", &[u32::MAX - 1]),
        ] {
            assert_eq!(text.parse::<Copies>().unwrap().numbers, numbers, "{text}");
        }
        assert_eq!("[1-4]%2".parse::<Copies>().unwrap().max_running, NonZeroU32::new(2));
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("[]", "empty"),
            ("1,,2", "\"\" is not"),
            ("1:10", "1-10"),
            ("1-+3", "is not a number"),
            ("1-9:0", "at least 1"),
            ("01-10", "{cc:03d}"),
            ("1-9%0", "at a time"),
            ("0-4294967295", "more than 10000000"),
        ] {
            let error = text.parse::<Copies>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
