// SPDX-License-Identifier: MPL-2.0
//! Reading one job's events up to the one that is awaited.

use std::ops::ControlFlow;
use std::sync::Arc;

use ferroflux_format::eventlog::RawEntry;
use ferroflux_job::{BadEvent, JobEvent, JobRecord, State};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_info::{EXEC_LOG, MAIN_LOG};

use super::JobUpdate;

/// The events that follow the end of each attempt. Whoever waits for one of them wants the job's outcome, so only those
/// of the last attempt count.
const CLEANUP_EVENTS: [&str; 4] = ["release", "epilog-start", "epilog-finish", "free"];

/// The search of one eventlog for an event.
#[derive(Clone)]
pub struct EventSearch {
    path: &'static str,
    awaited: Arc<str>,
    record: JobRecord,
    /// The events that the journal has reported already, and which are passed over when the eventlog has them.
    reported: Vec<JobEvent>,
}

impl EventSearch {
    /// The event that ends every job's eventlog.
    pub const LAST_EVENT: &str = "clean";

    /// `exec.NAME` is an event of the execution eventlog.
    pub fn until(name: &str) -> EventSearch {
        let (path, awaited) = name
            .strip_prefix("exec.")
            .map_or((MAIN_LOG, name), |name| (EXEC_LOG, name));
        EventSearch {
            path,
            awaited: awaited.into(),
            record: JobRecord::default(),
            reported: Vec::new(),
        }
    }

    /// Makes a search that has had `reported` from the journal fit to read the eventlog from its start.
    pub fn resumed(self, reported: Vec<JobEvent>) -> EventSearch {
        EventSearch { reported, ..self }
    }

    pub fn path(&self) -> &'static str {
        self.path
    }

    pub fn is_running(&self) -> bool {
        matches!(self.record.state(), State::Run | State::Cleanup)
    }

    /// The update for a log that has ended without the event.
    pub fn missed(&self) -> JobUpdate<'_> {
        JobUpdate::Missed(&self.awaited, self.record.outcome())
    }

    /// Reports the event on `line`. If the search is then over, it reports that too, and breaks. Otherwise it gives the
    /// event, if that is one of the main eventlog.
    pub fn read<E>(
        &mut self,
        line: &[u8],
        report: &mut impl FnMut(JobUpdate) -> Result<(), E>,
    ) -> Result<ControlFlow<(), Option<JobEvent>>, E> {
        let parsed = if self.path == MAIN_LOG {
            JobEvent::parse(line).map(|event| (event.event.name() == &*self.awaited, Some(event)))
        } else {
            RawEntry::parse(line)
                .map(|entry| (entry.name == *self.awaited, None))
                .map_err(BadEvent::Entry)
        };
        let (mut is_awaited, event) = match parsed {
            Ok(parsed) => parsed,
            Err(error) => return report(JobUpdate::Failed(Error::protocol(error))).map(ControlFlow::Break),
        };
        if let Some(event) = &event {
            // The events are compared, and not counted, since flux-core's journal has some that its eventlog lacks.
            if let Some(index) = self.reported.iter().position(|reported| reported == event) {
                self.reported.swap_remove(index);
                return Ok(ControlFlow::Continue(None));
            }
            if self.record.will_run_again() && CLEANUP_EVENTS.contains(&&*self.awaited) {
                is_awaited = false;
            }
            self.record.apply(event);
        }
        report(JobUpdate::Event(line))?;
        if is_awaited {
            return report(JobUpdate::Done(self.record.outcome())).map(ControlFlow::Break);
        }
        Ok(ControlFlow::Continue(event))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A job whose first attempt reaches its time limit, and whose second exits with 3.
    const RETRIED: [(&str, &str); 16] = [
        ("submit", r#"{"userid":1,"urgency":16,"flags":0}"#),
        ("validate", "{}"),
        ("depend", "{}"),
        ("priority", r#"{"priority":16}"#),
        ("alloc", "{}"),
        ("start", "{}"),
        (
            "exception",
            r#"{"type":"timeout","severity":1,"note":"","requeue":"failure"}"#,
        ),
        ("requeue", r#"{"attempt":0,"cause":"failure","status":14}"#),
        ("release", r#"{"ranks":"all","final":true}"#),
        ("free", "{}"),
        ("priority", r#"{"priority":16}"#),
        ("alloc", "{}"),
        ("start", "{}"),
        ("finish", r#"{"status":768}"#),
        ("free", "{}"),
        ("clean", "{}"),
    ];

    fn line(index: usize) -> Vec<u8> {
        let (name, context) = RETRIED[index];
        format!(r#"{{"timestamp":{},"name":"{name}","context":{context}}}"#, index + 1).into_bytes()
    }

    /// How many events are reported, and the exit code if one is known at the end.
    fn run(mut search: EventSearch) -> (usize, Option<u8>) {
        let (mut events, mut code) = (0, None);
        let mut report = |update: JobUpdate| {
            match update {
                JobUpdate::Event(_) => events += 1,
                JobUpdate::Done(outcome) => code = outcome.status.map(|_| outcome.exit_code()),
                other => return Err(format!("{other:?}")),
            }
            Ok(())
        };
        assert!((0..RETRIED.len()).any(|index| search.read(&line(index), &mut report).unwrap().is_break()));
        (events, code)
    }

    #[test]
    fn only_the_last_attempt_gives_an_outcome() {
        for (name, expected) in [
            ("start", (6, None)),
            ("requeue", (8, None)),
            ("free", (15, Some(3))),
            ("clean", (16, Some(3))),
        ] {
            assert_eq!(run(EventSearch::until(name)), expected, "{name}");
        }
    }

    #[test]
    fn the_eventlog_repeats_no_event_that_the_journal_had() {
        let mut search = EventSearch::until("clean");
        let mut read = |index| {
            search
                .read(&line(index), &mut |_| Ok::<_, ()>(()))
                .unwrap()
                .continue_value()
                .unwrap()
        };
        let reported = (0..10).filter_map(&mut read).collect();
        assert_eq!(run(search.resumed(reported)), (6, Some(3)));
    }
}
