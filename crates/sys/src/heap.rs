// SPDX-License-Identifier: MPL-2.0
//! The settings of the C library's allocator.
#![allow(unsafe_code)]

/// Makes the allocator reuse freed buffers of a few megabytes. A job's output passes through a stream of them, and
/// glibc would give each back to the kernel, and fault the next one in page by page.
pub fn keep_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes no pointer, and locks the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}
