// SPDX-License-Identifier: MPL-2.0
//! The processors that a thread may run on.
//!
//! The C library's `cpu_set_t` has 1,024 bits, and a kernel with more possible processors refuses to fill it. Many
//! virtual machines have that many, though few are online. So a mask here is as long as it needs to be.
#![allow(unsafe_code)]

use std::ffi::c_ulong;
use std::io;
use std::sync::Arc;

use ferroflux_format::Idset;
use rustix::process::Pid;

const WORD_BITS: u32 = c_ulong::BITS;
/// The length of the first mask that the kernel is offered.
const USUAL_BITS: u32 = 1 << 10;
/// Several times more processors than any kernel can be built for.
const MAX_BITS: u32 = 1 << 16;

/// A set of processors in the kernel's form. A clone shares its memory.
///
/// The last word is never zero, so equal sets have equal masks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuMask(Arc<[c_ulong]>);

/// A set with a number that no processor can have.
#[derive(Debug, thiserror::Error)]
#[error("processors must be numbered below {MAX_BITS}")]
pub struct NoSuchProcessor;

impl CpuMask {
    /// The mask of the processors with these numbers.
    pub fn of(cpus: &Idset) -> Result<CpuMask, NoSuchProcessor> {
        let length = match cpus.last() {
            None => 0,
            Some(last) if last < MAX_BITS => last / WORD_BITS + 1,
            Some(_) => return Err(NoSuchProcessor),
        };
        let mut words = vec![0; length as usize];
        for cpu in cpus.iter() {
            words[(cpu / WORD_BITS) as usize] |= 1 << (cpu % WORD_BITS);
        }
        Ok(CpuMask(words.into()))
    }

    /// The processors that the calling thread may run on.
    pub fn of_this_thread() -> io::Result<CpuMask> {
        let mut bits = USUAL_BITS;
        loop {
            let mut words: Vec<c_ulong> = vec![0; (bits / WORD_BITS) as usize];
            // SAFETY: the kernel writes no more than the size that it is given.
            if unsafe { libc::sched_getaffinity(0, size_of_val(&words[..]), words.as_mut_ptr().cast()) } == 0 {
                while words.last() == Some(&0) {
                    words.pop();
                }
                return Ok(CpuMask(words.into()));
            }
            let error = io::Error::last_os_error();
            if error.raw_os_error() != Some(libc::EINVAL) || bits == MAX_BITS {
                return Err(error);
            }
            bits *= 2;
        }
    }

    /// The numbers of its processors.
    pub fn cpus(&self) -> Idset {
        let is_set = |cpu: &u32| self.0[(cpu / WORD_BITS) as usize] >> (cpu % WORD_BITS) & 1 == 1;
        (0..self.0.len() as u32 * WORD_BITS).filter(is_set).collect()
    }

    /// Confines a thread to these processors, or with `None` the calling thread. It does not allocate.
    pub fn bind(&self, thread: Option<Pid>) -> io::Result<()> {
        // SAFETY: the kernel reads no more than the size that it is given, and takes the rest to be zero.
        if unsafe { libc::sched_setaffinity(Pid::as_raw(thread), size_of_val(&*self.0), self.0.as_ptr().cast()) } == 0 {
            Ok(())
        } else {
            Err(io::Error::last_os_error())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_holds_the_processors_of_any_machine() {
        for text in ["", "0", "63-64", "1,1023-1024,8191"] {
            let cpus: Idset = text.parse().unwrap();
            assert_eq!(CpuMask::of(&cpus).unwrap().cpus(), cpus);
        }
        assert!(CpuMask::of(&Idset::single(4_000_000_000)).is_err());
        let own = CpuMask::of_this_thread().unwrap();
        assert_eq!(CpuMask::of(&own.cpus()).unwrap(), own);
    }
}
