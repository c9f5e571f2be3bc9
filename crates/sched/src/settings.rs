// SPDX-License-Identifier: MPL-2.0
//! The settings that a site can choose about scheduling.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use ferroflux_jobspec::policy::Size;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A word that is none of the choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {what} {word:?}: choose one of {}", choices.join(", "))]
pub struct UnknownChoice {
    what: &'static str,
    word: String,
    choices: &'static [&'static str],
}

/// Declares an enum whose values are written as words.
macro_rules! choices {
    ($(#[$doc:meta])* $name:ident, $what:literal { $($(#[$meta:meta])* $value:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub enum $name {
            $($(#[$meta])* $value,)+
        }

        impl $name {
            /// Every choice.
            pub const ALL: &[$name] = &[$($name::$value),+];
        }

        impl FromStr for $name {
            type Err = UnknownChoice;

            fn from_str(word: &str) -> Result<Self, UnknownChoice> {
                match word {
                    $($word => Ok($name::$value),)+
                    _ => Err(UnknownChoice { what: $what, word: word.to_owned(), choices: &[$($word),+] }),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    $($name::$value => $word,)+
                })
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

choices! {
    /// Which jobs may pass one that waits.
    QueuePolicy, "queue policy" {
        /// None of its queue.
        Fcfs = "fcfs",
        /// Those that don't delay the first job that waits.
        #[default]
        Easy = "easy",
        /// The same, tried in the order of their expected run times.
        EasyShortest = "easy-shortest",
        /// Those that delay none of the first few jobs that wait.
        Hybrid = "hybrid",
        /// Those that delay no job ahead of them.
        Conservative = "conservative",
    }
}

choices! {
    /// Which of the places that fit a job gets.
    MatchPolicy, "match policy" {
        /// Nodes that are partly used, and then idle ones, each by ascending rank.
        #[default]
        First = "first",
        /// The lowest ranks and ids.
        Low = "low",
        /// The highest ranks and ids.
        High = "high",
        /// The fewest racks, and then the fewest nodes.
        Compact = "compact",
    }
}

choices! {
    /// When a job's R carries its subgraph. It always does if the job has more than nodes, cores and GPUs.
    MatchFormat, "match format" {
        /// If the inventory was given as a graph.
        #[default]
        Auto = "auto",
        /// Always.
        Graph = "rv1",
        /// Only if it must.
        Plain = "rv1_nosched",
    }
}

/// How far the scheduler looks into a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Depths {
    /// A job with this many blocked jobs of its queue ahead of it does not start.
    pub queue: usize,
    /// The most reservations under the `hybrid` policy.
    pub hybrid: usize,
    /// The most reservations under the `conservative` policy.
    pub conservative: usize,
}

impl Default for Depths {
    fn default() -> Self {
        Depths {
            queue: usize::MAX,
            hybrid: 64,
            conservative: 100,
        }
    }
}

impl Depths {
    /// The most reservations that a queue has under a policy.
    pub(crate) fn reservations(self, policy: QueuePolicy) -> usize {
        match policy {
            QueuePolicy::Fcfs | QueuePolicy::Easy | QueuePolicy::EasyShortest => 1,
            QueuePolicy::Hybrid => self.hybrid.min(self.queue),
            QueuePolicy::Conservative => self.conservative.min(self.queue),
        }
    }
}

/// The settings of a scheduler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchedSettings {
    /// The policy of the anonymous queue, and of any that is not in `queues`.
    pub queue_policy: QueuePolicy,
    /// The policy of each named queue.
    pub queues: BTreeMap<String, QueuePolicy>,
    /// For each virtual queue, the queue in which its jobs wait.
    pub parents: BTreeMap<String, String>,
    /// Which place a job gets.
    pub match_policy: MatchPolicy,
    /// Whether a job gets all of each node that it is on, whatever it asked for.
    pub node_exclusive: bool,
    /// When R carries a graph.
    pub match_format: MatchFormat,
    /// The depths of the anonymous queue, and of any that is not in `queue_depths`.
    pub depths: Depths,
    /// The depths of each named queue.
    pub queue_depths: BTreeMap<String, Depths>,
    /// The most that a job of the anonymous queue may get.
    pub size_limit: Size,
    /// The same for each named queue that has a limit.
    pub queue_size_limits: BTreeMap<String, Size>,
}

impl Default for SchedSettings {
    fn default() -> Self {
        SchedSettings {
            queue_policy: QueuePolicy::default(),
            queues: BTreeMap::new(),
            parents: BTreeMap::new(),
            match_policy: MatchPolicy::default(),
            node_exclusive: false,
            match_format: MatchFormat::default(),
            depths: Depths::default(),
            queue_depths: BTreeMap::new(),
            size_limit: Size::UNLIMITED,
            queue_size_limits: BTreeMap::new(),
        }
    }
}

impl SchedSettings {
    /// The queue in which the jobs of `queue` wait: itself, or its parent if it is virtual.
    pub(crate) fn real_queue_of<'a>(&'a self, queue: Option<&'a str>) -> Option<&'a str> {
        queue.map(|queue| self.parents.get(queue).map_or(queue, String::as_str))
    }

    pub(crate) fn policy_of(&self, queue: Option<&str>) -> QueuePolicy {
        self.real_queue_of(queue)
            .and_then(|queue| self.queues.get(queue))
            .copied()
            .unwrap_or(self.queue_policy)
    }

    pub(crate) fn depths_of(&self, queue: Option<&str>) -> Depths {
        self.real_queue_of(queue)
            .and_then(|queue| self.queue_depths.get(queue))
            .copied()
            .unwrap_or(self.depths)
    }

    /// The most that a job of `queue` may get. A virtual queue has limits of its own.
    pub(crate) fn size_limit_of(&self, queue: Option<&str>) -> Size {
        queue.map_or(self.size_limit, |queue| {
            self.queue_size_limits.get(queue).copied().unwrap_or(Size::UNLIMITED)
        })
    }
}
