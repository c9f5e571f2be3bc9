// SPDX-License-Identifier: MPL-2.0
//! Process resource limits, under the names that a jobspec gives them.

use std::fmt;
use std::io;
use std::str::FromStr;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const NAMES: [(&str, Resource); 16] = [
    ("as", Resource::As),
    ("core", Resource::Core),
    ("cpu", Resource::Cpu),
    ("data", Resource::Data),
    ("fsize", Resource::Fsize),
    ("locks", Resource::Locks),
    ("memlock", Resource::Memlock),
    ("msgqueue", Resource::Msgqueue),
    ("nice", Resource::Nice),
    ("nofile", Resource::Nofile),
    ("nproc", Resource::Nproc),
    ("rss", Resource::Rss),
    ("rtprio", Resource::Rtprio),
    ("rttime", Resource::Rttime),
    ("sigpending", Resource::Sigpending),
    ("stack", Resource::Stack),
];

/// A kind of limit, named as in setrlimit(2) but in lower case and without `RLIMIT_`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LimitKind(usize);

/// The name is not that of a resource limit.
#[derive(Debug, thiserror::Error)]
#[error("unknown resource limit {0:?}; the limits are {names}", names = NAMES.map(|(name, _)| name).join(", "))]
pub struct UnknownLimit(String);

/// The values of one limit. `None` is unlimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// The resource that is limited.
    pub kind: LimitKind,
    /// The value that the kernel enforces.
    pub soft: Option<u64>,
    /// The ceiling of the soft value.
    pub hard: Option<u64>,
}

impl LimitKind {
    /// Every kind, in the order of their names.
    pub fn all() -> impl Iterator<Item = LimitKind> {
        (0..NAMES.len()).map(LimitKind)
    }

    /// The name, such as `nofile`.
    pub fn name(self) -> &'static str {
        NAMES[self.0].0
    }

    /// The limit of this process.
    pub fn current(self) -> Limit {
        let Rlimit { current, maximum } = getrlimit(NAMES[self.0].1);
        Limit {
            kind: self,
            soft: current,
            hard: maximum,
        }
    }
}

impl FromStr for LimitKind {
    type Err = UnknownLimit;

    fn from_str(name: &str) -> Result<Self, UnknownLimit> {
        let known = if name == "ofile" { "nofile" } else { name };
        LimitKind::all()
            .find(|kind| kind.name() == known)
            .ok_or_else(|| UnknownLimit(name.to_owned()))
    }
}

impl fmt::Display for LimitKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Limit {
    /// This limit with the soft value `wanted`, or with the hard value if that is lower.
    pub fn with_soft(self, wanted: Option<u64>) -> Limit {
        let soft = match (wanted, self.hard) {
            (Some(wanted), Some(hard)) => Some(wanted.min(hard)),
            (wanted, hard) => wanted.or(hard),
        };
        Limit { soft, ..self }
    }

    /// Makes this the limit of the calling process. It is one system call and allocates nothing.
    pub fn apply(self) -> io::Result<()> {
        Ok(setrlimit(
            NAMES[self.kind.0].1,
            Rlimit {
                current: self.soft,
                maximum: self.hard,
            },
        )?)
    }
}

/// Lets this process open as many files as it may, and returns the former limit, which its children should get.
pub fn raise_open_files() -> io::Result<Limit> {
    let former = "nofile".parse().map(LimitKind::current).map_err(io::Error::other)?;
    former.with_soft(None).apply()?;
    Ok(former)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip() {
        for kind in LimitKind::all() {
            assert_eq!(kind.name().parse::<LimitKind>().unwrap(), kind);
        }
        assert!("files".parse::<LimitKind>().unwrap_err().to_string().contains("nofile"));
    }

    #[test]
    fn a_soft_value_stops_at_the_hard_one() {
        let limit = Limit {
            kind: LimitKind(0),
            soft: Some(1),
            hard: Some(10),
        };
        assert_eq!(limit.with_soft(Some(5)).soft, Some(5));
        assert_eq!(limit.with_soft(Some(50)).soft, Some(10));
        assert_eq!(limit.with_soft(None).soft, Some(10));
        assert_eq!(Limit { hard: None, ..limit }.with_soft(None).soft, None);
    }
}
