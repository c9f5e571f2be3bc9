// SPDX-License-Identifier: MPL-2.0
//! Submits arrays and reruns jobs for the Python package. Fields, tables and `--resume` are those of the commands.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ferroflux_client::job::{ArrayBounds, ArrayTarget, Flags, MemberFilter, MemberStatus, Placement, Urgency};
use ferroflux_client::{
    Client, Copies, Rerun, RerunJob, ResumeStep, Resumption, SubmitOptions, Submitter, Table, WantedJob,
};
use ferroflux_format::{ArrayId, Idset, JobId, JobSelector};
use ferroflux_jobspec::{ByteString, Environment, JobRequest, Jobspec, SizeChange};
use ferroflux_wire::proto::ingest::SubmitResult;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::submit::describe::{Definitions, Fill, InputList, InputRow, Inputs, Template, read_file};
use crate::submit::sweep::{SharedFileDetector, copy_variable};

/// The shell options that are paths, each with the option of `flux submit` that sets it.
const PATHS: [(&str, &str, &str); 3] = [
    ("input", "stdin", "--input"),
    ("output", "stdout", "--output"),
    ("output", "stderr", "--error"),
];

/// The copies of a job for each row of inputs. With neither copies nor inputs it is a single job, in no array.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SweepRequest {
    uri: String,
    /// The job. Its command, name, directory and the paths of its streams may have fields.
    jobspec: Value,
    /// The variables that the caller has set, as opposed to inherited. Their values may have fields.
    variables: Environment,
    cc: Option<String>,
    lists: Vec<Vec<ByteString>>,
    table: Option<TableSource>,
    bounds: ArrayBounds,
    resume: bool,
    urgency: Urgency,
    flags: Flags,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum TableSource {
    File(ByteString),
    /// The contents of such a file.
    Text(String),
}

/// The answer to a [`SweepRequest`].
#[derive(Serialize)]
pub struct SubmittedSweep {
    array: Option<ArrayId>,
    jobs: Vec<SubmitResult>,
    /// The jobs that were found, and not submitted again.
    skipped: Vec<JobId>,
    warnings: Vec<String>,
}

/// The jobs of a [`SweepRequest`].
struct SweepJobs {
    template: Jobspec,
    variables: Environment,
    inputs: Option<Inputs>,
    copies: Option<Copies>,
}

