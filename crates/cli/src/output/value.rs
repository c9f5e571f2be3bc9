// SPDX-License-Identifier: MPL-2.0
//! The value of one field of one row, and the order in which values sort.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt::Display;

/// The value of a field. Its kind decides the default alignment and which presentation types apply, as in Python.
#[derive(Clone, Debug, PartialEq)]
pub enum CellValue<'a> {
    /// Not known or not applicable: prints as nothing under any presentation type.
    Empty,
    /// Text, which may hold control characters.
    Text(Cow<'a, str>),
    /// A whole number, wide enough for job ids and negative exit codes.
    Int(i128),
    /// A real number. Times are seconds since the epoch, and durations are seconds.
    Float(f64),
    /// Prints as `True` or `False`.
    Bool(bool),
}

impl CellValue<'_> {
    /// The text that `value` displays as.
    pub fn display(value: impl Display) -> CellValue<'static> {
        CellValue::Text(value.to_string().into())
    }

    /// The value as a real number, if it is a number.
    pub(super) fn as_float(&self) -> Option<f64> {
        match *self {
            CellValue::Int(number) => Some(number as f64),
            CellValue::Float(number) => Some(number),
            CellValue::Bool(flag) => Some(f64::from(u8::from(flag))),
            CellValue::Empty | CellValue::Text(_) => None,
        }
    }

    /// Empty values sort first, then numbers, then text.
    pub(super) fn compare(&self, other: &CellValue<'_>) -> Ordering {
        match (self, other) {
            (CellValue::Int(left), CellValue::Int(right)) => left.cmp(right),
            (CellValue::Text(left), CellValue::Text(right)) => left.cmp(right),
            _ => match (self.as_float(), other.as_float()) {
                (Some(left), Some(right)) => left.total_cmp(&right),
                _ => self.sort_class().cmp(&other.sort_class()),
            },
        }
    }

    fn sort_class(&self) -> u8 {
        match self {
            CellValue::Empty => 0,
            CellValue::Text(text) if text.is_empty() => 0,
            CellValue::Int(_) | CellValue::Float(_) | CellValue::Bool(_) => 1,
            CellValue::Text(_) => 2,
        }
    }
}

impl<'a> From<&'a str> for CellValue<'a> {
    fn from(text: &'a str) -> Self {
        CellValue::Text(text.into())
    }
}

impl From<String> for CellValue<'_> {
    fn from(text: String) -> Self {
        CellValue::Text(text.into())
    }
}

impl From<f64> for CellValue<'_> {
    fn from(number: f64) -> Self {
        CellValue::Float(number)
    }
}

impl From<bool> for CellValue<'_> {
    fn from(flag: bool) -> Self {
        CellValue::Bool(flag)
    }
}

impl<'a, T: Into<CellValue<'a>>> From<Option<T>> for CellValue<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(CellValue::Empty, Into::into)
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for CellValue<'_> {
            fn from(number: $integer) -> Self {
                CellValue::Int(number as i128)
            }
        }
    )*};
}
from_integers!(u8, u16, u32, u64, usize, i32, i64);
