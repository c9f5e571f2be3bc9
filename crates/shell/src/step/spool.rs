// SPDX-License-Identifier: MPL-2.0
//! Where a step's output waits while its broker is away: a file with no name in the run directory.
//!
//! When the spools of a host are full, or their disk is, the tasks wait as they do for a slow store.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use ferroflux_wire::proto::shell::{Output, Stream};

use crate::descriptors::{DescriptorBudget, DescriptorLease};

/// The most that all spools of a host may hold together.
const MAX_BYTES: u64 = 256 << 20;
/// Before each piece: its length and its task, and then its stream.
const HEADER: usize = 9;

/// The directory and the limits that the spools of a host share.
pub struct SpoolSpace {
    directory: PathBuf,
    descriptors: Arc<DescriptorBudget>,
    used: Cell<u64>,
}

impl SpoolSpace {
    pub fn new(directory: PathBuf, descriptors: Arc<DescriptorBudget>) -> Rc<SpoolSpace> {
        Rc::new(SpoolSpace {
            directory,
            descriptors,
            used: Cell::new(0),
        })
    }
}

/// A queue of output. Its file is closed when it is empty.
pub struct Spool {
    space: Rc<SpoolSpace>,
    file: Option<(File, DescriptorLease)>,
    read: u64,
    written: u64,
    /// The pieces that could not be written. They come after the file.
    overflow: VecDeque<Output>,
}

impl Spool {
    pub fn new(space: &Rc<SpoolSpace>) -> Spool {
        Spool {
            space: space.clone(),
            file: None,
            read: 0,
            written: 0,
            overflow: VecDeque::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.written == 0 && self.overflow.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.overflow.is_empty() && self.space.used.get() < MAX_BYTES
    }

    pub fn push(&mut self, output: Output) {
        if !self.overflow.is_empty() || self.write(&output).is_err() {
            self.overflow.push_back(output);
        }
    }

    fn write(&mut self, Output { stream, task, data }: &Output) -> io::Result<()> {
        let (file, _) = match &self.file {
            Some(file) => file,
            None => {
                let lease = self.space.descriptors.take(1).ok_or(io::ErrorKind::QuotaExceeded)?;
                &*self.file.insert((tempfile::tempfile_in(&self.space.directory)?, lease))
            }
        };
        let piece = [
            &(data.len() as u32).to_le_bytes()[..],
            &task.to_le_bytes(),
            &[*stream as u8],
            data,
        ]
        .concat();
        file.write_all_at(&piece, self.written)?;
        self.written += piece.len() as u64;
        self.space.used.update(|used| used + piece.len() as u64);
        Ok(())
    }

    /// The oldest piece. After an error the spool is empty.
    pub fn pop(&mut self) -> io::Result<Option<Output>> {
        let Some((file, _)) = self.file.as_ref().filter(|_| self.written > 0) else {
            return Ok(self.overflow.pop_front());
        };
        let output = match read_at(file, self.read) {
            Ok(output) => output,
            Err(error) => {
                self.clear();
                return Err(error);
            }
        };
        self.read += (HEADER + output.data.len()) as u64;
        if self.read == self.written {
            self.drop_file();
        }
        Ok(Some(output))
    }

    pub fn clear(&mut self) {
        self.overflow.clear();
        self.drop_file();
    }

    fn drop_file(&mut self) {
        self.space.used.update(|used| used - self.written);
        self.file = None;
        self.read = 0;
        self.written = 0;
    }
}

fn read_at(file: &File, offset: u64) -> io::Result<Output> {
    let mut header = [0; HEADER];
    file.read_exact_at(&mut header, offset)?;
    let [l0, l1, l2, l3, t0, t1, t2, t3, stream] = header;
    let mut data = vec![0; u32::from_le_bytes([l0, l1, l2, l3]) as usize];
    file.read_exact_at(&mut data, offset + HEADER as u64)?;
    let (stream, task) = (
        Stream::BOTH[usize::from(stream != 0)],
        u32::from_le_bytes([t0, t1, t2, t3]),
    );
    Ok(Output {
        stream,
        task,
        data: data.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_keeps_its_order_with_a_disk_or_without() {
        let directory = tempfile::tempdir().unwrap();
        for (path, has_disk) in [
            (directory.path().to_owned(), true),
            (directory.path().join("missing"), false),
        ] {
            let mut spool = Spool::new(&SpoolSpace::new(path, DescriptorBudget::new(None)));
            for task in 0..3 {
                spool.push(Output {
                    stream: Stream::Stderr,
                    task,
                    data: "text".into(),
                });
            }
            assert_eq!(spool.has_room(), has_disk);
            let pieces = std::iter::from_fn(|| spool.pop().unwrap()).map(|out| (out.task, out.stream, out.data));
            assert!(pieces.eq((0..3).map(|task| (task, Stream::Stderr, "text".into()))));
            assert!(spool.is_empty() && spool.space.used.get() == 0);
        }
    }
}
