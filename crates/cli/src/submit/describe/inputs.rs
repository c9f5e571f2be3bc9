// SPDX-License-Identifier: MPL-2.0
//! The inputs of `flux bulksubmit`: a table and lists, and the rows that their combinations make.
//!
//! All text that comes out of here is in the encoding of [`ByteString`].

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferroflux_client::{Copies, Table};
use ferroflux_jobspec::ByteString;

/// For the name of each `--define`, its value for each input.
pub type Definitions = BTreeMap<String, BTreeMap<String, String>>;

/// A list of inputs.
pub struct InputList {
    pub inputs: Vec<String>,
    /// It is cycled through as the jobs go by, and adds no jobs.
    pub is_linked: bool,
}

/// Each row of the table, if there is one, with each combination of the lists.
pub struct Inputs {
    table: Option<Table>,
    lists: Vec<InputList>,
    definitions: Definitions,
    /// The numbers of the rows, in the order of submission.
    order: Vec<u64>,
    /// For each list and each column, whether any job has had a field that depends on it.
    used_lists: Vec<Cell<bool>>,
    used_columns: Vec<Cell<bool>>,
}

/// An error that concerns a whole column, and not the row in which it came to light.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct ColumnFault(String);

/// One combination of the inputs.
pub struct InputRow<'a> {
    source: &'a Inputs,
    /// Its position among the combinations, from 0.
    sequence: u64,
    /// Its row of the table.
    table_row: usize,
    /// One input from each list.
    inputs: Vec<&'a str>,
}

impl Inputs {
    pub fn new(table: Option<Table>, lists: Vec<InputList>, definitions: Definitions) -> Result<Inputs> {
        ensure!(
            table.is_some() || lists.first().is_some_and(|first| !first.is_linked),
            "the first list has none to go along with: leave out the +"
        );
        ensure!(
            lists.iter().all(|list| !list.inputs.is_empty()),
            "a list of inputs is empty, so there are no jobs"
        );
        let sizes = lists
            .iter()
            .filter(|list| !list.is_linked)
            .map(|list| list.inputs.len());
        let total = sizes
            .chain(table.as_ref().map(Table::row_count))
            .try_fold(1_u64, |total, size| total.checked_mul(size as u64))
            .filter(|&total| total <= Copies::MAX)
            .with_context(|| {
                format!(
                    "the inputs make more than {} jobs, the most for one command",
                    Copies::MAX
                )
            })?;
        Ok(Inputs {
            order: (0..total).collect(),
            used_lists: vec![Cell::new(false); lists.len()],
            used_columns: vec![Cell::new(false); table.as_ref().map_or(0, |table| table.names().len())],
            table,
            lists,
            definitions,
        })
    }

    /// Puts the rows in a random order.
    pub fn shuffle(&mut self) {
        let random = RandomState::new();
        self.order.sort_by_cached_key(|&sequence| random.hash_one(sequence));
    }

    pub fn row_count(&self) -> usize {
        self.order.len()
    }

    pub fn rows(&self) -> impl Iterator<Item = InputRow<'_>> {
        self.order.iter().map(|&sequence| self.row(sequence))
    }

    /// The combination with this number. The last list changes fastest, and the table's row slowest.
    fn row(&self, sequence: u64) -> InputRow<'_> {
        let mut rest = sequence;
        let mut inputs = Vec::with_capacity(self.lists.len());
        for list in self.lists.iter().rev() {
            let size = list.inputs.len() as u64;
            let position = if list.is_linked { sequence } else { rest } % size;
            rest /= if list.is_linked { 1 } else { size };
            inputs.push(list.inputs[position as usize].as_str());
        }
        inputs.reverse();
        InputRow {
            source: self,
            sequence,
            table_row: rest as usize,
            inputs,
        }
    }

    /// Refuses a table or a list that has made no difference to any job so far.
    pub fn require_all_used(&self) -> Result<()> {
        if let Some(table) = self.table.as_ref().filter(|_| !self.used_columns.iter().any(Cell::get)) {
            let names: Vec<_> = table.names().filter(|name| !name.is_empty()).take(10).collect();
            bail!(
                "no column of the table is used: write {{{}}} where it belongs",
                names.join("} or {")
            );
        }
        if let Some(list) = self.used_lists.iter().position(|used| !used.get()) {
            bail!(
                "the inputs of list {} are not used: write {{{list}}} where they belong, or repeat jobs with --cc",
                list + 1
            );
        }
        Ok(())
    }
}

