// SPDX-License-Identifier: MPL-2.0
//! Ordered lists of host names and their compact text form, such as `node[1-4,7],login` (RFC 29).
//!
//! Order and repeats are kept. Zero padding belongs to each range, as in flux-core, not to a whole bracket.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::decimal;

/// The most hosts in one range. It also limits the names that are expanded one by one, as those of `a[0-9]b` are.
const MAX_RANGE: u64 = 1 << 20;
/// The most hosts that one text may name.
const MAX_HOSTS: usize = 1 << 24;
/// The longest text on either side of a bracket.
const MAX_AFFIX: usize = 255;
/// The most digits that are read as a number, which then always fits a `u64`.
const MAX_DIGITS: usize = 18;

/// A list of host names.
#[derive(Clone, Default)]
pub struct Hostlist {
    runs: Vec<HostRun>,
    len: usize,
}

/// One name without a number, or names that differ only by consecutive final numbers.
#[derive(Clone)]
struct HostRun {
    prefix: String,
    numbers: Option<Numbers>,
    /// How many hosts come before this run.
    offset: usize,
}

#[derive(Clone, Copy)]
struct Numbers {
    first: u64,
    last: u64,
    /// Numbers with fewer digits than this are padded with zeros.
    width: usize,
}

/// Text that is not a hostlist.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostlistError {
    /// A bracket is not closed, not opened, or nested.
    #[error("invalid hostlist: unbalanced brackets in {0:?}")]
    Brackets(String),
    /// A piece inside brackets is not a number or an ascending range.
    #[error("invalid hostlist: {0:?} is not a number or an ascending range")]
    Range(String),
    /// A name holds a character that host names cannot.
    #[error("invalid hostlist: a host name cannot contain {0:?}")]
    Character(char),
    /// A name is longer than any host's.
    #[error("invalid hostlist: a host name is longer than {MAX_AFFIX} characters")]
    NameTooLong,
    /// The text names more hosts than any machine has.
    #[error("invalid hostlist: too many hosts (at most {MAX_RANGE} in a range and {MAX_HOSTS} in all)")]
    TooManyHosts,
}

impl Numbers {
    fn parse(range: &str) -> Result<Numbers, HostlistError> {
        let (first_digits, last_digits) = range.split_once('-').unwrap_or((range, range));
        let number = |digits: &str| {
            digits
                .parse::<u64>()
                .ok()
                .filter(|_| decimal::is_digits(digits) && digits.len() <= MAX_DIGITS)
        };
        match (number(first_digits), number(last_digits)) {
            (Some(first), Some(last)) if last >= first + MAX_RANGE => Err(HostlistError::TooManyHosts),
            (Some(first), Some(last)) if last >= first => Ok(Numbers {
                first,
                last,
                width: first_digits.len(),
            }),
            _ => Err(HostlistError::Range(range.to_owned())),
        }
    }

    fn len(self) -> usize {
        (self.last - self.first) as usize + 1
    }

    /// How many digits this range writes for `number`.
    fn digits(self, number: u64) -> usize {
        self.width.max(number.max(1).ilog10() as usize + 1)
    }
}

impl HostRun {
    fn len(&self) -> usize {
        self.numbers.map_or(1, Numbers::len)
    }

    fn host(&self, index: usize) -> String {
        match self.numbers {
            Some(Numbers { first, width, .. }) => format!("{}{:0width$}", self.prefix, first + index as u64),
            None => self.prefix.clone(),
        }
    }

    fn position(&self, host: &str) -> Option<usize> {
        let digits = host.strip_prefix(&self.prefix)?;
        let Some(numbers) = self.numbers else {
            return digits.is_empty().then_some(0);
        };
        let number = digits.parse().ok().filter(|_| decimal::is_digits(digits))?;
        let named = (numbers.first..=numbers.last).contains(&number) && digits.len() == numbers.digits(number);
        named.then(|| (number - numbers.first) as usize)
    }
}

/// Splits a name into its prefix and its final number, if it has one.
fn split_name(host: &str) -> (&str, Option<Numbers>) {
    let prefix = host.trim_end_matches(|character: char| character.is_ascii_digit());
    Numbers::parse(&host[prefix.len()..]).map_or((host, None), |numbers| (prefix, Some(numbers)))
}

