// SPDX-License-Identifier: MPL-2.0
//! The end of a batch job's output, which tells of the jobs that failed inside it.
//!
//! Those jobs' records vanish with the instance, and the script may well exit with 0. So when the script has ended, a
//! command prints the report before the shutdown begins. It is started only if there may be something to report.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ferroflux_client::jobspec::NestedInstance;
use ferroflux_sys::spawn::{ProcessGroup, Strings};
use ferroflux_wire::proto::job_list::GetJobStats;

use super::{GRACE, ProgramKind};
use crate::Level;
use crate::broker::{Broker, Cx};

const REPORT_COMMAND: [&str; 3] = ["queue", "drain", "--batch-report"];

impl Broker {
    /// Whether the initial program is the script of a batch job, which RFC 14 puts in the job's temporary directory.
    pub(super) fn runs_batch_script(&self) -> bool {
        let (ProgramKind::Command(words), Some(directory)) = (&self.program.plan, env::var_os("FLUX_JOB_TMPDIR"))
        else {
            return false;
        };
        self.place.enclosing_job.is_some() && Path::new(&directory).join(NestedInstance::SCRIPT) == words[0]
    }

    /// Reports any failures, and then ends the instance with the script's exit code.
    pub(super) fn report_and_end(&mut self, code: u8, cx: &mut Cx) {
        // A signal may end the instance in the meantime, and must not change the exit code.
        self.life.note_exit_code(code);
        cx.after(GRACE, move |broker, cx| {
            broker.program.signal(libc::SIGKILL);
            broker.end(code, cx);
        });
        cx.call(GetJobStats, move |broker, stats, cx| {
            let may_have_failures = stats.is_ok_and(|stats| {
                let counts = stats.all;
                counts.failed + counts.timeout + counts.job_states.cleanup > 0
            });
            if may_have_failures {
                broker.start_report(code, cx);
            } else {
                broker.end(code, cx);
            }
        });
    }

    fn start_report(&mut self, code: u8, cx: &mut Cx) {
        let flux = self.directories.executable();
        let words = [flux.as_os_str().as_bytes()].into_iter();
        let arguments = Strings::from_iter(words.chain(REPORT_COMMAND.map(str::as_bytes)));
        match self.program.command(&arguments).spawn() {
            Ok(child) => {
                self.program.running = Some((child.id(), ProcessGroup::Inherit));
                self.helpers.watch(child, move |broker, _, cx| {
                    broker.program.running = None;
                    broker.end(code, cx);
                });
            }
            Err(error) => {
                cx.log(Level::Error, format_args!("cannot report on the failed jobs: {error}"));
                self.end(code, cx);
            }
        }
    }
}