impl<'a> InputRow<'a> {
    pub fn has_table(&self) -> bool {
        self.source.table.is_some()
    }

    /// Its position among the combinations, from 0, whatever their order of submission.
    pub fn sequence(&self) -> usize {
        self.sequence as usize
    }

    /// The row as a job's `{input}` shows it: `NAME=CELL` for each column that has been used, and the lists' inputs.
    pub fn text(&self) -> String {
        let mut words = Vec::new();
        if let Some(table) = &self.source.table {
            for (column, name) in table.names().enumerate() {
                if self.source.used_columns[column].get() {
                    let word = format!("{name}={}", table.cell(self.table_row, column));
                    words.push(Cow::from(ByteString::from(word.as_str()).into_string()));
                }
            }
        }
        words.extend(self.inputs.iter().copied().map(Cow::from));
        words.join(" ")
    }

    /// Names the row in an error from building its job.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.source.table {
            Some(_) if error.is::<ColumnFault>() => error,
            Some(table) => error.context(format!("for line {} of the table", table.line(self.table_row))),
            None => error.context(format!("for the input {}", self.inputs.join(" "))),
        }
    }

    /// The row's number, which stands for the inputs of all its lists.
    pub(super) fn use_sequence(&self) -> u64 {
        for used in &self.source.used_lists {
            used.set(true);
        }
        self.sequence
    }

    /// The value of `COLUMN` or `COLUMN.PART`, if the table has such a column.
    pub(super) fn cell(&self, field: &str) -> Result<Option<Cow<'a, str>>> {
        let Some(table) = &self.source.table else {
            return Ok(None);
        };
        for (name, part) in [(field, "")].into_iter().chain(field.rsplit_once('.')) {
            let Some(column) = table.find(name).map_err(|error| ColumnFault(error.to_string()))? else {
                continue;
            };
            self.source.used_columns[column].set(true);
            let cell = part_of_path(table.cell(self.table_row, column), part).with_context(|| {
                format!("{{{field}}} is not a field: a column may be followed by .%, ./, ./% or .//")
            })?;
            return Ok(Some(ByteString::from(cell).into_string().into()));
        }
        Ok(None)
    }

    /// The value of `[INDEX][.PART]`.
    pub(super) fn input(&self, field: &str, next_input: &mut usize) -> Result<&'a str> {
        let unknown = || match &self.source.table {
            Some(table) => {
                let cause = table.no_such_column(field);
                ColumnFault(format!("{cause}; to keep the braces, write {{lbrace}}{field}}}")).into()
            }
            None => anyhow!(
                "{{{field}}} is not a field: write {{}}, {{0}}, {{.%}}, {{./}}, {{./%}}, {{.//}}, {{seq}}, {{seq1}} or \
                 {{cc}}; or {{lbrace}}{field}}} to keep the braces"
            ),
        };
        // A column is never taken by its number: a table that lacks the line of names would lose its first row unnoticed.
        let last = self.inputs.len().checked_sub(1).ok_or_else(unknown)?;
        let (index, part) = field.split_once('.').unwrap_or((field, ""));
        let position = match index {
            "" if last == 0 => 0,
            "" => std::mem::replace(next_input, *next_input + 1),
            number => number.parse().map_err(|_| unknown())?,
        };
        let Some(&input) = self.inputs.get(position) else {
            let lists = if last == 0 {
                "is only 1 list".to_owned()
            } else {
                format!("are only {} lists", last + 1)
            };
            bail!(
                "{{{field}}} stands for list {} of inputs, but there {lists}: write {{{last}}} to use an input again, \
                 or {{lbrace}}{field}}} to keep the braces",
                position as u128 + 1
            );
        };
        self.source.used_lists[position].set(true);
        let defined = || Some(self.source.definitions.get(part)?.get(input)?.as_str());
        part_of_path(input, part).or_else(defined).ok_or_else(unknown)
    }
}

/// All of a path, or for `%`, `/`, `/%` and `//` the path without its extension, its base name, both, or its directory.
fn part_of_path<'a>(path: &'a str, part: &str) -> Option<&'a str> {
    let (directory, base) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
    let extension = base.trim_start_matches('.').rsplit_once('.');
    let stem = |path: &'a str| &path[..path.len() - extension.map_or(0, |(_, extension)| extension.len() + 1)];
    Some(match part {
        "" => path,
        "%" => stem(path),
        "/" => base,
        "/%" => stem(base),
        "//" if directory.bytes().all(|byte| byte == b'/') => directory,
        "//" => directory.trim_end_matches('/'),
        _ => return None,
    })
}