impl Hostlist {
    /// The empty list.
    pub fn new() -> Hostlist {
        Hostlist::default()
    }

    /// The number of hosts, repeats included.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no hosts.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of runs of consecutive names. Memory use and most operations are proportional to this, not to the
    /// number of hosts.
    pub fn range_count(&self) -> usize {
        self.runs.len()
    }

    /// The names, in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = String> + Clone + '_ {
        self.runs
            .iter()
            .flat_map(|run| (0..run.len()).map(|index| run.host(index)))
    }

    /// The name at `index`.
    pub fn get(&self, index: usize) -> Option<String> {
        let run = self.runs[..self.runs.partition_point(|run| run.offset <= index)].last()?;
        (index < self.len).then(|| run.host(index - run.offset))
    }

    /// Every index at which `host` appears, ascending.
    pub fn positions<'a>(&'a self, host: &'a str) -> impl Iterator<Item = usize> + 'a {
        self.runs
            .iter()
            .filter_map(move |run| Some(run.offset + run.position(host)?))
    }

    /// The first index at which `host` appears.
    pub fn position(&self, host: &str) -> Option<usize> {
        self.positions(host).next()
    }

    /// Whether `host` appears.
    pub fn contains(&self, host: &str) -> bool {
        self.position(host).is_some()
    }

    /// Appends one name, which is taken as it stands and not parsed.
    pub fn push(&mut self, host: &str) {
        let (prefix, numbers) = split_name(host);
        self.push_run(prefix, numbers);
    }

    /// Appends every host of `other`.
    pub fn append(&mut self, other: &Hostlist) {
        for run in &other.runs {
            self.push_run(&run.prefix, run.numbers);
        }
    }

    /// Appends the hosts of `other` at `indices`. The cost is proportional to the number of runs, not of hosts.
    pub fn append_range(&mut self, other: &Hostlist, indices: std::ops::Range<usize>) {
        let runs = &other.runs[other
            .runs
            .partition_point(|run| run.offset + run.len() <= indices.start)..];
        for run in runs
            .iter()
            .take_while(|run| run.offset.max(indices.start) < indices.end)
        {
            let skipped = indices.start.saturating_sub(run.offset) as u64;
            let end = (indices.end - run.offset).min(run.len()) as u64;
            let part = |all: Numbers| Numbers {
                first: all.first + skipped,
                last: all.first + end - 1,
                ..all
            };
            self.push_run(&run.prefix, run.numbers.map(part));
        }
    }

    /// The same hosts ordered by prefix and then by number, repeats included.
    pub fn sorted(&self) -> Hostlist {
        let mut hosts: Vec<String> = self.iter().collect();
        hosts.sort_by_cached_key(|host| {
            let (prefix, numbers) = split_name(host);
            (prefix.to_owned(), numbers.map(|numbers| (numbers.width, numbers.first)))
        });
        hosts.into_iter().collect()
    }

    fn push_run(&mut self, prefix: &str, numbers: Option<Numbers>) {
        let offset = self.len;
        self.len += numbers.map_or(1, Numbers::len);
        if let Some(HostRun {
            prefix: last_prefix,
            numbers: Some(last),
            ..
        }) = self.runs.last_mut()
            && let Some(next) = numbers
            && last_prefix == prefix
            && next.first == last.last + 1
            && last.digits(next.first) == next.digits(next.first)
            && next.last - last.first < MAX_RANGE
        {
            last.last = next.last;
        } else {
            self.runs.push(HostRun {
                prefix: prefix.to_owned(),
                numbers,
                offset,
            });
        }
    }

    /// Appends an expression of the form `prefix[ranges]suffix`, where the suffix may hold further brackets. With a
    /// suffix, each name must be expanded and stored separately; `room` is how many more such names are allowed.
    fn push_expression(&mut self, expression: &str, room: &mut u64) -> Result<(), HostlistError> {
        let Some((prefix, rest)) = expression.split_once('[') else {
            if expression.len() > MAX_AFFIX {
                return Err(HostlistError::NameTooLong);
            }
            self.push(expression);
            return Ok(());
        };
        let (ranges, suffix) = rest
            .split_once(']')
            .ok_or_else(|| HostlistError::Brackets(expression.to_owned()))?;
        // Each bracket adds a digit to the prefix, so this also bounds the recursion.
        if prefix.len() > MAX_AFFIX || suffix.len() > MAX_AFFIX {
            return Err(HostlistError::NameTooLong);
        }
        for range in ranges.split(',') {
            let numbers @ Numbers { first, last, width } = Numbers::parse(range)?;
            if !suffix.is_empty() {
                *room = room
                    .checked_sub(numbers.len() as u64)
                    .ok_or(HostlistError::TooManyHosts)?;
            }
            if self.len + numbers.len() > MAX_HOSTS {
                return Err(HostlistError::TooManyHosts);
            }
            if suffix.is_empty() {
                self.push_run(prefix, Some(numbers));
                continue;
            }
            for number in first..=last {
                self.push_expression(&format!("{prefix}{number:0width$}{suffix}"), room)?;
            }
        }
        Ok(())
    }
}