impl SweepRequest {
    pub fn submit(self) -> Result<SubmittedSweep> {
        let mut template = Jobspec::from_value(&self.jobspec)?;
        let environment = Arc::new(template.attributes.system.environment.take().unwrap_or_default());
        let copies = self.cc.as_deref().map(str::parse::<Copies>).transpose().context("cc")?;
        let mut bounds = self.bounds;
        let throttle = copies.as_ref().and_then(|copies| copies.max_running);
        bounds.max_running = bounds.max_running.or(throttle.map(NonZeroU32::get));
        let jobs = SweepJobs {
            template,
            variables: self.variables,
            inputs: read_inputs(self.table, self.lists)?,
            copies,
        };
        // Every job is checked before any is submitted.
        let (mut wanted, mut files) = (Vec::new(), SharedFileDetector::default());
        jobs.each(|jobspec, Placement { index, cc, .. }| {
            jobspec.validate()?;
            files.add(&jobspec);
            if self.resume {
                wanted.push(WantedJob::new(&jobspec).at(index, cc));
            }
            Ok(())
        })?;
        if let Some(inputs) = &jobs.inputs {
            inputs.require_all_used()?;
        }

        let flux = &mut Client::connect_to(&self.uri.parse()?)?;
        let resumption = self.resume.then(|| Resumption::begin(flux, &wanted)).transpose()?;
        let (target, steps) = match &resumption {
            Some(resumption) => (resumption.target, &resumption.steps[..]),
            None => (ArrayTarget::New, &[][..]),
        };
        let skipped: Vec<_> = steps.iter().filter_map(skipped_job).collect();
        let appends = files.has_shared_file() || (!skipped.is_empty() && jobs.numbers_output_by_position());
        let mut submitter = Submitter::default();
        if jobs.is_array() {
            submitter.open_array(flux, target, bounds)?;
        }
        let (urgency, flags) = (self.urgency, self.flags);
        let mut remaining_steps = steps.iter().copied();
        jobs.each(|mut jobspec, placement| {
            if let ResumeStep::Submit(placement) = remaining_steps.next().unwrap_or(ResumeStep::Submit(placement)) {
                if appends
                    && let Some(Value::Object(output)) = jobspec.attributes.system.shell.options.get_mut("output")
                {
                    output.insert("mode".into(), "append".into());
                }
                submitter.place_next(placement);
                submitter.add(flux, jobspec, &environment, SubmitOptions { urgency, flags });
            }
            Ok(())
        })?;
        let closed = submitter.close_array(flux);
        let answers = submitter.take_answers().into_iter();
        let mut answers = answers.map(|answer| SubmitResult::from(answer.into_result()));
        let mut results = Vec::new();
        for step in steps {
            results.extend(skipped_job(step).map(SubmitResult::Accepted).or_else(|| answers.next()));
        }
        results.extend(answers);
        // If the connection was lost, the results say so, and the caller must still get the ids among them.
        let has_failed = results.iter().any(|result| matches!(result, SubmitResult::Refused(..)));
        let array = if has_failed { closed.unwrap_or(None) } else { closed? };
        // The turn of a resumption ends with the connection.
        Ok(SubmittedSweep {
            array,
            jobs: results,
            skipped,
            warnings: resumption.map(|resumption| resumption.warnings).unwrap_or_default(),
        })
    }
}

fn skipped_job(step: &ResumeStep) -> Option<JobId> {
    match step {
        ResumeStep::Skip(job) => Some(job.id),
        ResumeStep::Submit(_) => None,
    }
}

fn read_inputs(table: Option<TableSource>, lists: Vec<Vec<ByteString>>) -> Result<Option<Inputs>> {
    let table = match table {
        None if lists.is_empty() => return Ok(None),
        None => None,
        Some(TableSource::Text(text)) => Some(Table::parse(text.as_bytes()).context("table")?),
        Some(TableSource::File(path)) => {
            let contents = read_file(Path::new(&path.to_os_string()))?;
            Some(Table::parse(&contents).with_context(|| path.to_string())?)
        }
    };
    let list = |inputs: Vec<ByteString>| InputList {
        inputs: inputs.into_iter().map(ByteString::into_string).collect(),
        is_linked: false,
    };
    Inputs::new(table, lists.into_iter().map(list).collect(), Definitions::new()).map(Some)
}

fn template(encoded: &str) -> Template {
    Template::from(ByteString::from_encoded(encoded).to_os_string())
}

impl SweepJobs {
    fn is_array(&self) -> bool {
        self.inputs.is_some() || self.copies.is_some()
    }

    fn numbers_output_by_position(&self) -> bool {
        let output = self.template.attributes.system.shell.options.get("output");
        output.is_some_and(|output| output.to_string().contains("{seq"))
    }

    /// Gives `visit` each job, with only its own variables, and its place in a new array.
    fn each(&self, mut visit: impl FnMut(Jobspec, Placement) -> Result<()>) -> Result<()> {
        let copies: Vec<_> = match &self.copies {
            Some(copies) => copies.numbers.iter().copied().map(Some).collect(),
            None => vec![None],
        };
        let row_count = self.inputs.as_ref().map_or(1, Inputs::row_count);
        ensure!(
            row_count as u64 * copies.len() as u64 <= Copies::MAX,
            "that is more than {} jobs, the most for one array",
            Copies::MAX
        );
        let rows = self.inputs.iter().flat_map(Inputs::rows).map(Some);
        let mut positions = 0..;
        for row in rows.chain(self.inputs.is_none().then_some(None)) {
            for &cc in &copies {
                let (jobspec, index) = match &row {
                    Some(row) => (
                        self.fill(Some(row), cc).map_err(|error| row.locate(error))?,
                        positions.next(),
                    ),
                    None => (self.fill(None, cc)?, cc),
                };
                visit(
                    jobspec,
                    Placement {
                        index,
                        cc,
                        ..Placement::default()
                    },
                )?;
            }
        }
        Ok(())
    }

