// SPDX-License-Identifier: MPL-2.0
//! `flux rexec-host`: the parent of the processes that a broker's `rexec` service runs (RFC 42).
//!
//! It carries out the service's orders and reports their output and exits. When the orders end, or the broker goes, it
//! ends its processes and exits.

mod process;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferroflux_client::{Client, Pending};
use ferroflux_job::WaitStatus;
use ferroflux_sys::limits::{self, Limit};
use ferroflux_wire::Error;
use ferroflux_wire::proto::rexec::{
    FollowOrders, HelperAction, HelperEvent, HelperOrder, HelperReport, HelperStream, Serial,
};
use process::Subprocess;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{WaitOptions, wait};

use crate::signals::Signals;

/// How long processes have between SIGTERM and SIGKILL when the broker ends.
const GRACE: Duration = Duration::from_secs(2);

struct RexecHost {
    flux: Client,
    orders: Pending<FollowOrders>,
    signals: Signals,
    /// The limit on open files from before this process raised its own.
    open_files: Limit,
    processes: BTreeMap<Serial, Subprocess>,
}

/// Serves the broker in `FLUX_URI` until it ends the stream of orders.
pub fn run() -> Result<(), Error> {
    let signals = Signals::catch()?;
    let open_files = limits::raise_open_files()?;
    let mut flux = Client::connect()?;
    let orders = flux.send(&FollowOrders)?;
    let mut host = RexecHost {
        flux,
        orders,
        signals,
        open_files,
        processes: BTreeMap::new(),
    };
    let result = host.serve();
    host.end_processes();
    result
}

impl RexecHost {
    fn serve(&mut self) -> Result<(), Error> {
        loop {
            // Receiving also sends the reports that were queued.
            while let Some(message) = self.flux.try_recv()? {
                if self.orders.matches(&message) {
                    let Some(order) = self.orders.decode(message)? else {
                        return Ok(());
                    };
                    self.obey(order)?;
                }
            }
            for (serial, stream) in self.wait_for_streams() {
                let Some(process) = self.processes.get_mut(&serial) else {
                    continue;
                };
                for news in process.pump(stream) {
                    self.report(serial, news)?;
                }
            }
            let pending = self.signals.take();
            if pending.is_told_to_exit {
                return Ok(());
            } else if !pending.children.is_empty() {
                for (serial, news) in self.reap() {
                    self.report(serial, news)?;
                }
            }
            self.processes.retain(|_, process| !process.is_over());
        }
    }

    fn obey(&mut self, HelperOrder(serial, action): HelperOrder) -> Result<(), Error> {
        match (action, self.processes.get_mut(&serial)) {
            (HelperAction::Spawn(spawn), _) => {
                return match Subprocess::spawn(&spawn, self.open_files) {
                    Ok(process) => {
                        let pid = process.pid();
                        self.processes.insert(serial, process);
                        self.report(serial, HelperEvent::Started(pid))
                    }
                    Err(error) => self.report(serial, HelperEvent::Failed(error.errno.0, error.to_string())),
                };
            }
            (HelperAction::Write(stream, bytes), Some(process)) => {
                if let Some(news) = process.write(stream, bytes) {
                    return self.report(serial, news);
                }
            }
            (HelperAction::Close(stream), Some(process)) => process.close_input(stream),
            (HelperAction::Signal(signal), Some(process)) => process.signal(signal),
            (HelperAction::Credit(count), Some(process)) => process.add_credit(count),
            (HelperAction::Abandon, Some(process)) => {
                process.signal(libc::SIGKILL);
                self.processes.remove(&serial);
            }
            (_, None) => {}
        }
        Ok(())
    }

    fn report(&mut self, serial: Serial, news: HelperEvent) -> Result<(), Error> {
        self.flux.queue(&HelperReport(serial, news)).map(drop)
    }

    /// Sleeps until anything happens, and returns the streams that are ready.
    fn wait_for_streams(&self) -> Vec<(Serial, HelperStream)> {
        let (mut streams, mut descriptors) = (Vec::new(), Vec::new());
        for (serial, process) in &self.processes {
            for (stream, descriptor) in process.descriptors() {
                streams.push((*serial, stream));
                descriptors.push(descriptor);
            }
        }
        descriptors.extend([
            PollFd::new(&self.flux, PollFlags::IN),
            PollFd::new(&self.signals, PollFlags::IN),
        ]);
        let _ = poll(&mut descriptors, None);
        streams
            .into_iter()
            .zip(descriptors)
            .filter(|(_, fd)| !fd.revents().is_empty())
            .map(|(key, _)| key)
            .collect()
    }

    fn reap(&mut self) -> Vec<(Serial, HelperEvent)> {
        let mut changes = Vec::new();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            let pid = pid.as_raw_pid().cast_unsigned();
            let mut running = self.processes.iter_mut().filter(|(_, process)| process.is_running());
            let Some((serial, process)) = running.find(|(_, process)| process.pid() == pid) else {
                continue;
            };
            if status.stopped() {
                changes.push((*serial, HelperEvent::Stopped));
            } else {
                process.mark_exited();
                changes.push((*serial, HelperEvent::Exited(WaitStatus(status.as_raw()))));
            }
        }
        changes
    }

    fn end_processes(&mut self) {
        let deadline = Instant::now() + GRACE;
        for signal in [libc::SIGTERM, libc::SIGCONT] {
            for process in self.processes.values() {
                process.signal(signal);
            }
        }
        self.reap();
        while self.processes.values().any(Subprocess::is_running)
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            let _ = poll(
                &mut [PollFd::new(&self.signals, PollFlags::IN)],
                Timespec::try_from(left).ok().as_ref(),
            );
            self.signals.take();
            self.reap();
        }
        for process in self.processes.values() {
            process.signal(libc::SIGKILL);
        }
    }
}
