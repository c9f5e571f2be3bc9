// SPDX-License-Identifier: MPL-2.0
//! The start and the end of the store: opening it, `content.restore`, checkpoints and `content.dump`.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;

use ferroflux_broker::{Config, Hosted, Module, Setup, Timer};
use ferroflux_format::duration::Fsd;
use ferroflux_format::{Timestamp, UserId};
use ferroflux_store::archive::{Dump, Progress, Restore};
use ferroflux_store::disk::{Directory, Disk, Durability};
use ferroflux_store::{Export, Options, Writer};
use ferroflux_wire::Error;
use ferroflux_wire::proto::broker::{AttrGet, AttrSet};
use ferroflux_wire::proto::content::HashAlgorithm;
use ferroflux_wire::proto::kvs::{Identity, Op, PRIMARY};
use ferroflux_wire::proto::log::Level;
use serde::Deserialize;

use super::admin::SCRATCH_PREFIX;
use super::{Cx, Kvs};

pub(crate) const HASH_ATTRIBUTE: &str = "content.hash";
pub(super) const DUMP_ATTRIBUTE: &str = "content.dump";
pub(super) const RESTORE_ATTRIBUTE: &str = "content.restore";

/// As the name of a dump, this stands for a new file in the directory `dump`, and for the link there to the latest.
const AUTO: &str = "auto";
const LATEST_DUMP: &str = "RESTORE";

/// The `[kvs]` table.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Settings {
    maxdirent: Option<NonZeroUsize>,
    checkpoint_period: Option<Fsd>,
}

impl Settings {
    pub fn read(config: &Config) -> Result<Settings, Error> {
        config.table("kvs")
    }

    fn maxdirent(&self) -> usize {
        self.maxdirent.map_or(Options::default().maxdirent, NonZeroUsize::get)
    }
}

pub(super) struct Life {
    pub owner: UserId,
    pub identity: Identity,
    hash: HashAlgorithm,
    settings: Settings,
    /// Where `auto` dumps are kept.
    dumps: PathBuf,
    checkpoint_timer: Option<Timer>,
    ending: Ending,
}

enum Ending {
    Running,
    /// The store is closed once the writer is idle, with a dump to this place.
    Draining(Option<String>),
    Closing,
}

impl Life {
    pub fn new(writer: &Writer, settings: Settings, owner: UserId, dumps: PathBuf) -> Life {
        Life {
            owner,
            identity: writer.identity(),
            hash: writer.hash(),
            settings,
            dumps,
            checkpoint_timer: None,
            ending: Ending::Running,
        }
    }
}

pub(super) fn build(setup: &Setup) -> Result<Box<dyn Module>, Error> {
    build_with(setup, |options| open(setup, options))
}

/// Builds the module `kvs` on a disk that stands in for its directory.
pub fn build_on(setup: &Setup, disk: Arc<dyn Disk>) -> Result<Box<dyn Module>, Error> {
    build_with(setup, |options| Writer::open(disk, options))
}

fn build_with(setup: &Setup, open: impl FnOnce(Options) -> Result<Writer, Error>) -> Result<Box<dyn Module>, Error> {
    let settings = Settings::read(&setup.config)?;
    let attribute = |name| setup.attributes.get(name).map(String::as_str);
    if let Some(name) = attribute(DUMP_ATTRIBUTE).filter(|&name| name != AUTO) {
        Dump::check_path(name.as_ref()).map_err(|error| error.context(DUMP_ATTRIBUTE))?;
    }
    let hash =
        attribute(HASH_ATTRIBUTE).map(str::parse).transpose().map_err(|error: Error| error.context(HASH_ATTRIBUTE))?;
    let dumps = setup.statedir.as_deref().unwrap_or(".".as_ref()).join("dump");
    let mut writer = open(Options { hash, maxdirent: settings.maxdirent() })?;
    match attribute(RESTORE_ATTRIBUTE) {
        Some(AUTO) => restore_latest(&mut writer, &dumps.join(LATEST_DUMP)),
        Some(path) => restore(&mut writer, path.as_ref()),
        None => Ok(()),
    }
    .map_err(|error| error.context(RESTORE_ATTRIBUTE))?;
    writer.tidy(|namespace| namespace.starts_with(SCRATCH_PREFIX));
    let life = Life::new(&writer, settings, setup.owner, dumps);
    let audit = writer.take_audit();
    let mut kvs = Kvs::new(writer, life);
    kvs.upkeep.audit = audit;
    kvs.quotas.configure(&setup.config);
    kvs.output_quota.configure(&setup.config);
    Ok(Hosted::boxed(kvs))
}

fn open(setup: &Setup, options: Options) -> Result<Writer, Error> {
    let (parent, durability) = match &setup.statedir {
        Some(statedir) => (statedir, Durability::Synced),
        None => (&setup.rundir, Durability::Unsynced),
    };
    let path = Directory::path_in(parent);
    let is_foreign = || !path.exists() && parent.join("content.sqlite").exists();
    if durability == Durability::Synced && !setup.attributes.contains_key(RESTORE_ATTRIBUTE) && is_foreign() {
        return Err(Error::invalid(format_args!(
            "{} holds the state of flux-core: dump it there, and start with -S{RESTORE_ATTRIBUTE}=FILE",
            parent.display()
        )));
    }
    let disk = Directory::lock(&path, durability)?;
    Writer::open(Arc::new(disk), options).map_err(|error| error.context(path.display()))
}

