// SPDX-License-Identifier: MPL-2.0
//! Following an eventlog of a job: its main one, its output, or any other.
//!
//! The reader pulls by offset, so it sets its own pace and can go on over a new connection. flux-core has no such topic,
//! so there the reader watches the log and skips the bytes that it has had. It polls for a log that is not there yet:
//! flux-core's flag to wait for one never ends for a job that is over, and can abort its broker as a job ends.

use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_job::{AttemptNumber, attempt_key};
use ferroflux_wire::proto::job_info::{
    Chunk, EventlogWatch, EventlogWatchCancel, Lookup, MAIN_LOG, Pull, Values, is_guest_key, no_such_job,
};
use ferroflux_wire::{Errno, Error, Matchtag, Message};

use crate::{Client, Pending};

/// The service may be away for a moment, to be reloaded. These are the pauses between the tries to reach it.
const PAUSES_MS: [u64; 9] = [0, 5, 5, 20, 20, 200, 200, 500, 500];
/// How often flux-core is asked for a log that the job may still write.
const RECHECK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
enum Source {
    Pull(Pending<Pull>),
    /// The stream, and how many bytes it has received.
    Watch(Pending<EventlogWatch>, u64),
    /// The log is missing, and this asks whether the job is over.
    Check(Pending<Lookup>),
    Ended,
}

/// One eventlog of one job, read from its start to its end; see [`Client::follow_log`].
#[derive(Debug)]
pub struct LogReader {
    id: JobId,
    path: String,
    /// For a log that each attempt writes anew: the attempt that is being read.
    attempt: Option<AttemptNumber>,
    offset: u64,
    /// The start of a very long line.
    partial: Vec<u8>,
    source: Source,
    retries: usize,
    /// Whether the instance has answered a pull, so that it is not flux-core.
    can_pull: bool,
    /// When a missing log is next looked for. `None` once its job is known to be over.
    recheck: Option<Instant>,
}

impl Client {
    /// Starts to read the eventlog of job `id` at `path`, such as [`MAIN_LOG`](crate::job::MAIN_LOG) or
    /// [`OUTPUT_LOG`](crate::job::OUTPUT_LOG). A log that the job never writes reads as empty.
    ///
    /// A log below `guest` is read for each attempt in turn, from the first. Between two attempts the reader gives the
    /// job's `requeue` event. The path `attempt.N.guest.NAME` reads the log of attempt N alone.
    ///
    /// The request goes out with the client's next send or receive, so many readers can be started in one write.
    ///
    /// ```
    /// use ferroflux_client::job::{JobEvent, MAIN_LOG};
    ///
    /// # let mut flux = ferroflux_client::Client::connect()?;
    /// # let jobspec = ferroflux_client::jobspec::Jobspec::from_command(["/bin/true"], Default::default());
    /// # let id = flux.submit(jobspec, Default::default())?;
    /// let (mut log, mut names) = (flux.follow_log(id, MAIN_LOG)?, Vec::new());
    /// while let Some(lines) = log.next(&mut flux)? {
    ///     for line in lines.split_inclusive(|&byte| byte == b'\n') {
    ///         names.push(JobEvent::parse(line)?.event.name().to_owned());
    ///     }
    /// }
    /// assert_eq!(names.join(" "), "submit validate depend priority alloc start finish release free clean");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn follow_log(&mut self, id: JobId, path: &str) -> Result<LogReader, Error> {
        self.follow_log_from(id, path, 0)
    }

    /// Like [`Client::follow_log`], but skips `offset` bytes of whole lines.
    pub fn follow_log_from(&mut self, id: JobId, path: &str, offset: u64) -> Result<LogReader, Error> {
        self.follow_attempt_log(id, path, AttemptNumber::FIRST, offset)
    }

    /// Like [`Client::follow_log`], but begins with `attempt`, and skips `offset` bytes of whole lines there.
    pub fn follow_attempt_log(
        &mut self,
        id: JobId,
        path: &str,
        attempt: AttemptNumber,
        offset: u64,
    ) -> Result<LogReader, Error> {
        let mut reader = LogReader {
            id,
            path: path.to_owned(),
            attempt: is_guest_key(path).then_some(attempt),
            offset,
            partial: Vec::new(),
            source: Source::Ended,
            retries: 0,
            can_pull: false,
            recheck: Some(Instant::now()),
        };
        reader.pull(self)?;
        Ok(reader)
    }
}

