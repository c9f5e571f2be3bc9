// SPDX-License-Identifier: MPL-2.0
//! `flux bulksubmit`: a job for each input, or for each combination of several lists of them.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IsTerminal, Seek, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail, ensure};
use ferroflux_format::text;
use ferroflux_jobspec::ByteString;

use super::describe::{Definitions, InputRow, Template, read_file, slurm};
use super::sweep::{MAX_JOBS, Sweep};
use crate::command::Run;

/// Submit a job for each line of input, or for each combination of lists
#[derive(clap::Parser)]
#[command(after_help = "Fields, in the command and in options:
  {} {0} {1}         an input: of the next list, or of the list with this number
  {.%} {./} {./%}    without its extension, its directory, or both; {.//} is its directory
  {seq} {seq1} {cc}  the job's number from 0 or from 1, and its copy's; {seq:03d} pads it
  {lbrace} {rbrace}  a brace

Examples:
  ls *.dat | flux bulksubmit --output={.%}.out ./analyze {}
  flux bulksubmit --watch -n{0} ./solve --size={1} ::: 1 2 4 ::: small large")]
pub struct BulkSubmit {
    /// The command, and then lists: `::: INPUT...` or `:::: FILE`. With + after the colons, a list goes along with the
    /// others instead of multiplying them [default list: standard input]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
    /// Split files at this text, or with `none` at any white space [default: newline]
    #[arg(long, value_name = "TEXT", help_heading = "Inputs")]
    sep: Option<String>,
    /// Submit the jobs in a random order
    #[arg(long, help_heading = "Inputs")]
    shuffle: bool,
    /// Make {.NAME} the value of a Python expression of the input x; this runs python3
    #[arg(long, value_name = "NAME=CODE", help_heading = "Inputs")]
    define: Vec<String>,
    #[command(flatten)]
    sweep: Sweep,
}

/// A list of inputs, in the encoding of [`ByteString`].
struct InputList {
    inputs: Vec<String>,
    /// It is cycled through as the jobs go by, and adds no jobs.
    is_linked: bool,
}

impl Run for BulkSubmit {
    const USAGE_EXIT_CODE: u8 = 2;

    fn advice(option: &str) -> Option<&'static str> {
        slurm::advice_for_tasks(option)
    }

    fn run(self) -> Result<ExitCode> {
        let is_mark = |word: &OsString| matches!(word.to_str(), Some(":::" | ":::+" | "::::" | "::::+"));
        let mut sections = self.words.chunk_by(|_, next| !is_mark(next)).peekable();
        let command = sections
            .next_if(|section| !is_mark(&section[0]))
            .map_or_else(|| vec!["{}".into()], <[_]>::to_vec);
        let mut lists = sections.map(|section| self.list(section)).collect::<Result<Vec<_>>>()?;
        if lists.is_empty() {
            ensure!(
                !io::stdin().is_terminal(),
                "no inputs: pipe them in, or list them after :::"
            );
            lists.push(InputList {
                inputs: self.read_inputs(Path::new("-"))?,
                is_linked: false,
            });
        }
        ensure!(
            !lists[0].is_linked,
            "the first list has none to go along with: leave out the +"
        );
        ensure!(
            lists.iter().all(|list| !list.inputs.is_empty()),
            "a list of inputs is empty, so there are no jobs"
        );
        let mut sizes = lists
            .iter()
            .filter(|list| !list.is_linked)
            .map(|list| list.inputs.len() as u64);
        let total = sizes.try_fold(1, u64::checked_mul).filter(|&total| total <= MAX_JOBS);
        let total =
            total.with_context(|| format!("the lists make more than {MAX_JOBS} jobs, the most for one command"))?;
        let definitions = self
            .define
            .iter()
            .map(|option| define(option, &lists).context("--define"));
        let definitions = definitions.collect::<Result<Definitions>>()?;
        let mut order: Vec<u64> = (0..total).collect();
        if self.shuffle {
            let random = RandomState::new();
            order.sort_by_cached_key(|&sequence| random.hash_one(sequence));
        }
        let used_lists = &vec![Cell::new(false); lists.len()];
        let row = |&sequence| {
            Some(InputRow {
                sequence,
                inputs: combination(&lists, sequence),
                definitions: &definitions,
                used_lists,
            })
        };
        let command: Vec<_> = command.into_iter().map(Template::from).collect();
        self.sweep.run("flux-bulksubmit", &command, order.iter().map(row))
    }
}

