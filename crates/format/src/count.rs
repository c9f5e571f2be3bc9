// SPDX-License-Identifier: MPL-2.0
//! How many of a resource a job accepts: a number, a range or a set (RFC 14 and RFC 45).
//!
//! Every count accepts at least one value, and never zero.

use std::fmt;
use std::str::FromStr;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Idset, decimal};

/// The acceptable amounts of a resource.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Count {
    /// Exactly this many.
    Exact(u64),
    /// Any step of a range; the more the better.
    Range(Range),
    /// Any member of a set; the more the better.
    Set(Idset),
}

/// The amounts from `min` up to `max`, each made from the one before by `operator` and `operand`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Range {
    min: u64,
    max: Option<u64>,
    operator: Operator,
    operand: u64,
}

/// How a range steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operator {
    /// `+`
    #[serde(rename = "+")]
    Add,
    /// `*`
    #[serde(rename = "*")]
    Multiply,
    /// `^`
    #[serde(rename = "^")]
    Power,
}

/// A count that accepts nothing, or text that is not a count.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CountError {
    /// Zero is among the values.
    #[error("a count must be at least 1")]
    Zero,
    /// The range is empty.
    #[error("max must be at least min")]
    MaxBelowMin,
    /// The range would never advance.
    #[error(
        "the range never advances: + needs an operand of 1 or more, * and ^ of 2 or more, and ^ a min of 2 or more"
    )]
    NoProgress,
    /// Only one of `operator` and `operand` is given.
    #[error("operator and operand must be given together")]
    HalfAStep,
    /// The text has none of the forms.
    #[error("invalid count {0:?}: expected a number (4), a range (2-8, 2+, 2-16:2:*) or a set (4,9,16)")]
    Syntax(String),
}

impl Range {
    /// Checks and builds a range. No `max` means no limit.
    pub fn new(min: u64, max: Option<u64>, operator: Operator, operand: u64) -> Result<Range, CountError> {
        let advances = match operator {
            Operator::Add => operand >= 1,
            Operator::Multiply => operand >= 2,
            Operator::Power => operand >= 2 && min >= 2,
        };
        match () {
            _ if min == 0 => Err(CountError::Zero),
            _ if max.is_some_and(|max| max < min) => Err(CountError::MaxBelowMin),
            _ if !advances => Err(CountError::NoProgress),
            _ => Ok(Range {
                min,
                max,
                operator,
                operand,
            }),
        }
    }

    fn largest_up_to(&self, limit: u64) -> Option<u64> {
        let limit = limit.min(self.max.unwrap_or(u64::MAX));
        let room = limit.checked_sub(self.min)?;
        let step = |amount: &u64| match self.operator {
            Operator::Power => amount.checked_pow(self.operand.try_into().ok()?),
            _ => amount.checked_mul(self.operand),
        };
        match self.operator {
            Operator::Add => Some(limit - room % self.operand),
            _ => std::iter::successors(Some(self.min), step)
                .take_while(|&amount| amount <= limit)
                .last(),
        }
    }
}

impl Count {
    /// The least acceptable amount.
    pub fn min(&self) -> u64 {
        match self {
            Count::Exact(amount) => *amount,
            Count::Range(range) => range.min,
            Count::Set(set) => set.first().unwrap_or(1).into(),
        }
    }

    /// The greatest acceptable amount, unless there is no limit.
    pub fn max(&self) -> Option<u64> {
        match self {
            Count::Range(Range { max: None, .. }) => None,
            _ => self.largest_up_to(u64::MAX),
        }
    }

    /// The only acceptable amount, if there is just one.
    pub fn exact(&self) -> Option<u64> {
        self.max().filter(|&max| max == self.min())
    }

    /// The greatest acceptable amount that is not above `limit`.
    pub fn largest_up_to(&self, limit: u64) -> Option<u64> {
        match self {
            Count::Exact(amount) => Some(*amount).filter(|&amount| amount <= limit),
            Count::Range(range) => range.largest_up_to(limit),
            Count::Set(set) => {
                let range = set.ranges().rfind(|range| u64::from(*range.start()) <= limit)?;
                Some(limit.min((*range.end()).into()))
            }
        }
    }