    fn fill(&self, row: Option<&InputRow>, cc: Option<u32>) -> Result<Jobspec> {
        let fill = if self.is_array() {
            Fill::new(row, cc)
        } else {
            Fill::default()
        };
        let text = |name: &str, value: &str| fill.read(name, &template(value), |text| Ok(text.to_owned()));
        let mut jobspec = self.template.clone();
        for task in &mut jobspec.tasks {
            let words: Vec<OsString> = task.command.iter().map(ByteString::to_os_string).collect();
            task.command = fill.arguments(&words)?;
        }
        let system = &mut jobspec.attributes.system;
        if let Some(name) = &mut system.job.name {
            *name = text("name", name)?;
        }
        if let Some(cwd) = &mut system.cwd {
            *cwd = ByteString::from_encoded(text("cwd", cwd.as_str())?);
        }
        for (direction, stream, option) in PATHS {
            let settings = system.shell.options.get_mut(direction);
            if let Some(Value::String(path)) = settings.and_then(|it| it.get_mut(stream)?.get_mut("path")) {
                *path = text(option, path)?;
            }
        }
        let mut variables = self.variables.clone();
        for value in variables.values_mut().flatten() {
            *value = ByteString::from_encoded(text("environment", value.as_str())?);
        }
        if let Some(row) = row {
            system.job.other.insert("input".into(), row.text().into());
        }
        jobspec.note_explicit_variables(&variables);
        variables.append(&mut copy_variable(cc));
        jobspec.attributes.system.environment = Some(variables);
        Ok(jobspec)
    }
}

/// Jobs to submit again, and the changes to them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RerunRequest {
    uri: String,
    /// Each is `ID` or `@ID`.
    jobs: Vec<String>,
    indices: Option<Idset>,
    changes: JobRequest,
    /// A time limit of zero lifts the limit, which `changes` cannot say in JSON.
    duration: Option<f64>,
    size: SizeChange,
    urgency: Option<Urgency>,
    bounds: ArrayBounds,
}

/// The answer to a [`RerunRequest`].
#[derive(Serialize)]
pub struct RerunResults {
    /// Each old job, and the new one or the refusal.
    jobs: Vec<(JobId, SubmitResult)>,
    /// Why the rerun stopped early.
    error: Option<String>,
}

impl RerunRequest {
    pub fn submit(self) -> Result<RerunResults> {
        let selectors: Vec<JobSelector> = self.jobs.iter().map(|job| job.parse()).collect::<Result<_, _>>()?;
        let flux = &mut Client::connect_to(&self.uri.parse()?)?;
        let filter = MemberFilter {
            indices: self.indices,
            statuses: Some(MemberStatus::UNSUCCESSFUL.to_vec()),
            with_purged: true,
            with_left_out: false,
        };
        let ids = flux.resolve_jobs(&selectors, &filter)?;
        let mut rerun = Rerun::plan(flux, &ids)?;
        let submitted = rerun.submit(flux, self.bounds, |job: &mut RerunJob| {
            job.options.urgency = self.urgency.unwrap_or(job.options.urgency);
            let duration = &mut job.jobspec.attributes.system.duration;
            *duration = self.duration.or(*duration);
            self.size.apply(&mut job.jobspec)?;
            anyhow::Ok(self.changes.clone().amend(&mut job.jobspec)?)
        });
        let answers = rerun.into_answers().into_iter();
        Ok(RerunResults {
            jobs: answers.map(|answer| (answer.old, answer.new.into())).collect(),
            error: submitted.err().map(|error| format!("{error:#}")),
        })
    }
}