impl FromStr for Hostlist {
    type Err = HostlistError;

    fn from_str(text: &str) -> Result<Hostlist, HostlistError> {
        Hostlist::parse_within(text, MAX_RANGE)
    }
}

impl Hostlist {
    /// Parses text, expanding at most `room` names one by one. A suffix causes that: `a[0-9]b` expands to ten.
    pub fn parse_within(text: &str, mut room: u64) -> Result<Hostlist, HostlistError> {
        let mut list = Hostlist::new();
        let (mut start, mut bracketed) = (0, false);
        for (index, character) in text.char_indices().chain([(text.len(), ',')]) {
            match character {
                '[' | ']' if bracketed == (character == ']') => bracketed = !bracketed,
                '[' | ']' => return Err(HostlistError::Brackets(text[start..=index].to_owned())),
                ',' | ' ' | '\t' | '\n' | '\r' if !bracketed => {
                    if index > start {
                        list.push_expression(&text[start..index], &mut room)?;
                    }
                    start = index + 1;
                }
                _ if character.is_ascii_graphic() => {}
                _ => return Err(HostlistError::Character(character)),
            }
        }
        if bracketed {
            Err(HostlistError::Brackets(text[start..].to_owned()))
        } else {
            Ok(list)
        }
    }
}

impl<S: AsRef<str>> Extend<S> for Hostlist {
    fn extend<I: IntoIterator<Item = S>>(&mut self, hosts: I) {
        for host in hosts {
            self.push(host.as_ref());
        }
    }
}

impl<S: AsRef<str>> FromIterator<S> for Hostlist {
    fn from_iter<I: IntoIterator<Item = S>>(hosts: I) -> Hostlist {
        let mut list = Hostlist::new();
        list.extend(hosts);
        list
    }
}

/// Lists are equal when they name the same hosts in the same order, however they were written.
impl PartialEq for Hostlist {
    fn eq(&self, other: &Hostlist) -> bool {
        self.len == other.len && (self.to_string() == other.to_string() || self.iter().eq(other.iter()))
    }
}

impl Eq for Hostlist {}

impl std::hash::Hash for Hostlist {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (self.len, self.get(0), self.iter().next_back()).hash(state);
    }
}

impl fmt::Display for Hostlist {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let plain = fmt::from_fn(|formatter| self.write(formatter));
        if formatter.width().is_some() {
            formatter.pad(&plain.to_string())
        } else {
            plain.fmt(formatter)
        }
    }
}

impl Hostlist {
    fn write(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let share_brackets =
            |a: &HostRun, b: &HostRun| a.prefix == b.prefix && a.numbers.is_some() && b.numbers.is_some();
        for (index, group) in self.runs.chunk_by(share_brackets).enumerate() {
            formatter.write_str(if index > 0 { "," } else { "" })?;
            formatter.write_str(&group[0].prefix)?;
            let bracketed = group.len() > 1 || group[0].len() > 1;
            let mut separator = if bracketed { "[" } else { "" };
            for Numbers { first, last, width } in group.iter().filter_map(|run| run.numbers) {
                write!(formatter, "{separator}{first:0width$}")?;
                if last > first {
                    write!(formatter, "-{last:0width$}")?;
                }
                separator = ",";
            }
            formatter.write_str(if bracketed { "]" } else { "" })?;
        }
        Ok(())
    }
}

impl fmt::Debug for Hostlist {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Hostlist({self})")
    }
}

impl Serialize for Hostlist {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Hostlist {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::deserialize_from_str(deserializer, "a hostlist string such as \"node[0-3]\"")
    }
}