fn restore_latest(writer: &mut Writer, link: &Path) -> Result<(), Error> {
    if link.is_symlink() {
        restore(writer, link)?;
        // If the link came back after a power cut, it would undo all that is committed from now on.
        fs::remove_file(link)?;
        File::open(link.with_file_name("."))?.sync_all()?;
    }
    Ok(())
}

/// Replaces all that the store holds by an archive, or changes nothing.
fn restore(writer: &mut Writer, path: &Path) -> Result<(), Error> {
    let file = File::open(path).map_err(|error| Error::from(error).context(path.display()))?;
    let namespace = format!("{SCRATCH_PREFIX}restore");
    writer
        .apply(vec![Op::RemoveNamespace(namespace.clone()), Op::CreateNamespace(namespace.clone(), UserId::UNKNOWN)])?;
    let commit = &mut |ops| writer.apply(ops).map(drop);
    let restore = Restore { namespace: &namespace, size_limit: u64::MAX, commit, progress: &mut |_| {} };
    restore.read(file).map_err(|error| error.context(path.display()))?;
    let others = writer.view().namespaces().filter(|(name, _)| *name != PRIMARY);
    let removals = others.map(|(name, _)| Op::RemoveNamespace(name.to_owned()));
    writer.apply([Op::Freeze(namespace, ".".into())].into_iter().chain(removals).collect()).map(drop)
}

impl Kvs {
    pub(super) fn announce(&mut self, cx: &mut Cx) {
        cx.send(AttrSet { name: HASH_ATTRIBUTE.into(), value: self.life.hash.to_string(), force: false });
        self.rounds.report_warnings(cx);
        self.schedule_checkpoint(cx);
    }

    pub(super) fn adopt(&mut self, config: &Config, cx: &mut Cx) {
        let Ok(settings) = Settings::read(config) else { return };
        self.life.settings = settings;
        let work = move |writer: &mut Writer| {
            writer.set_maxdirent(settings.maxdirent());
            Poll::Ready(Ok(()))
        };
        self.rounds.task(work, |_, _, _| {});
        self.schedule_checkpoint(cx);
    }

    fn schedule_checkpoint(&mut self, cx: &mut Cx) {
        self.life.checkpoint_timer.take().into_iter().for_each(|timer| cx.cancel(timer));
        let Some(period) = self.life.settings.checkpoint_period.and_then(Fsd::limit) else { return };
        let then = |kvs: &mut Kvs, result: Result<(), Error>, cx: &mut Cx| {
            result.unwrap_or_else(|error| cx.log(Level::Warning, error.context("cannot make a checkpoint")));
            kvs.schedule_checkpoint(cx);
        };
        let timer = cx.after(period, move |kvs, _| kvs.rounds.task(|writer| Poll::Ready(writer.checkpoint()), then));
        self.life.checkpoint_timer = Some(timer);
    }

    /// Begins to stop. The attribute is read now, since `flux shutdown` may have set it.
    pub(super) fn close(&mut self, cx: &mut Cx) {
        self.life.settings.checkpoint_period = None;
        self.schedule_checkpoint(cx);
        cx.call(AttrGet { name: DUMP_ATTRIBUTE.into() }, |kvs, dump, _| {
            kvs.life.ending = Ending::Draining(dump.ok().map(|dump| dump.value));
        });
    }

    pub(super) fn end_if_closed(&mut self, cx: &mut Cx) {
        let Ending::Draining(dump) = &mut self.life.ending else { return };
        let Some(mut writer) = (!self.upkeep.is_collecting).then(|| self.rounds.retire()).flatten() else { return };
        let (dump, dumps, now) = (dump.take(), self.life.dumps.clone(), cx.now());
        self.life.ending = Ending::Closing;
        if dump.is_none() && !writer.is_durable() {
            return cx.done();
        }
        let work = move || {
            let checkpoint = if writer.is_durable() { writer.checkpoint() } else { Ok(()) };
            (checkpoint, dump.map_or(Ok(Vec::new()), |name| save_dump(&writer, &name, &dumps, now)))
        };
        cx.offload(work, |_, (checkpoint, dumped), cx| {
            checkpoint.unwrap_or_else(|error| cx.log(Level::Warning, error.context("cannot make a checkpoint")));
            match dumped {
                Ok(left_out) => {
                    left_out.iter().for_each(|key| cx.log(Level::Error, format_args!("the dump lacks {key}")));
                    cx.done();
                }
                Err(error) => cx.fail(error.context(DUMP_ATTRIBUTE)),
            }
        });
    }
}

/// Gives the keys that could not be read.
fn save_dump(writer: &Writer, name: &str, dumps: &Path, time: Timestamp) -> Result<Vec<String>, Error> {
    let mut left_out = Vec::new();
    let progress = &mut |progress: Progress| {
        if let Progress::Unreadable(key, cause) = progress {
            left_out.push(format!("{key}: {cause}"));
        }
        Ok(())
    };
    let dump = Dump { items: &mut Export::new(writer.view())?, time, progress };
    if name == AUTO {
        let when = jiff::Timestamp::from_second(time.as_secs_f64() as i64).map_err(Error::invalid)?;
        let (name, link) = (when.strftime("%Y%m%d_%H%M%S.tgz").to_string(), dumps.join(LATEST_DUMP));
        fs::create_dir_all(dumps)?;
        dump.save(&dumps.join(&name))?;
        let _ = fs::remove_file(&link);
        symlink(name, link)?;
    } else {
        dump.save(name.as_ref())?;
    }
    Ok(left_out)
}
