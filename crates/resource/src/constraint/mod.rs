// SPDX-License-Identifier: MPL-2.0
//! Job constraints (RFC 31): which execution targets a job may use.
//!
//! A constraint is checked when it is read, so evaluating one can't fail. It is evaluated to a set of ranks, once for
//! a whole resource set. [`FromStr`](std::str::FromStr) and [`Display`](std::fmt::Display) use the syntax of RFC 35.

mod query;
mod read;

use ferroflux_format::{Hostlist, Idset};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::{ResourceSet, check_property};

pub use query::QueryError;

/// A condition on execution targets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Constraint {
    /// The empty object, which every target meets.
    #[default]
    Any,
    /// The target has each of these properties, and lacks each that is written with a leading `^`.
    Properties(Vec<String>),
    /// The target's host is in one of these lists.
    Hostlist(Vec<Hostlist>),
    /// The target's rank is in one of these sets.
    Ranks(Vec<Idset>),
    /// The target meets all of these.
    And(Vec<Constraint>),
    /// The target meets one of these. With none given, every target does.
    Or(Vec<Constraint>),
    /// The target does not meet all of these. With none given, no target does.
    Not(Vec<Constraint>),
}

impl Constraint {
    /// Whether this is the empty constraint.
    pub fn is_any(&self) -> bool {
        matches!(self, Self::Any)
    }

    /// The constraint that both `self` and `other` hold. Lists of properties are joined, as RFC 33 asks for queues.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Any, only) | (only, Self::Any) => only,
            (Self::Properties(mut names), Self::Properties(more)) => {
                names.extend(more);
                Self::Properties(names)
            }
            (Self::And(terms), Self::And(more)) => more.into_iter().fold(Self::And(terms), Self::and),
            (Self::And(mut terms), next) => {
                match (terms.last_mut(), next) {
                    (Some(Self::Properties(names)), Self::Properties(more)) => names.extend(more),
                    (_, next) => terms.push(next),
                }
                Self::And(terms)
            }
            (first, Self::And(more)) => more.into_iter().fold(Self::And(vec![first]), Self::and),
            (first, second) => Self::And(vec![first, second]),
        }
    }

    /// The separate conditions that must all hold, one property each, so that each can be reported on its own.
    pub fn conditions(&self) -> Vec<Self> {
        match self {
            Self::Any => Vec::new(),
            Self::Properties(names) => names.iter().map(|name| Self::Properties(vec![name.clone()])).collect(),
            Self::And(terms) => terms.iter().flat_map(Self::conditions).collect(),
            other => vec![other.clone()],
        }
    }

    /// How many properties and ranges of hosts and ranks it names. Its size in memory grows with that.
    pub fn size(&self) -> usize {
        match self {
            Self::Any => 0,
            Self::Properties(names) => names.len(),
            Self::Hostlist(lists) => lists.iter().map(Hostlist::range_count).sum(),
            Self::Ranks(sets) => sets.iter().map(|set| set.ranges().len()).sum(),
            Self::And(terms) | Self::Or(terms) | Self::Not(terms) => terms.iter().map(Self::size).sum(),
        }
    }

    /// The ranks of `resources` that meet the constraint.
    pub fn matching(&self, resources: &ResourceSet) -> Idset {
        let all = resources.ranks();
        let meeting_all = |terms: &[Self]| {
            terms
                .iter()
                .fold(all.clone(), |ranks, term| ranks.intersection(&term.matching(resources)))
        };
        match self {
            Self::Any => all.clone(),
            Self::Properties(names) => names
                .iter()
                .fold(all.clone(), |ranks, name| match name.strip_prefix('^') {
                    Some(unwanted) => ranks.difference(&resources.ranks_with(unwanted)),
                    None => ranks.intersection(&resources.ranks_with(name)),
                }),
            Self::Hostlist(lists) => lists
                .iter()
                .fold(Idset::new(), |ranks, list| ranks.union(&resources.ranks_on(list))),
            Self::Ranks(sets) => sets
                .iter()
                .fold(Idset::new(), |ranks, set| ranks.union(&all.intersection(set))),
            Self::And(terms) => meeting_all(terms),
            Self::Or(terms) if terms.is_empty() => all.clone(),
            Self::Or(terms) => terms
                .iter()
                .fold(Idset::new(), |ranks, term| ranks.union(&term.matching(resources))),
            Self::Not(terms) => all.difference(&meeting_all(terms)),
        }
    }

    /// The constraint on these properties, whose names are checked.
    pub fn properties(names: Vec<String>) -> Result<Self, crate::SetError> {
        for name in &names {
            check_property(name.strip_prefix('^').unwrap_or(name))?;
        }
        Ok(Self::Properties(names))
    }
}

impl Serialize for Constraint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(usize::from(!self.is_any())))?;
        match self {
            Self::Any => {}
            Self::Properties(names) => map.serialize_entry("properties", names)?,
            Self::Hostlist(lists) => map.serialize_entry("hostlist", lists)?,
            Self::Ranks(sets) => map.serialize_entry("ranks", sets)?,
            Self::And(terms) => map.serialize_entry("and", terms)?,
            Self::Or(terms) => map.serialize_entry("or", terms)?,
            Self::Not(terms) => map.serialize_entry("not", terms)?,
        }
        map.end()
    }
}
