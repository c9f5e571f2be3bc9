// SPDX-License-Identifier: MPL-2.0
//! Reading a log in the Standard Workload Format: comments that start with `;`, and a line of 18 numbers for each job.

use ferroflux_format::UserId;
use ferroflux_resource::ResourceSet;

/// The fields of a job's line, as error messages name them.
const FIELDS: [&str; 18] = [
    "job number",
    "submit time",
    "wait time",
    "run time",
    "allocated processors",
    "average CPU time",
    "used memory",
    "requested processors",
    "requested time",
    "requested memory",
    "status",
    "user",
    "group",
    "executable",
    "queue",
    "partition",
    "preceding job",
    "think time",
];

/// Over 300 years. The bound keeps sums of times within a timestamp.
const MOST_SECONDS: f64 = 1e10;

/// Why a trace can't be replayed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TraceError {
    /// The line with this number is wrong, for this reason.
    #[error("line {0}: {1}")]
    Line(usize, String),
    /// The size of the machine is not known.
    #[error("the header has no MaxProcs, so the size of the machine must be given")]
    NoSize,
    /// The size of the machine is out of range.
    #[error("the machine must have from 1 to {} cores, not {}", ResourceSet::MAX_RANKS, .0)]
    Size(u64),
    /// No job is left to replay; this many were skipped.
    #[error("there is no job to replay ({0} skipped)")]
    Empty(usize),
}

/// One job of a trace. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TraceJob {
    /// When it was submitted.
    pub submit: f64,
    /// How long it runs, which is within its limit.
    pub run: f64,
    /// Its time limit.
    pub limit: f64,
    /// How many cores it takes.
    pub cores: u32,
    /// Its user. A job whose user the log does not give belongs to user 0.
    pub user: UserId,
}

/// The jobs of a log that can be replayed.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub(super) cores: u32,
    /// In order of submission. There is at least one, and each fits the machine.
    pub(super) jobs: Vec<TraceJob>,
    skipped: usize,
}

impl Trace {
    /// Reads a log for a machine of so many cores, or else of the header's `MaxProcs`.
    ///
    /// A job takes its requested processors, or else its allocated ones. It is skipped if those are more than the
    /// machine has, or if they, its run time or its requested time are not positive.
    pub fn parse(text: &str, cores: Option<u64>) -> Result<Trace, TraceError> {
        let (mut size, mut jobs, mut lines) = (cores, Vec::new(), 0);
        for (number, line) in (1..)
            .zip(text.lines().map(str::trim))
            .filter(|(_, line)| !line.is_empty())
        {
            let at_line = |cause| TraceError::Line(number, cause);
            match line.strip_prefix(';') {
                Some(comment) if size.is_none() => size = max_procs(comment).map_err(at_line)?,
                Some(_) => {}
                None => {
                    jobs.extend(job(line).map_err(at_line)?);
                    lines += 1;
                }
            }
        }
        let size = size.ok_or(TraceError::NoSize)?;
        if !(1..=ResourceSet::MAX_RANKS as u64).contains(&size) {
            return Err(TraceError::Size(size));
        }
        jobs.retain(|job| u64::from(job.cores) <= size);
        jobs.sort_by(|one, other| one.submit.total_cmp(&other.submit));
        let skipped = lines - jobs.len();
        if jobs.is_empty() {
            Err(TraceError::Empty(skipped))
        } else {
            Ok(Trace {
                cores: size as u32,
                jobs,
                skipped,
            })
        }
    }

    /// How many cores the machine has.
    pub fn cores(&self) -> u32 {
        self.cores
    }

    /// The jobs, in order of submission.
    pub fn jobs(&self) -> &[TraceJob] {
        &self.jobs
    }

    /// How many jobs of the log are left out.
    pub fn skipped(&self) -> usize {
        self.skipped
    }
}

fn max_procs(comment: &str) -> Result<Option<u64>, String> {
    let Some(value) = comment.trim_start().strip_prefix("MaxProcs:") else {
        return Ok(None);
    };
    let word = value.split_whitespace().next().unwrap_or_default();
    word.parse()
        .map(Some)
        .map_err(|_| format!("MaxProcs: expected a whole number, found {word:?}"))
}

/// The job of a line, unless it is to be skipped.
fn job(line: &str) -> Result<Option<TraceJob>, String> {
    let words: Vec<&str> = line.split_whitespace().collect();
    if words.len() != FIELDS.len() {
        return Err(format!("expected {} fields, found {}", FIELDS.len(), words.len()));
    }
    let fault = |index: usize, expected| {
        format!(
            "field {} ({}): expected {expected}, found {:?}",
            index + 1,
            FIELDS[index],
            words[index]
        )
    };
    let mut values = [0.0; FIELDS.len()];
    for (index, value) in values.iter_mut().enumerate() {
        *value = words[index]
            .parse()
            .ok()
            .filter(|value: &f64| value.is_finite())
            .ok_or_else(|| fault(index, "a number"))?;
    }
    let [_, submit, _, run, allocated, _, _, requested, limit, _, _, user, ..] = values;
    if !(0.0..=MOST_SECONDS).contains(&submit) {
        return Err(fault(1, "seconds since the start of the log"));
    }
    if run.min(limit) > MOST_SECONDS {
        return Err(fault(3, "seconds"));
    }
    let cores = if requested > 0.0 { requested } else { allocated };
    let job = TraceJob {
        submit,
        run: run.min(limit),
        limit,
        cores: cores.ceil() as u32,
        user: UserId(user as u32),
    };
    Ok((cores > 0.0 && job.run > 0.0).then_some(job))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(submit: &str, run: i32, allocated: i32, requested: i32, limit: i32) -> String {
        format!("1 {submit} 0 {run} {allocated} 0.5 -1 {requested} {limit} -1 1 1 1 -1 -1 -1 -1 -1\n")
    }

    #[test]
    fn jobs_are_capped_sorted_and_skipped_by_the_method() {
        let kept = [line("9", 50, 2, -1, 30), line("3", 10, 2, 4, 60)];
        let skipped = [
            line("0", 0, 1, 1, 9),
            line("0", 5, 1, 1, -1),
            line("0", 5, -1, -1, 9),
            line("0", 5, 1, 5, 9),
        ];
        let trace = Trace::parse(&format!("; MaxProcs: 4\n\n{}{}", kept.concat(), skipped.concat()), None).unwrap();
        let job = |submit, run, limit, cores| TraceJob {
            submit,
            run,
            limit,
            cores,
            user: UserId(1),
        };
        assert_eq!(trace.jobs(), [job(3.0, 10.0, 60.0, 4), job(9.0, 30.0, 30.0, 2)]);
        assert_eq!((trace.cores(), trace.skipped()), (4, 4));
    }

    #[test]
    fn a_broken_trace_is_refused_with_the_place() {
        let error = |text: String| Trace::parse(&text, None).unwrap_err().to_string();
        let header = "; MaxProcs: 4\n";
        assert_eq!(error(format!("{header}1 2 3\n")), "line 2: expected 18 fields, found 3");
        for submit in ["soon", "nan", "-1", "1e300"] {
            assert!(
                error(format!("{header}{}", line(submit, 1, 1, 1, 1))).starts_with("line 2: field 2 (submit time)")
            );
        }
        assert!(error("; MaxProcs: many\n".into()).starts_with("line 1: MaxProcs"));
        assert!(error("; MaxProcs: 0\n".into()).contains("not 0"));
        assert!(error(line("0", 1, 1, 1, 1)).contains("no MaxProcs"));
        assert!(error(header.into()).contains("no job"));
    }
}
