// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: `libpmi.so` (RFC 13) and `libpmi2.so`, which speak the PMI-1 wire protocol for a C program.
//!
//! `cargo install` installs no libraries, so `flux` carries these and writes them out. Until then they are pages of the
//! executable that are never read. Their sources are in `library/`.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};

/// The name of the PMI-1 library, for `FLUX_PMI_LIBRARY_PATH`.
pub const LIBPMI: &str = "libpmi.so";

/// The name and the content of each library.
pub const LIBRARIES: [(&str, &[u8]); 2] = [
    (LIBPMI, include_bytes!(concat!(env!("OUT_DIR"), "/libpmi.so"))),
    ("libpmi2.so", include_bytes!(concat!(env!("OUT_DIR"), "/libpmi2.so"))),
];

const HEADERS: [(&str, &[u8]); 2] = [
    ("pmi.h", include_bytes!("../include/pmi.h")),
    ("pmi2.h", include_bytes!("../include/pmi2.h")),
];

/// Writes each library into `directory` under its soname, with the link that linkers and `dlopen` look for.
///
/// The directory is made if need be. Files are replaced, never rewritten, so programs that have them mapped run on.
pub fn write_libraries(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    for (name, content) in LIBRARIES {
        let soname = format!("{name}.0");
        // Brokers that share a directory each come here, and reading is cheaper than writing.
        if !fs::read(directory.join(name)).is_ok_and(|present| present == content) {
            replace(&directory.join(&soname), |path| write(path, content, 0o755))?;
            replace(&directory.join(name), |path| symlink(&soname, path))?;
        }
    }
    Ok(())
}

/// Gives the library at `target` the names in `directory` that [`write_libraries`] would give the library `name`.
pub fn link_library(directory: &Path, name: &str, target: &Path) -> io::Result<()> {
    for name in [format!("{name}.0"), name.to_owned()] {
        replace(&directory.join(name), |path| symlink(target, path))?;
    }
    Ok(())
}

/// Writes `pmi.h` and `pmi2.h` into `directory`, which is made if need be.
pub fn write_headers(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    HEADERS
        .iter()
        .try_for_each(|(name, content)| replace(&directory.join(name), |path| write(path, content, 0o644)))
}

fn write(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    fs::write(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    static DRAFTS: AtomicU64 = AtomicU64::new(0);
    let draft = path.with_added_extension(format!(
        "new-{}-{}",
        process::id(),
        DRAFTS.fetch_add(1, Ordering::Relaxed)
    ));
    let result = make(&draft).and_then(|()| fs::rename(&draft, path));
    if result.is_err() {
        let _ = fs::remove_file(&draft);
    }
    result
}
