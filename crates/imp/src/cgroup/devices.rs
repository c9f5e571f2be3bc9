// SPDX-License-Identifier: MPL-2.0
//! Keeping a cgroup of version 2 from some devices, which takes a BPF program.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use crate::gpus::Device;

const LOAD_PROGRAM: u32 = 5;
const ATTACH_PROGRAM: u32 = 8;
const DEVICE_PROGRAM: u32 = 15;
const DEVICE_HOOK: u32 = 6;
/// The programs of the cgroups above and below apply too.
const ALLOW_MULTIPLE: u32 = 2;
const CHARACTER_DEVICE: u32 = 2;

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SET: u8 = 0xb7;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

/// The operation, its registers, an offset and a constant.
#[repr(C)]
struct Instruction(u8, u8, i16, u32);

/// The kind of program, its length, and the addresses of its instructions and of its licence.
#[repr(C)]
struct BpfProgramLoad(u32, u32, u64, u64);

fn instruction(operation: u8, target: u8, source: u8, offset: i16, constant: u32) -> Instruction {
    let registers = if cfg!(target_endian = "little") {
        source << 4 | target
    } else {
        target << 4 | source
    };
    Instruction(operation, registers, offset, constant)
}

/// Refuses `denied`, and allows all else.
pub fn deny(cgroup: &Path, denied: &[Device]) -> io::Result<()> {
    // Register 1 points at the kind of access and device, the major number and the minor. Register 0 is the verdict.
    let mut program = vec![
        instruction(LOAD_WORD, 2, 1, 0, 0),
        instruction(AND, 2, 0, 0, 0xffff),
        instruction(LOAD_WORD, 3, 1, 4, 0),
        instruction(LOAD_WORD, 4, 1, 8, 0),
        instruction(SET, 0, 0, 0, 0),
    ];
    for &(major, minor) in denied {
        let tests = [(2, 3, CHARACTER_DEVICE), (3, 2, major), (4, 1, minor)];
        program.extend(tests.map(|(register, skip, value)| instruction(SKIP_UNLESS_EQUAL, register, 0, skip, value)));
        program.push(instruction(EXIT, 0, 0, 0, 0));
    }
    program.extend([instruction(SET, 0, 0, 0, 1), instruction(EXIT, 0, 0, 0, 0)]);
    let load = BpfProgramLoad(
        DEVICE_PROGRAM,
        program.len() as u32,
        program.as_ptr() as u64,
        c"MPL-2.0".as_ptr() as u64,
    );
    let cgroup = File::open(cgroup)?;
    // SAFETY: both attributes are laid out as the kernel's, and what the first points at outlives the call, which
    // returns a new descriptor.
    unsafe {
        let loaded = OwnedFd::from_raw_fd(bpf(LOAD_PROGRAM, &load)?);
        let attach = [
            cgroup.as_raw_fd() as u32,
            loaded.as_raw_fd() as u32,
            DEVICE_HOOK,
            ALLOW_MULTIPLE,
        ];
        bpf(ATTACH_PROGRAM, &attach).map(drop)
    }
}

/// # Safety
///
/// `attributes` must be what `command` takes.
unsafe fn bpf<T>(command: u32, attributes: &T) -> io::Result<i32> {
    // SAFETY: the kernel reads no more than the size that it is given.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>()) };
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result as i32)
    }
}
