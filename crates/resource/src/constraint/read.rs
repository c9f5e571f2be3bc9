// SPDX-License-Identifier: MPL-2.0
//! Reading a constraint from JSON, within limits on the whole of it.
//!
//! A few bytes of hostlist can stand for a million names, so the limits are applied as it is read, and not after.

use std::cell::Cell;
use std::fmt;

use ferroflux_format::hostlist::HostlistError;
use ferroflux_format::{Hostlist, Idset};
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Constraint;

const OPERATORS: &str = "properties, hostlist, ranks, and, or, not";
/// The most objects and operands. Each may cost a pass over the nodes.
const MAX_TERMS: usize = 4096;
/// The most ranges of hosts and ranks.
const MAX_RANGES: usize = 1 << 16;

/// How much of each limit is left.
pub(super) struct Room {
    terms: Cell<usize>,
    ranges: Cell<usize>,
}

impl Room {
    pub fn new() -> Room {
        Room {
            terms: MAX_TERMS.into(),
            ranges: MAX_RANGES.into(),
        }
    }

    fn take_terms(&self, count: usize) -> Result<(), String> {
        let left = self.terms.get().checked_sub(count);
        left.map(|left| self.terms.set(left))
            .ok_or_else(|| format!("a constraint may have {MAX_TERMS} terms"))
    }

    fn take_ranges(&self, count: usize) -> Result<(), String> {
        self.ranges
            .get()
            .checked_sub(count)
            .map(|left| self.ranges.set(left))
            .ok_or_else(too_many_ranges)
    }

    pub fn hosts(&self, text: &str) -> Result<Hostlist, String> {
        match Hostlist::parse_within(text, self.ranges.get() as u64) {
            Ok(hosts) => self.take_ranges(hosts.range_count()).map(|()| hosts),
            Err(HostlistError::TooManyHosts) => Err(format!("too many hosts: {}", too_many_ranges())),
            Err(error) => Err(error.to_string()),
        }
    }

    pub fn ranks(&self, text: &str) -> Result<Idset, String> {
        let ranks = text.parse::<Idset>().map_err(|error| error.to_string())?;
        self.take_ranges(ranks.ranges().len())?;
        Ok(ranks)
    }

    fn operands<'de, A: MapAccess<'de>, T>(
        &self,
        map: &mut A,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Vec<T>, A::Error> {
        let texts: Vec<String> = map.next_value()?;
        self.take_terms(texts.len())
            .and_then(|()| texts.iter().map(|text| parse(text)).collect())
            .map_err(Error::custom)
    }
}

fn too_many_ranges() -> String {
    format!("a constraint may name {MAX_RANGES} ranges of hosts and ranks")
}

impl<'de> Deserialize<'de> for Constraint {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Term(&Room::new()).deserialize(deserializer)
    }
}

struct Term<'a>(&'a Room);

impl<'de> DeserializeSeed<'de> for Term<'_> {
    type Value = Constraint;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Constraint, D::Error> {
        self.0.take_terms(1).map_err(Error::custom)?;
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Term<'_> {
    type Value = Constraint;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(r#"a constraint such as {"properties": ["ssd"]}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Constraint, A::Error> {
        let (room, mut terms) = (self.0, Vec::new());
        while let Some(operator) = map.next_key::<String>()? {
            // An operator beyond the first stands for an object of its own.
            room.take_terms(usize::from(!terms.is_empty())).map_err(Error::custom)?;
            terms.push(match operator.as_str() {
                "properties" => Constraint::properties(room.operands(&mut map, |name| Ok(name.to_owned()))?)
                    .map_err(Error::custom)?,
                "hostlist" => Constraint::Hostlist(room.operands(&mut map, |text| room.hosts(text))?),
                "ranks" => Constraint::Ranks(room.operands(&mut map, |text| room.ranks(text))?),
                "and" => Constraint::And(map.next_value_seed(ConstraintTerms(room))?),
                "or" => Constraint::Or(map.next_value_seed(ConstraintTerms(room))?),
                "not" => Constraint::Not(map.next_value_seed(ConstraintTerms(room))?),
                _ => {
                    return Err(Error::custom(format!(
                        "unknown constraint operator {operator:?}; use {OPERATORS}"
                    )));
                }
            });
        }
        Ok(if terms.len() > 1 {
            Constraint::And(terms)
        } else {
            terms.pop().unwrap_or_default()
        })
    }
}

struct ConstraintTerms<'a>(&'a Room);

impl<'de> DeserializeSeed<'de> for ConstraintTerms<'_> {
    type Value = Vec<Constraint>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for ConstraintTerms<'_> {
    type Value = Vec<Constraint>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of constraints")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| list.next_element_seed(Term(self.0)).transpose()).collect()
    }
}
