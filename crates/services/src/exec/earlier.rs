// SPDX-License-Identifier: MPL-2.0
//! The state that an attempt inherits from the earlier attempts of its job. It is read from the keys `attempt.N`.

use bytes::Bytes;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::json;
use ferroflux_job::{AttemptId, AttemptNumber, attempt_key};
use ferroflux_service::Context;
use ferroflux_wire::proto::exec::CAUSE_KEY;
use ferroflux_wire::proto::kvs::{KvsValues, ReadMany};
use ferroflux_wire::{Errno, Error};

use super::Exec;
use super::durable::Cause;
use super::record::{EVENTLOG, INPUT_LOG};
use super::stdio::InheritedInput;

/// The key of the guest directory that says which numbered pieces of input the attempt's input log has.
pub(super) const WRITERS_KEY: &str = "exec.writers";

/// The key of the guest directory that keeps the [`Inheritance::has_run`] which the attempt began with. Without it,
/// each attempt of a job that never starts would read the records of all the attempts before it.
pub(super) const HAS_RUN_KEY: &str = "exec.has-run";

#[derive(Default)]
pub(super) struct Inheritance {
    /// The standard input of the latest earlier attempt that this service started. It includes that of the ones before.
    pub input: Option<InheritedInput>,
    /// Whether a task of an earlier attempt may have run. Its output files are then kept.
    pub has_run: bool,
}

impl Inheritance {
    /// Reads the attempts before `id`, the latest first, until one tells whether the job has run. An error is the
    /// reason why the job can't run again.
    pub fn read(
        mut self,
        id: AttemptId,
        cx: &mut Context<Exec>,
        then: impl FnOnce(&mut Exec, Result<Inheritance, String>, &mut Context<Exec>) + 'static,
    ) {
        let id = AttemptId {
            number: AttemptNumber(id.number.0.saturating_sub(1)),
            ..id
        };
        let mut names = vec![
            format!("guest.{EVENTLOG}"),
            CAUSE_KEY.to_owned(),
            format!("guest.{HAS_RUN_KEY}"),
        ];
        if self.input.is_none() {
            names.extend([format!("guest.{INPUT_LOG}"), format!("guest.{WRITERS_KEY}")]);
        }
        let keys = names
            .iter()
            .map(|name| id.job.kvs_key(&attempt_key(id.number, name)).into())
            .collect();
        cx.call(ReadMany { keys }, move |exec, values, cx| match self.add(values) {
            Ok(false) if !id.number.is_first() => self.read(id, cx, then),
            result => then(exec, result.map(|_| self), cx),
        });
    }

    /// Takes the keys of one attempt, and tells whether they settle everything, so that no earlier one need be read.
    fn add(&mut self, values: Result<KvsValues, Error>) -> Result<bool, String> {
        let unreadable = |error: Error| format!("can't read the record of an earlier attempt: {error}");
        let mut values = values.map_err(unreadable)?.values.into_iter();
        let mut next = || match values.next() {
            Some(Ok(value)) => Ok(value),
            Some(Err(error)) if error.errno != Errno::ENOENT => Err(unreadable(error)),
            _ => Ok(Bytes::new()),
        };
        let (events, cause, had_run, input, writers) = (next()?, next()?, next()?, next()?, next()?);
        // An attempt that ended before its start request, such as one whose prolog failed, has no execution eventlog.
        if self.input.is_none() && !events.is_empty() {
            self.input = Some(InheritedInput::parse(
                &input,
                json::parse(&writers).unwrap_or_default(),
            )?);
        }
        let was_launched =
            eventlog::lines(&events).any(|line| RawEntry::parse(line).is_ok_and(|event| event.name == "complete"));
        let fault = json::parse(&cause).ok().and_then(|cause: Cause| cause.raised.fault);
        let had_run: Option<bool> = json::parse(&had_run).ok();
        self.has_run = had_run == Some(true) || (was_launched && !fault.is_some_and(|fault| fault.no_task_started));
        Ok(self.has_run || had_run.is_some())
    }
}
