// SPDX-License-Identifier: MPL-2.0
//! `flux kvs dir` and `flux kvs ls`. Names and values may be a guest's, so control characters are shown, not obeyed.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_client::kvs::{EntryKind, Kvs, ListEntry};
use ferroflux_format::text;
use ferroflux_wire::Errno;
use unicode_width::UnicodeWidthStr;

use super::{KvsNamespaceArgs, KvsSourceArgs, child};
use crate::command::Run;
use crate::output::terminal_width;
use crate::storage::warn;

const DEFAULT_WIDTH: usize = 80;
const ELLIPSIS: &str = "...";

/// The blanks between two columns of `ls`.
const GAP: usize = 4;

/// The width to fill. The option's zero means no limit.
fn width(option: Option<usize>) -> usize {
    match option.or_else(terminal_width).unwrap_or(DEFAULT_WIDTH) {
        0 => usize::MAX,
        width => width,
    }
}

/// Print the keys of a directory with their values
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs dir -R run")]
pub struct Dir {
    #[command(flatten)]
    source: KvsSourceArgs,
    /// Go into the directories within
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Leave out the values
    #[arg(short, long)]
    directory: bool,
    /// Cut values to fit N columns; 0 cuts none [default: the terminal's width]
    #[arg(short, long, value_name = "N")]
    width: Option<usize>,
    /// The directory
    #[arg(default_value = ".")]
    key: String,
}

impl Run for Dir {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut out) = (Client::connect()?, BufWriter::new(io::stdout().lock()));
        let mut kvs = self.source.open(&mut flux);
        let entries = kvs.list(&self.key)?;
        self.print(&mut kvs, &self.key, entries, width(self.width), &mut out)?;
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Dir {
    fn print(
        &self,
        kvs: &mut Kvs,
        parent: &str,
        entries: Vec<ListEntry>,
        width: usize,
        out: &mut impl Write,
    ) -> Result<()> {
        for ListEntry { name, kind } in entries {
            let key = child(parent, &name);
            let shown = text::escape(&key);
            match kind {
                EntryKind::Symlink(link) => writeln!(out, "{shown} -> {}", text::escape(&link.to_string()))?,
                EntryKind::Value if self.directory => writeln!(out, "{shown}")?,
                EntryKind::Value => {
                    let room = width.saturating_sub(shown.width() + " = ".len());
                    writeln!(out, "{shown} = {}", excerpt(&kvs.get(&key)?, room))?;
                }
                EntryKind::Directory => match if self.recursive { kvs.list(&key)? } else { Vec::new() } {
                    entries if entries.is_empty() => writeln!(out, "{shown}.")?,
                    entries => self.print(kvs, &key, entries, width, out)?,
                },
            }
        }
        Ok(())
    }
}

/// The start of a value, as far as it is printable and fits in `room`. It ends in dots if it was cut.
fn excerpt(value: &[u8], room: usize) -> String {
    let valid = value.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let printable = valid.split(text::is_unsafe).next().unwrap_or_default();
    if printable.len() == value.len() && printable.chars().count() <= room {
        return printable.to_owned();
    }
    printable
        .chars()
        .take(room.saturating_sub(ELLIPSIS.len()))
        .chain(ELLIPSIS.chars())
        .collect()
}

/// List keys, as ls lists files
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs ls -F $(flux job id --to=kvs $(flux job last))")]
pub struct Ls {
    #[command(flatten)]
    namespace: KvsNamespaceArgs,
    /// Go into the directories within
    #[arg(short = 'R', long)]
    recursive: bool,
    /// List a directory itself, not what is in it
    #[arg(short, long)]
    directory: bool,
    /// Fill N columns; 0 makes one line [default: the terminal's width]
    #[arg(short, long, value_name = "N")]
    width: Option<usize>,
    /// List one entry on each line
    #[arg(short = '1', long = "1")]
    single: bool,
    /// Mark a directory with . and a link with @
    #[arg(short = 'F', long)]
    classify: bool,
    /// The keys
    #[arg(value_name = "KEY", default_value = ".")]
    keys: Vec<String>,
}

