// SPDX-License-Identifier: MPL-2.0
//! The terminal of an interactive job, in the form in which flux-core's `flux job attach` and `flux alloc` expect it.
//!
//! This file only translates. The terminal shows the output of task 0, and keystrokes and window sizes become our own
//! requests.

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::{Idset, JobId};
use ferroflux_job::attempt_key;
use ferroflux_service::{Access, Caller, Context, Methods};
use ferroflux_wire::proto::exec::{ResizeTerminal, Stdin, job_of_shell_topic};
use ferroflux_wire::proto::job_info::{Chunk, OUTPUT_LOG, Pull, no_such_job};
use ferroflux_wire::proto::job_list::ListId;
use ferroflux_wire::proto::job_manager::WaitOutcomes;
use ferroflux_wire::proto::rexec::Io;
use ferroflux_wire::{Errno, Error, Json, Sender, json_body, rpc};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Exec;
use crate::common::check_job_access;

/// The method of a job's service, which `shell.init` names.
pub(super) const METHOD: &str = "terminal";

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Terminal {
    /// Its responses are the terminal's output, and then how the job has ended.
    Attach {
        winsize: WindowSize,
    },
    Resize {
        winsize: WindowSize,
    },
    Data {
        data: String,
        encoding: Option<String>,
    },
    Detach,
}
json_body!(Terminal);
rpc!(Terminal => either Json, "*.terminal");

#[derive(Clone, Copy, Serialize, Deserialize)]
struct WindowSize {
    rows: u16,
    cols: u16,
}

/// The requests that are attached to a terminal.
#[derive(Default)]
pub(super) struct Viewers(Vec<Caller<Terminal>>);

impl Viewers {
    pub fn forget(&mut self, sender: &Sender) {
        self.0.retain(|viewer| viewer.sender() != sender);
    }
}

pub(super) fn methods(methods: &mut Methods<Exec>) {
    methods.defer(Access::Anyone, |_, request: Terminal, caller, cx| {
        let (id, caller) = (job_of_shell_topic(caller.topic()).ok_or(Errno::ENOSYS)?, caller.clone());
        // The job's user is looked up in job-list, since the job may have ended and left this service already.
        cx.call(
            ListId {
                id,
                attrs: vec!["userid".into()],
                state: None,
            },
            move |exec, listed, cx| {
                let served = listed.and_then(|listed| {
                    check_job_access(caller.cred(), id, listed.job.userid, no_such_job)?;
                    exec.serve_terminal(id, request, &caller, cx)
                });
                if let Err(error) = served {
                    cx.reject(&caller, error);
                }
            },
        );
        Ok(())
    });
}

impl Exec {
    fn serve_terminal(
        &mut self,
        id: JobId,
        request: Terminal,
        caller: &Caller<Terminal>,
        cx: &mut Context<Self>,
    ) -> Result<(), Error> {
        // Sending to a job that has just ended is no error: its viewer is about to hear of the end.
        let resize = |WindowSize { rows, cols }, cx: &mut Context<Self>| {
            cx.call(ResizeTerminal { id, rows, cols }, |_, _, _| {})
        };
        match request {
            Terminal::Attach { .. } if !caller.is_streaming() => {
                return Err(Error::protocol("set the streaming flag to attach to a terminal"));
            }
            Terminal::Attach { winsize } => {
                resize(winsize, cx);
                self.viewers.0.push(caller.clone());
                cx.reply(caller, json!({"type": "attach"}));
                // The path names the attempt, since an offset is valid only in the output of one.
                let path = self
                    .jobs
                    .get(&id)
                    .map_or(OUTPUT_LOG.into(), |job| attempt_key(job.id.number, OUTPUT_LOG));
                OutputReader {
                    id,
                    path,
                    caller: caller.clone(),
                    offset: 0,
                    line: Vec::new(),
                }
                .pull(cx);
                return Ok(());
            }
            Terminal::Data { data, encoding } if !data.is_empty() => {
                let data = match encoding.as_deref() {
                    Some("base64") => BASE64
                        .decode(data)
                        .map_err(|_| Error::protocol("the data is not base64"))?,
                    _ => data.into_bytes(),
                };
                let (input, caller) = (
                    Stdin {
                        id,
                        ranks: Some(Idset::single(0)),
                        data: data.into(),
                        eof: false,
                    },
                    caller.clone(),
                );
                cx.call(input, move |_, taken, cx| match taken {
                    Err(error) if error.errno != Errno::ENOENT => cx.reject(&caller, error),
                    _ => cx.reply(&caller, json!({})),
                });
                return Ok(());
            }
            Terminal::Data { .. } => {}
            Terminal::Resize { winsize } => _ = resize(winsize, cx),
            Terminal::Detach => {
                for viewer in self
                    .viewers
                    .0
                    .extract_if(.., |viewer| viewer.sender() == caller.sender())
                {
                    send_exit(&viewer, "the job goes on", 0, cx);
                }
            }
        }
        cx.reply(caller, json!({}));
        Ok(())
    }
}