impl LogReader {
    /// The job.
    pub fn id(&self) -> JobId {
        self.id
    }

    /// Which of its eventlogs is read.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Whether the whole log has been given. No message matches the reader then.
    pub fn has_ended(&self) -> bool {
        matches!(self.source, Source::Ended)
    }

    /// Waits for the next lines, which are whole. `None` once the log can grow no more.
    pub fn next(&mut self, flux: &mut Client) -> Result<Option<Bytes>, Error> {
        self.next_before(flux, None)
    }

    /// Like [`LogReader::next`], but fails with `ETIMEDOUT` at `deadline`. The reader can then be asked again.
    pub fn next_before(&mut self, flux: &mut Client, deadline: Option<Instant>) -> Result<Option<Bytes>, Error> {
        while !self.has_ended() {
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let response = flux
                .recv_within(timeout, |message| self.matches(message))?
                .ok_or(Errno::ETIMEDOUT)?;
            let lines = self.accept(flux, response)?;
            if !lines.is_empty() {
                return Ok(Some(lines));
            }
        }
        Ok(None)
    }

    /// The matchtag of the response that the reader waits for. It changes with each [`LogReader::accept`].
    pub fn tag(&self) -> Option<Matchtag> {
        match self.source {
            Source::Pull(pending) => Some(pending.tag()),
            Source::Watch(pending, _) => Some(pending.tag()),
            Source::Check(pending) => Some(pending.tag()),
            Source::Ended => None,
        }
    }

    /// Whether `message` is for [`LogReader::accept`].
    pub fn matches(&self, message: &Message) -> bool {
        match self.source {
            Source::Pull(pending) => pending.matches(message),
            Source::Watch(pending, _) => pending.matches(message),
            Source::Check(pending) => pending.matches(message),
            Source::Ended => false,
        }
    }

    /// For a caller with its own loop: takes a response that [`LogReader::matches`], and gives the whole lines that it
    /// received, which may be none. [`LogReader::has_ended`] then tells whether they were the last.
    pub fn accept(&mut self, flux: &mut Client, response: Message) -> Result<Bytes, Error> {
        let source = std::mem::replace(&mut self.source, Source::Ended);
        let chunk = match source {
            Source::Pull(_) => response.into_result(),
            Source::Watch(pending, received) => self.read_watch(flux, pending, received, response),
            Source::Check(_) => response
                .into_result::<Values>()
                .and_then(|main| self.watch_again(flux, &main)),
            Source::Ended => return Ok(Bytes::new()),
        };
        let Chunk { data, end, is_requeue } = match chunk {
            Err(error) if error.errno == Errno::ENOSYS => return self.retry(flux, source, error),
            other => other?,
        };
        self.retries = 0;
        self.can_pull |= matches!(source, Source::Pull(_));
        if is_requeue {
            return self.end_attempt(flux, &data);
        }
        self.offset += data.len() as u64;
        if !end && matches!(source, Source::Pull(_)) {
            self.pull(flux)?;
            flux.flush()?;
        }
        if self.partial.is_empty() && (end || data.ends_with(b"\n")) {
            return Ok(data);
        }
        self.partial.extend_from_slice(&data);
        Ok(if end || data.ends_with(b"\n") {
            std::mem::take(&mut self.partial).into()
        } else {
            Bytes::new()
        })
    }

    /// Moves on to the next attempt, unless the path names one. Returns the last lines before it.
    fn end_attempt(&mut self, flux: &mut Client, requeue_line: &[u8]) -> Result<Bytes, Error> {
        let mut lines = std::mem::take(&mut self.partial);
        if !lines.is_empty() {
            lines.push(b'\n');
        }
        if let Some(attempt) = &mut self.attempt {
            attempt.0 = attempt.0.saturating_add(1);
            self.offset = 0;
            lines.extend_from_slice(requeue_line);
            self.pull(flux)?;
            flux.flush()?;
        }
        Ok(lines.into())
    }