impl Run for Ls {
    fn run(mut self) -> Result<ExitCode> {
        let (mut flux, mut out) = (Client::connect()?, BufWriter::new(io::stdout().lock()));
        let mut kvs = self.namespace.open(&mut flux);
        let (mut singles, mut directories, mut code) = (Vec::new(), Vec::new(), ExitCode::SUCCESS);
        self.keys.sort();
        for key in &self.keys {
            let name = Some(key.trim_end_matches('.'))
                .filter(|name| !name.is_empty())
                .unwrap_or(".")
                .to_owned();
            match kvs
                .kind(key)
                .and_then(|kind| Ok((self.contents(&mut kvs, key, &kind)?, kind)))
            {
                Ok((Some(entries), _)) => directories.push((name, entries)),
                Ok((None, kind)) => singles.push(ListEntry { name, kind }),
                Err(error) => {
                    warn(&format!("flux-kvs: {error}"));
                    code = ExitCode::FAILURE;
                }
            }
        }
        self.print_columns(&singles, &mut out)?;
        let is_headed = self.recursive || singles.len() + directories.len() > 1;
        self.print_directories(&mut kvs, directories, is_headed.then_some(singles.is_empty()), &mut out)?;
        out.flush()?;
        Ok(code)
    }
}

impl Ls {
    /// The entries of a key that was named, unless it is to be listed itself.
    fn contents(
        &self,
        kvs: &mut Kvs,
        key: &str,
        kind: &EntryKind,
    ) -> Result<Option<Vec<ListEntry>>, ferroflux_wire::Error> {
        match kind {
            EntryKind::Directory if !self.directory => kvs.list(key).map(Some),
            EntryKind::Symlink(_) if !self.directory && (!self.classify || key.ends_with('.')) => match kvs.list(key) {
                Err(error) if [Errno::ENOENT, Errno::ENOTDIR, Errno::ENOTSUP].contains(&error.errno) => Ok(None),
                other => other.map(Some),
            },
            _ => Ok(None),
        }
    }

    /// `heading` is absent for a lone directory, and otherwise says whether nothing has been printed yet.
    fn print_directories(
        &self,
        kvs: &mut Kvs,
        directories: Vec<(String, Vec<ListEntry>)>,
        mut heading: Option<bool>,
        out: &mut impl Write,
    ) -> Result<()> {
        for (key, entries) in directories {
            if let Some(is_first) = &mut heading {
                writeln!(
                    out,
                    "{}{}:",
                    if std::mem::take(is_first) { "" } else { "\n" },
                    text::escape(&key)
                )?;
            }
            self.print_columns(&entries, out)?;
            for entry in entries
                .iter()
                .filter(|entry| self.recursive && entry.kind == EntryKind::Directory)
            {
                let key = child(&key, &entry.name);
                let entries = kvs.list(&key)?;
                self.print_directories(kvs, vec![(key, entries)], Some(false), out)?;
            }
        }
        Ok(())
    }

    fn print_columns(&self, entries: &[ListEntry], out: &mut impl Write) -> io::Result<()> {
        let mark = |kind: &EntryKind| match kind {
            EntryKind::Directory if self.classify => ".",
            EntryKind::Symlink(_) if self.classify => "@",
            _ => "",
        };
        let cells: Vec<_> = entries
            .iter()
            .map(|entry| text::escape(&entry.name).into_owned() + mark(&entry.kind))
            .collect();
        let cell_width = cells.iter().map(|cell| cell.width()).max().unwrap_or(0) + GAP;
        let columns = if self.single {
            1
        } else {
            (width(self.width) / cell_width).max(1)
        };
        let rows = cells.len().div_ceil(columns);
        for row in 0..rows {
            let mut padding = 0;
            for cell in cells.iter().skip(row).step_by(rows) {
                write!(out, "{:padding$}{cell}", "")?;
                padding = cell_width - cell.width();
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::excerpt;

    #[test]
    fn an_excerpt_stops_at_the_width_and_at_what_cannot_be_printed() {
        assert_eq!(excerpt(b"abcdef", 6), "abcdef");
        assert_eq!(excerpt(b"abcdefg", 6), "abc...");
        assert_eq!(excerpt("ƒƒ\x1b[2J".as_bytes(), 80), "ƒƒ...");
        assert_eq!(excerpt(b"a\xff", usize::MAX), "a...");
        assert_eq!(excerpt(b"", 0), "");
    }
}
