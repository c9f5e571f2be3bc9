// SPDX-License-Identifier: MPL-2.0
//! `flux batch`: submits a script that runs in an instance of its own.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::FromArgMatches;
use clap::error::ErrorKind;
use ferroflux_format::text;
use ferroflux_jobspec::directives::{self, Directive};
use ferroflux_jobspec::{ByteString, Destination, JobRequest, NestedInstance};

use super::describe::{Fill, InstanceOptions, JobOptions, Template, read_file, slurm};
use super::sweep::{Sweep, SweepOptions};
use crate::command::{Command, Run, advise};
use crate::output::warning;

const NAME: &str = "batch";

/// Submit a script that runs in an instance of its own, and print its id
#[derive(clap::Parser)]
#[command(
    after_help = "Lines of the script such as `#flux: -N4` set options, which the command line overrides.
Output goes to flux-{{id}}.out.

Examples:
  flux batch -N4 -t 2h workflow.sh
  flux batch -N1 --cc=1-20 --output=run.{cc} --wait study.sh
  flux batch -n8 --wrap 'flux run -n8 ./simulate && ./plot'"
)]
pub struct SubmitScript {
    /// The script and its arguments [default: standard input]
    #[arg(trailing_var_arg = true, value_name = "SCRIPT")]
    words: Vec<OsString>,
    /// Make a script for /bin/sh of the arguments, or of standard input
    #[arg(long)]
    wrap: bool,
    #[command(flatten)]
    instance: InstanceOptions,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    sweep: SweepOptions,
}

impl Run for SubmitScript {
    const USAGE_EXIT_CODE: u8 = 2;

    fn advice(option: &str) -> Option<&'static str> {
        slurm::advice_for_instances(option)
    }

    fn run(self) -> Result<ExitCode> {
        let name = self.words.first().map_or(NAME.into(), ByteString::from_os_str);
        let (job_name, script) = (self.job_name(), self.script()?);
        let lines = text::normalize(&script)?;
        let directives = directives::parse(&lines).with_context(|| name.to_string())?;
        let batch = if directives.is_empty() {
            self
        } else {
            with_defaults(&directives).with_context(|| name.to_string())?
        };
        if let Some((line, system)) = directives::foreign(&lines).filter(|_| directives.is_empty()) {
            let advice = format!(
                "{name}: line {line} is a directive for {system}, which Flux does not read: write lines such as \
                 `#flux: --nodes=2 --time-limit=30m --queue=NAME`, with the options of `flux batch --help`"
            );
            ensure!(batch.instance.has_size(), advice);
            warning!("flux-batch: warning: {}", text::escape(&advice));
        }
        let sweep = Sweep {
            program: "flux-batch",
            job: &batch.job,
            options: &batch.sweep,
            has_size: true,
            has_fields: batch.sweep.has_copies(),
            request: &|fill| batch.request(&script, &job_name, fill),
            inputs: None,
        };
        sweep.run()
    }
}

impl SubmitScript {
    fn request(&self, script: &[u8], job_name: &str, fill: &Fill) -> Result<JobRequest> {
        // A wrapped command is a part of the command line, and so has fields. A script file has none.
        let script = if self.wrap && !self.words.is_empty() {
            let template = Template::from(OsString::from_vec(script.to_vec()));
            fill.read("--wrap", &template, |text| Ok(ByteString::from_encoded(text)))?
        } else {
            ByteString::from_bytes(script)
        };
        let instance = NestedInstance {
            script: Some(script),
            ..NestedInstance::default()
        };
        let arguments = self.words.get(1..).unwrap_or_default();
        let mut request = self.instance.request(arguments, instance, fill)?;
        request.name = Some(job_name.to_owned());
        if !self.sweep.watch {
            request.shell.output = Some(Destination::File("flux-{{id}}.out".into()));
        }
        Ok(request)
    }

    /// The base name of the script, or of the program that is wrapped. Other users see a job's name, so it must not
    /// hold a directory, an argument or the value of a variable.
    fn job_name(&self) -> String {
        let first = self.words.first().map(ByteString::from_os_str).unwrap_or_default();
        let mut path = first.as_str();
        if self.wrap {
            let is_plain = |word: &&str| word.chars().all(|it| it.is_alphanumeric() || "/._+-~".contains(it));
            path = path.split_whitespace().next().filter(is_plain).unwrap_or_default();
        }
        path.rsplit('/')
            .find(|part| !part.is_empty())
            .unwrap_or(NAME)
            .to_owned()
    }

    fn script(&self) -> Result<Vec<u8>> {
        let body = match self.words.first() {
            Some(_) if self.wrap => [self.words.join(" ".as_ref()).as_bytes(), b"\n"].concat(),
            Some(path) => with_unix_lines(read_file(Path::new(path))?)?,
            None if io::stdin().is_terminal() && !self.wrap => bail!("name a script, pipe one in, or use --wrap"),
            None => with_unix_lines(read_file(Path::new("-"))?)?,
        };
        if self.wrap {
            return Ok([b"#!/bin/sh\n", &body[..]].concat());
        }
        ensure!(
            body.starts_with(b"#!"),
            "a script must begin with a line such as #!/bin/sh; to run a command, use --wrap"
        );
        Ok(body)
    }
}

/// Converts a script that another system's editor saved. If its first line is sound it is left byte for byte, since
/// it may hold binary data.
fn with_unix_lines(script: Vec<u8>) -> Result<Vec<u8>> {
    let converted = text::normalize(&script)?;
    let first_line = |bytes: &[u8]| bytes.split(|&byte| byte == b'\n').next().map(<[u8]>::to_vec);
    Ok(if first_line(&converted) == first_line(&script) {
        script
    } else {
        converted.into_owned()
    })
}

/// Parses the command line again, with the options of the directives in front of it.
fn with_defaults(directives: &[Directive]) -> Result<SubmitScript> {
    let mut definition = Command::new::<SubmitScript>(NAME).definition();
    let mut arguments = Vec::new();
    for Directive { line, words } in directives {
        let words: Vec<_> = words.iter().cloned().map(OsString::from_vec).collect();
        match definition.try_get_matches_from_mut(&words) {
            Ok(matches) if matches.contains_id("words") || words.iter().any(|word| word == "--") => {
                bail!("line {line}: a directive holds only options; quote a value that has blanks");
            }
            // An option that this one requires may be on another line, so its absence is no error here.
            Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => {
                let message = advise::<SubmitScript>(&error).unwrap_or_else(|| error.render().to_string());
                bail!(
                    "line {line}: {}",
                    message.lines().next().unwrap_or_default().trim_start_matches("error: ")
                );
            }
            _ => arguments.extend(words),
        }
    }
    arguments.extend(std::env::args_os().skip(1).skip_while(|word| word != NAME).skip(1));
    Ok(SubmitScript::from_arg_matches(
        &definition.try_get_matches_from_mut(arguments)?,
    )?)
}