    /// Goes on from where the reader was, over another connection to the same instance.
    pub fn resume(&mut self, flux: &mut Client) -> Result<(), Error> {
        if self.has_ended() { Ok(()) } else { self.pull(flux) }
    }

    /// Stops reading before the end, so that no response is left to arrive.
    pub fn close(self, flux: &mut Client) -> Result<(), Error> {
        let cancel = |matchtag| EventlogWatchCancel { matchtag };
        match self.source {
            Source::Pull(pending) => flux.cancel(&pending, &cancel(pending.tag())),
            Source::Watch(pending, _) => flux.cancel(&pending, &cancel(pending.tag())),
            Source::Check(pending) => flux.recv_within(None, |message| pending.matches(message)).map(drop),
            Source::Ended => Ok(()),
        }
    }

    fn pull(&mut self, flux: &mut Client) -> Result<(), Error> {
        let path = self
            .attempt
            .map_or_else(|| self.path.clone(), |attempt| attempt_key(attempt, &self.path));
        let request = Pull {
            id: self.id,
            path,
            offset: self.offset,
            wait: true,
        };
        self.source = Source::Pull(flux.queue(&request)?);
        Ok(())
    }

    fn read_watch(
        &mut self,
        flux: &mut Client,
        pending: Pending<EventlogWatch>,
        received: u64,
        response: Message,
    ) -> Result<Chunk, Error> {
        let line = match pending.decode(response) {
            Ok(Some(line)) => Bytes::from(line.event.unwrap_or_default()),
            Err(error) if error.errno != Errno::ENOENT => return Err(error),
            Err(_) if self.path == MAIN_LOG => return Err(no_such_job(self.id)),
            Err(_) if self.recheck.is_some() => {
                let lookup = Lookup {
                    id: self.id,
                    keys: vec![MAIN_LOG.into()],
                    flags: 0,
                };
                self.source = Source::Check(flux.queue(&lookup)?);
                return flux.flush().map(|()| Chunk::default());
            }
            Ok(None) | Err(_) => {
                return Ok(Chunk {
                    end: true,
                    ..Chunk::default()
                });
            }
        };
        self.source = Source::Watch(pending, received + line.len() as u64);
        let known = self.offset.saturating_sub(received).min(line.len() as u64);
        Ok(Chunk {
            data: line.slice(known as usize..),
            ..Chunk::default()
        })
    }

    fn watch(&mut self, flux: &mut Client) -> Result<(), Error> {
        // A job of flux-core has one attempt, and its keys have their plain names.
        let path = self
            .path
            .strip_prefix(&attempt_key(AttemptNumber::FIRST, ""))
            .unwrap_or(&self.path)
            .to_owned();
        self.source = Source::Watch(
            flux.queue(&EventlogWatch {
                id: self.id,
                path,
                flags: 0,
            })?,
            0,
        );
        Ok(())
    }

    /// Asks again for a log that was missing, and for the last time if the job's `main` log has ended.
    fn watch_again(&mut self, flux: &mut Client, main: &Values) -> Result<Chunk, Error> {
        let last = main.values.get(MAIN_LOG).and_then(|log| eventlog::lines(log).last());
        if last
            .and_then(|line| RawEntry::parse(line).ok())
            .is_some_and(|entry| entry.name == "clean")
        {
            self.recheck = None;
        } else if let Some(due) = &mut self.recheck {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            *due = Instant::now() + RECHECK;
        }
        self.watch(flux)?;
        flux.flush().map(|()| Chunk::default())
    }

    /// Asks again after `ENOSYS`. Either the service is being reloaded, or the instance has only the other topic.
    fn retry(&mut self, flux: &mut Client, refused: Source, error: Error) -> Result<Bytes, Error> {
        thread::sleep(Duration::from_millis(*PAUSES_MS.get(self.retries).ok_or(error)?));
        self.retries += 1;
        if matches!(refused, Source::Pull(_)) && !self.can_pull {
            self.watch(flux)?;
        } else {
            self.pull(flux)?;
        }
        flux.flush().map(|()| Bytes::new())
    }
}