impl BulkSubmit {
    /// Reads a mark and the words that follow it.
    fn list(&self, section: &[OsString]) -> Result<InputList> {
        let mark = section[0].to_string_lossy();
        let inputs = match &section[1..] {
            words if !mark.starts_with("::::") => words
                .iter()
                .map(|word| ByteString::from_os_str(word).into_string())
                .collect(),
            [file] => self.read_inputs(Path::new(file))?,
            _ => bail!("{mark} takes one file, or - for standard input"),
        };
        Ok(InputList {
            inputs,
            is_linked: mark.ends_with('+'),
        })
    }

    fn read_inputs(&self, path: &Path) -> Result<Vec<String>> {
        let bytes = read_file(path)?;
        let separator = self
            .sep
            .as_deref()
            .unwrap_or("\n")
            .replace("\\n", "\n")
            .replace("\\t", "\t")
            .replace("\\0", "\0");
        ensure!(!separator.is_empty(), "--sep cannot be empty");
        // Names that NUL separates are exact, and may look like UTF-16 or hold a CR.
        let contents = ByteString::from_bytes(&if separator == "\0" {
            bytes.into()
        } else {
            text::normalize(&bytes)?
        });
        let inputs: Vec<_> = match separator.as_str() {
            "none" | "None" => contents.as_str().split_ascii_whitespace().collect(),
            "\0" => contents.as_str().split('\0').collect(),
            separator => contents.as_str().trim_end_matches('\n').split(separator).collect(),
        };
        Ok(inputs
            .into_iter()
            .filter(|input| !input.trim_ascii().is_empty())
            .map(str::to_owned)
            .collect())
    }
}

/// The inputs of the job with this number. The last list changes fastest.
fn combination(lists: &[InputList], sequence: u64) -> Vec<&str> {
    let mut rest = sequence;
    let mut inputs = Vec::with_capacity(lists.len());
    for list in lists.iter().rev() {
        let size = list.inputs.len() as u64;
        let position = if list.is_linked { sequence } else { rest } % size;
        rest /= if list.is_linked { 1 } else { size };
        inputs.push(list.inputs[position as usize].as_str());
    }
    inputs.reverse();
    inputs
}

/// Evaluates `argv[1]` for each of a JSON list of inputs. One that it fails on is left out, as it may never be used.
const EVALUATOR: &str = r#"
import json, sys
code, values, failure = compile(sys.argv[1], "--define", "eval"), {}, None
for x in json.load(sys.stdin.buffer):
    try:
        values[x] = str(eval(code, {"x": x}))
    except Exception as error:
        failure = error
if not values:
    sys.exit(repr(failure))
json.dump(values, sys.stdout)
"#;

/// Works out `NAME=CODE` for every input, in one run of Python.
fn define(option: &str, lists: &[InputList]) -> Result<(String, BTreeMap<String, String>)> {
    let (name, code) = option.split_once('=').context("expected NAME=CODE")?;
    let inputs: BTreeSet<_> = lists.iter().flat_map(|list| &list.inputs).collect();
    let mut file = tempfile::tempfile_in(ferroflux_sys::local::tmpdir())?;
    file.write_all(&serde_json::to_vec(&inputs)?)?;
    file.rewind()?;
    let python = Command::new("python3")
        .args(["-c", EVALUATOR, code])
        .stdin(file)
        .stderr(Stdio::inherit())
        .output();
    let python = python.context("cannot run python3")?;
    ensure!(python.status.success(), "Python cannot evaluate {code}");
    Ok((
        name.to_owned(),
        serde_json::from_slice(&python.stdout).context("the code must not print")?,
    ))
}