    /// Whether `amount` is acceptable.
    pub fn accepts(&self, amount: u64) -> bool {
        self.largest_up_to(amount) == Some(amount)
    }
}

impl FromStr for Count {
    type Err = CountError;

    fn from_str(given: &str) -> Result<Count, CountError> {
        let syntax = || CountError::Syntax(given.to_owned());
        let number = |text| decimal::parse_strict::<u64>(text).ok_or_else(syntax);
        let text = decimal::without_brackets(given);
        if text.contains(',') {
            let set: Idset = given.parse().map_err(|_| syntax())?;
            return if set.contains(0) {
                Err(CountError::Zero)
            } else {
                Ok(Count::Set(set))
            };
        }
        if decimal::is_digits(text) {
            return Some(number(text)?)
                .filter(|&amount| amount > 0)
                .map(Count::Exact)
                .ok_or(CountError::Zero);
        }
        let mut fields = text.splitn(3, ':');
        let bounds = fields.next().unwrap_or_default();
        let (min, max) = match bounds.split_once('-') {
            Some((min, max)) => (number(min)?, Some(number(max)?)),
            None => (number(bounds.strip_suffix('+').ok_or_else(syntax)?)?, None),
        };
        let operand = fields.next().map_or(Ok(1), number)?;
        let operator = match fields.next() {
            None | Some("+") => Operator::Add,
            Some("*") => Operator::Multiply,
            Some("^") => Operator::Power,
            Some(_) => return Err(syntax()),
        };
        Range::new(min, max, operator, operand).map(Count::Range)
    }
}

/// The shortest RFC 45 or RFC 22 form.
impl fmt::Display for Count {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Range {
            min,
            max,
            operator,
            operand,
        } = match self {
            Count::Exact(amount) => return amount.fmt(formatter),
            Count::Set(set) => return set.fmt(formatter),
            Count::Range(range) => range,
        };
        match max {
            Some(max) => write!(formatter, "{min}-{max}")?,
            None => write!(formatter, "{min}+")?,
        }
        match operator {
            Operator::Add if *operand == 1 => Ok(()),
            Operator::Add => write!(formatter, ":{operand}"),
            Operator::Multiply => write!(formatter, ":{operand}:*"),
            Operator::Power => write!(formatter, ":{operand}:^"),
        }
    }
}

/// A range as RFC 14 spells it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RangeFields {
    min: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    max: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    operator: Option<Operator>,
    #[serde(skip_serializing_if = "Option::is_none")]
    operand: Option<u64>,
}

impl Serialize for Count {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Count::Exact(amount) => serializer.serialize_u64(amount),
            Count::Set(ref set) => set.serialize(serializer),
            Count::Range(Range {
                min,
                max,
                operator,
                operand,
            }) => {
                // Fluxion wants `max`, `operator` and `operand` all together or not at all.
                let spelled = max.is_some() || (operator, operand) != (Operator::Add, 1);
                let (operator, operand) = spelled.then_some((operator, operand)).unzip();
                RangeFields {
                    min,
                    max,
                    operator,
                    operand,
                }
                .serialize(serializer)
            }
        }
    }
}

struct CountVisitor;

impl<'de> Visitor<'de> for CountVisitor {
    type Value = Count;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a positive integer, a range such as \"2-8\", or an object with min and max")
    }

    fn visit_u64<E: de::Error>(self, amount: u64) -> Result<Count, E> {
        if amount == 0 {
            Err(E::custom(CountError::Zero))
        } else {
            Ok(Count::Exact(amount))
        }
    }

    fn visit_i64<E: de::Error>(self, amount: i64) -> Result<Count, E> {
        self.visit_u64(amount.try_into().unwrap_or(0))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Count, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Count, A::Error> {
        let fields = RangeFields::deserialize(MapAccessDeserializer::new(map))?;
        let range = match (fields.operator, fields.operand) {
            (None, None) => Range::new(fields.min, fields.max, Operator::Add, 1),
            (Some(operator), Some(operand)) => Range::new(fields.min, fields.max, operator, operand),
            _ => Err(CountError::HalfAStep),
        };
        range.map(Count::Range).map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(CountVisitor)
    }
}
