// SPDX-License-Identifier: MPL-2.0
//! Watching the program that the keeper has started.

use std::io::{self, PipeReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::Child;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use crate::Result;

/// How long a program whose caller has gone may take to end by itself.
const GRACE: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

/// What becomes of a program whose caller has gone.
#[derive(PartialEq)]
pub enum Orphan {
    /// It is killed when the front is.
    Killed,
    /// It gets `SIGTERM` and some time, also when the caller closes the other end of its standard output.
    Warned,
}

/// Passes the front's signals to a child's process group until the child exits, and returns its exit code as a shell
/// would.
pub fn watch(mut child: Child, mut front: PipeReader, orphan: Orphan) -> Result<u8> {
    let (group, output) = (Pid::from_child(&child), io::stdout());
    let exit = pidfd_open(group, PidfdFlags::empty())?;
    // The child has not been collected, so its id is still its own.
    let send = |signal| _ = kill_process_group(group, signal);
    loop {
        let mut events = vec![PollFd::new(&exit, PollFlags::IN), PollFd::new(&front, PollFlags::IN)];
        events.extend((orphan == Orphan::Warned).then(|| PollFd::new(&output, PollFlags::empty())));
        retry_on_intr(|| poll(&mut events, None))?;
        let [has_exited, has_news] = [0, 1].map(|index| !events[index].revents().is_empty());
        let mut byte = [0];
        if has_exited {
            break;
        } else if has_news && front.read(&mut byte)? == 1 {
            Signal::from_named_raw(byte[0].into()).into_iter().for_each(send);
            continue;
        } else if orphan == Orphan::Warned {
            send(Signal::TERM);
            retry_on_intr(|| poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&GRACE)))?;
        }
        send(Signal::KILL);
        break;
    }
    let status = child.wait()?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
