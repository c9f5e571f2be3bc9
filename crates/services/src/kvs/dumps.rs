// SPDX-License-Identifier: MPL-2.0
//! The restore at a start (`content.restore`), and the dump at the end (`content.dump`).

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_service::Setup;
use ferroflux_store::archive::{Dump, DumpProgress, DumpSource, Restore};
use ferroflux_store::{Export, Writer};
use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::{Op, PRIMARY};

use super::admin::SCRATCH_PREFIX;
use crate::cluster;

/// As the name of a dump, this stands for a new file in the directory `dump`, and for the link there to the latest.
pub(super) const AUTO: &str = "auto";
const LATEST_DUMP: &str = "RESTORE";
/// The file beside that link which names the last `auto` dump, and the store that it was taken from.
const LATEST_SOURCE: &str = "SOURCE";

/// Restores the dump that `content.restore` names, and tells whether there was one to restore.
pub(super) fn restore_named(writer: &mut Writer, name: &str, dumps: &Path, setup: &Setup) -> Result<bool, Error> {
    if name != AUTO {
        return restore(writer, name.as_ref(), setup).map(|()| true);
    }
    let link = dumps.join(LATEST_DUMP);
    let Ok(target) = fs::read_link(&link) else {
        return Ok(false);
    };
    // A store's own last dump is not restored: the store has the same data, and also the running jobs.
    let is_needed = fs::read_to_string(dumps.join(LATEST_SOURCE)).ok() != Some(describe_source(writer, &target));
    if is_needed {
        restore(writer, &link, setup)?;
    }
    // If the link came back after a power cut, it would undo all that is committed from now on.
    fs::remove_file(&link)?;
    File::open(dumps)?.sync_all()?;
    Ok(is_needed)
}

fn describe_source(writer: &Writer, dump: &Path) -> String {
    format!("{} {}\n", dump.display(), writer.identity().store)
}

/// Replaces all that the store holds by an archive, or changes nothing.
fn restore(writer: &mut Writer, path: &Path, setup: &Setup) -> Result<(), Error> {
    let file = File::open(path).map_err(|error| Error::from(error).context(path.display()))?;
    let namespace = format!("{SCRATCH_PREFIX}restore");
    writer.apply(vec![
        Op::RemoveNamespace(namespace.clone()),
        Op::CreateNamespace(namespace.clone(), UserId::UNKNOWN),
    ])?;
    let commit = &mut |ops| writer.apply(ops).map(drop);
    let restore = Restore {
        namespace: &namespace,
        size_limit: u64::MAX,
        commit,
        progress: &mut |_| {},
    };
    let source = restore.read(file).map_err(|error| error.context(path.display()))?;
    cluster::check_dump(writer.view(), &namespace, setup).map_err(|error| error.context(path.display()))?;
    let others = writer.view().namespaces().filter(|(name, _)| *name != PRIMARY);
    let removals = others.map(|(name, _)| Op::RemoveNamespace(name.to_owned()));
    let replacement = [Op::Freeze(namespace, ".".into()), source.note_restore()];
    writer
        .apply(replacement.into_iter().chain(removals).collect())
        .map(drop)
}

/// Writes the dump that `content.dump` names, and gives the keys that could not be read.
pub(super) fn save(writer: &Writer, name: &str, dumps: &Path, time: Timestamp) -> Result<Vec<String>, Error> {
    let mut left_out = Vec::new();
    let progress = &mut |progress: DumpProgress| {
        if let DumpProgress::Unreadable(key, cause) = progress {
            left_out.push(format!("{key}: {cause}"));
        }
        Ok(())
    };
    let dump = Dump {
        items: &mut Export::new(writer.view())?,
        source: DumpSource::Stopped,
        time,
        progress,
    };
    if name == AUTO {
        let when = jiff::Timestamp::from_second(time.as_secs_f64() as i64).map_err(Error::invalid)?;
        let (name, link) = (when.strftime("%Y%m%d_%H%M%S.tgz").to_string(), dumps.join(LATEST_DUMP));
        fs::create_dir_all(dumps)?;
        dump.save(&dumps.join(&name))?;
        let _ = fs::remove_file(&link);
        fs::write(dumps.join(LATEST_SOURCE), describe_source(writer, name.as_ref()))?;
        File::open(dumps.join(LATEST_SOURCE))?.sync_all()?;
        symlink(name, link)?;
    } else {
        dump.save(name.as_ref())?;
    }
    Ok(left_out)
}
