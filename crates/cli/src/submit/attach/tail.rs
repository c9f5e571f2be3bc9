// SPDX-License-Identifier: MPL-2.0
//! `--tail`: the last lines of the output that a job has written so far.

use std::collections::VecDeque;

use anyhow::Result;
use bytes::Bytes;
use ferroflux_client::job::{AttemptNumber, OUTPUT_LOG, OutputItem, TaskOutput};
use ferroflux_client::{Client, Errno};
use ferroflux_format::{JobId, eventlog};
use ferroflux_job::attempt_key;
use ferroflux_wire::proto::job_info::Pull;

use crate::submit::console::{Console, Sinks};
use crate::submit::output::Printer;

/// The last lines, each as the pieces that it came in.
struct Tail {
    wanted: usize,
    lines: VecDeque<Vec<TaskOutput>>,
}

impl Tail {
    fn push(&mut self, data: &TaskOutput) {
        let pieces: Vec<_> = data.bytes.split_inclusive(|&byte| byte == b'\n').collect();
        // One more than is wanted, since the first may only finish a line.
        for piece in &pieces[pieces.len().saturating_sub(self.wanted.saturating_add(1))..] {
            let piece = TaskOutput {
                bytes: piece.to_vec(),
                rank: data.rank.clone(),
                ..*data
            };
            match self.lines.back_mut() {
                Some(line) if line.last().is_some_and(|last| !last.bytes.ends_with(b"\n")) => line.push(piece),
                _ => self.lines.push_back(vec![piece]),
            }
        }
        self.lines.drain(..self.lines.len().saturating_sub(self.wanted));
    }
}

/// Shows the last `wanted` lines of an attempt, and gives the offset in the log at which the rest will begin.
pub fn show(
    flux: &mut Client,
    id: JobId,
    attempt: AttemptNumber,
    wanted: usize,
    printer: &mut Printer,
    console: &mut Console,
) -> Result<u64> {
    let mut tail = Tail {
        wanted,
        lines: VecDeque::new(),
    };
    let (mut offset, mut unread) = (0, Vec::new());
    loop {
        let (bytes, is_last) = stored_output(flux, id, attempt, offset + unread.len() as u64)?;
        unread.extend_from_slice(&bytes);
        let whole = memchr::memrchr(b'\n', &unread).map_or(0, |newline| newline + 1);
        for line in eventlog::lines(&unread[..whole]) {
            if let Some(OutputItem::Data(data, times)) = printer.read(line)? {
                for _ in (0..times).take(wanted) {
                    tail.push(&data);
                }
            }
        }
        unread.drain(..whole);
        offset += whole as u64;
        if is_last {
            break;
        }
    }
    for piece in tail.lines.into_iter().flatten() {
        printer.show(OutputItem::Data(piece, 1), &Sinks::STANDARD, console)?;
    }
    Ok(offset)
}

/// The next part of the log, and whether it is all that there is for now. flux-core gives the whole log at once.
fn stored_output(flux: &mut Client, id: JobId, attempt: AttemptNumber, offset: u64) -> Result<(Bytes, bool)> {
    match flux.call(&Pull {
        id,
        path: attempt_key(attempt, OUTPUT_LOG),
        offset,
        wait: false,
    }) {
        Ok(chunk) => Ok((chunk.data.clone(), chunk.end || chunk.data.is_empty())),
        Err(error) if error.errno == Errno::ENOSYS && offset == 0 => match flux.job_key(id, OUTPUT_LOG) {
            Err(error) if error.errno == Errno::ENOENT => Ok((Bytes::new(), true)),
            whole => Ok((whole?, true)),
        },
        Err(error) => Err(error.into()),
    }
}
