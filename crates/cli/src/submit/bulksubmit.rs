// SPDX-License-Identifier: MPL-2.0
//! `flux bulksubmit`: a job for each input or row of a table, or for each combination of several lists.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, IsTerminal, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail, ensure};
use ferroflux_client::Table;
use ferroflux_format::text;
use ferroflux_jobspec::ByteString;

use super::describe::{Definitions, InputList, Inputs, JobOptions, TaskOptions, Template, read_file, slurm};
use super::sweep::{Sweep, SweepOptions};
use crate::command::Run;

/// Submit a job for each line of input or row of a table, or for each combination of lists
#[derive(clap::Parser)]
#[command(after_help = "Fields, in the command and in options:
  {} {0} {1}         an input: of the next list, or of the list with this number
  {NAME}             the cell of --table in this column, in any letter case
  {.%} {./} {./%}    without its extension, its directory, or both; {.//} is its directory
  {seq} {seq1} {cc}  the job's number from 0 or from 1, and its copy's; {seq:03d} pads it
  {lbrace} {rbrace}  a brace

Examples:
  ls *.dat | flux bulksubmit --output={.%}.out ./analyze {}
  flux bulksubmit --table=runs.csv --output=out/{name}.log ./simulate --rate={rate}
  flux bulksubmit --watch -n{0} ./solve --size={1} ::: 1 2 4 ::: small large")]
pub struct BulkSubmit {
    /// The command, and then lists: `::: INPUT...` or `:::: FILE`. With + after the colons, a list goes along with the
    /// others instead of multiplying them [default list: standard input]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
    /// Submit a job for each row of this CSV or TSV file, whose first line names the columns, or of these JSON lines
    #[arg(long, value_name = "FILE", help_heading = "Inputs")]
    table: Option<PathBuf>,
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
    size: TaskOptions,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    sweep: SweepOptions,
}

impl Run for BulkSubmit {
    const USAGE_EXIT_CODE: u8 = 2;

    fn advice(option: &str) -> Option<&'static str> {
        slurm::advice_for_tasks(option)
    }

    fn run(self) -> Result<ExitCode> {
        let is_mark = |word: &OsString| matches!(word.to_str(), Some(":::" | ":::+" | "::::" | "::::+"));
        let mut sections = self.words.chunk_by(|_, next| !is_mark(next)).peekable();
        let command: Vec<_> = match sections.next_if(|section| !is_mark(&section[0])) {
            Some(words) => words.iter().cloned().map(Template::from).collect(),
            None if self.table.is_some() => bail!("--table needs a command, as in ./simulate --rate={{rate}}"),
            None => vec![OsString::from("{}").into()],
        };
        let inputs = self.inputs(sections.map(|section| self.list(section)).collect::<Result<_>>()?)?;
        let sweep = Sweep {
            program: "flux-bulksubmit",
            job: &self.job,
            options: &self.sweep,
            has_size: self.size.has_size(),
            has_fields: true,
            request: &|fill| self.size.request(&command, fill),
            inputs: Some(&inputs),
        };
        sweep.run()
    }
}

impl BulkSubmit {
    /// The table with the lists of the command line, or else standard input.
    fn inputs(&self, mut lists: Vec<InputList>) -> Result<Inputs> {
        let read_table = |path: &Path| Table::parse(&read_file(path)?).with_context(|| path.display().to_string());
        let table = self.table.as_deref().map(read_table).transpose()?;
        if lists.is_empty() && table.is_some() {
            ensure!(
                self.sep.is_none() && self.define.is_empty(),
                "--sep and --define apply to lists, not to a table; its first line decides on its separator"
            );
        } else if lists.is_empty() {
            ensure!(
                !io::stdin().is_terminal(),
                "no inputs: pipe them in, list them after :::, or give --table"
            );
            lists.push(InputList {
                inputs: self.read_inputs(Path::new("-"))?,
                is_linked: false,
            });
        }
        let mut definitions = Definitions::new();
        for option in &self.define {
            let (name, values) = define(option, &lists).context("--define")?;
            definitions.insert(name, values);
        }
        let mut inputs = Inputs::new(table, lists, definitions)?;
        if self.shuffle {
            inputs.shuffle();
        }
        Ok(inputs)
    }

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