fn send_exit(viewer: &Caller<Terminal>, message: &str, status: i32, cx: &mut Context<Exec>) {
    cx.reply(viewer, json!({"type": "exit", "message": message, "status": status}));
    cx.end(viewer);
}

/// How far one viewer has read the job's output.
struct OutputReader {
    id: JobId,
    path: String,
    caller: Caller<Terminal>,
    offset: u64,
    /// The start of an event whose end has not been read.
    line: Vec<u8>,
}

impl OutputReader {
    fn index(&self, exec: &Exec) -> Option<usize> {
        exec.viewers
            .0
            .iter()
            .position(|viewer| viewer.key() == self.caller.key())
    }

    fn pull(self, cx: &mut Context<Exec>) {
        let pull = Pull {
            id: self.id,
            path: self.path.clone(),
            offset: self.offset,
            wait: true,
        };
        cx.on_behalf_of(self.caller.cred())
            .call(pull, |exec, chunk, cx| self.show(chunk, exec, cx));
    }

    fn show(mut self, chunk: Result<Chunk, Error>, exec: &mut Exec, cx: &mut Context<Exec>) {
        let Some(index) = self.index(exec) else { return };
        let held = |chunk: Chunk| self.caller.hold(|| self.line.len() + chunk.data.len()).map(|()| chunk);
        let Chunk { data, end, .. } = match chunk.and_then(held) {
            Ok(chunk) => chunk,
            Err(error) => return cx.reject(&exec.viewers.0.swap_remove(index), error),
        };
        self.offset += data.len() as u64;
        let mut shown = Vec::new();
        for part in eventlog::lines(&data) {
            self.line.extend_from_slice(part);
            if part.ends_with(b"\n") {
                shown.extend(output_of_first_task(&std::mem::take(&mut self.line)).unwrap_or_default());
            }
        }
        if !shown.is_empty() {
            cx.reply(
                &self.caller,
                json!({"type": "data", "encoding": "base64", "data": BASE64.encode(shown)}),
            );
        }
        if !end {
            return cx.when_drained(&self.caller.clone(), |_, cx| self.pull(cx));
        }
        cx.stream(WaitOutcomes { ids: vec![self.id] }, move |exec, outcomes, cx| {
            let Some(index) = self.index(exec) else { return };
            let viewer = exec.viewers.0.swap_remove(index);
            match outcomes.map(|mut outcomes| outcomes.jobs.pop().and_then(|(_, outcome)| outcome.status)) {
                Ok(status) => send_exit(
                    &viewer,
                    "the job has ended",
                    status.map_or(libc::SIGKILL, |status| status.0),
                    cx,
                ),
                Err(error) => cx.reject(&viewer, error),
            }
        });
    }
}

fn output_of_first_task(line: &[u8]) -> Option<Vec<u8>> {
    let entry = RawEntry::parse(line).ok().filter(|entry| entry.name == "data")?;
    entry
        .context_as::<Io>()
        .ok()
        .filter(|io| io.rank == "0")?
        .take_bytes()
        .ok()
}
