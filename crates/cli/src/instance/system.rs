// SPDX-License-Identifier: MPL-2.0
//! Where a system instance keeps its files.

use std::path::{Path, PathBuf};

pub const STATEDIR: &str = "/var/lib/flux";
pub const CONFDIR: &str = "/etc/flux";
pub const CONFIGURATION: &str = "/etc/flux/system/conf.d";

/// The path, unless it is missing and is one of the names `system`, `security` and `imp`.
pub fn configuration_path(path: &Path) -> PathBuf {
    match path.to_str() {
        Some(name @ ("system" | "security" | "imp")) if !path.exists() => format!("{CONFDIR}/{name}/conf.d").into(),
        _ => path.into(),
    }
}
