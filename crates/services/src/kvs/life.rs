// SPDX-License-Identifier: MPL-2.0
//! The life cycle of the store: opening it, making checkpoints, and closing it.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::Poll;

use ferroflux_format::UserId;
use ferroflux_format::duration::Fsd;
use ferroflux_service::{Config, Hosted, Module, Setup, Timer};
use ferroflux_store::archive::Dump;
use ferroflux_store::disk::{DirectoryDisk, Disk, Durability};
use ferroflux_store::{StoreOptions, Writer};
use ferroflux_wire::Error;
use ferroflux_wire::proto::broker::{AttrGet, AttrSet};
use ferroflux_wire::proto::content::HashAlgorithm;
use ferroflux_wire::proto::kvs::StoreIdentity;
use ferroflux_wire::proto::log::Level;
use serde::Deserialize;

use super::admin::SCRATCH_PREFIX;
use super::dumps::{self, AUTO};
use super::{Cx, Kvs};
use crate::cluster;

pub(crate) const HASH_ATTRIBUTE: &str = "content.hash";
pub(super) const DUMP_ATTRIBUTE: &str = "content.dump";
pub(super) const RESTORE_ATTRIBUTE: &str = "content.restore";

/// The `[kvs]` table.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct KvsSettings {
    maxdirent: Option<NonZeroUsize>,
    checkpoint_period: Option<Fsd>,
}

impl KvsSettings {
    pub fn read(config: &Config) -> Result<KvsSettings, Error> {
        config.table("kvs")
    }

    fn maxdirent(&self) -> usize {
        self.maxdirent
            .map_or(StoreOptions::default().maxdirent, NonZeroUsize::get)
    }
}

pub(super) struct StoreLifecycle {
    pub owner: UserId,
    pub identity: StoreIdentity,
    hash: HashAlgorithm,
    settings: KvsSettings,
    /// Where `auto` dumps are kept.
    dumps: PathBuf,
    checkpoint_timer: Option<Timer>,
    ending: StopStage,
}

enum StopStage {
    Running,
    /// The store is closed once the writer is idle, with a dump to this place.
    Draining(Option<String>),
    Closing,
}

impl StoreLifecycle {
    pub fn new(writer: &Writer, settings: KvsSettings, owner: UserId, dumps: PathBuf) -> StoreLifecycle {
        StoreLifecycle {
            owner,
            identity: writer.identity(),
            hash: writer.hash(),
            settings,
            dumps,
            checkpoint_timer: None,
            ending: StopStage::Running,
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

fn build_with(
    setup: &Setup,
    open: impl FnOnce(StoreOptions) -> Result<Writer, Error>,
) -> Result<Box<dyn Module>, Error> {
    let settings = KvsSettings::read(&setup.config)?;
    let attribute = |name| setup.attributes.get(name).map(String::as_str);
    if let Some(name) = attribute(DUMP_ATTRIBUTE).filter(|&name| name != AUTO) {
        Dump::check_path(name.as_ref()).map_err(|error| error.context(DUMP_ATTRIBUTE))?;
    }
    let hash = attribute(HASH_ATTRIBUTE)
        .map(str::parse)
        .transpose()
        .map_err(|error: Error| error.context(HASH_ATTRIBUTE))?;
    let dumps = setup.statedir.as_deref().unwrap_or(".".as_ref()).join("dump");
    let mut writer = open(StoreOptions {
        hash,
        maxdirent: settings.maxdirent(),
    })?;
    cluster::check_state(writer.view(), setup)?;
    let restored = attribute(RESTORE_ATTRIBUTE).map(|name| dumps::restore_named(&mut writer, name, &dumps, setup));
    // The jobs that a dump has as running are lost, so their ranks do not matter.
    if !restored
        .unwrap_or(Ok(false))
        .map_err(|error| error.context(RESTORE_ATTRIBUTE))?
    {
        cluster::check_ranks(writer.view(), setup)?;
    }
    cluster::record(&mut writer, setup)?;
    writer.clean_up_at_start(|namespace| namespace.starts_with(SCRATCH_PREFIX));
    let life = StoreLifecycle::new(&writer, settings, setup.owner, dumps);
    let audit = writer.take_audit();
    let mut kvs = Kvs::new(writer, life);
    kvs.maintenance.audit = audit;
    kvs.quotas.configure(&setup.config);
    kvs.output_quota.configure(&setup.config);
    Ok(Hosted::boxed(kvs))
}

fn open(setup: &Setup, options: StoreOptions) -> Result<Writer, Error> {
    let (parent, durability) = match &setup.statedir {
        Some(statedir) => (statedir, Durability::Synced),
        None => (&setup.rundir, Durability::Unsynced),
    };
    let path = DirectoryDisk::path_in(parent);
    let is_foreign = || !path.exists() && parent.join("content.sqlite").exists();
    if durability == Durability::Synced && !setup.attributes.contains_key(RESTORE_ATTRIBUTE) && is_foreign() {
        return Err(Error::invalid(format_args!(
            "{} holds the state of flux-core: dump it there, and start with -S{RESTORE_ATTRIBUTE}=FILE",
            parent.display()
        )));
    }
    let disk = DirectoryDisk::lock(&path, durability)?;
    Writer::open(Arc::new(disk), options).map_err(|error| error.context(path.display()))
}

fn log_failed_checkpoint(result: Result<(), Error>, cx: &mut Cx) {
    if let Err(error) = result {
        cx.log(Level::Warning, error.context("cannot make a checkpoint"));
    }
}

impl Kvs {
    pub(super) fn announce(&mut self, cx: &mut Cx) {
        cx.send(AttrSet {
            name: HASH_ATTRIBUTE.into(),
            value: self.life.hash.to_string(),
            force: false,
        });
        self.rounds.report_warnings(cx);
        self.schedule_checkpoint(cx);
    }

    pub(super) fn adopt(&mut self, config: &Config, cx: &mut Cx) {
        let Ok(settings) = KvsSettings::read(config) else {
            return;
        };
        self.life.settings = settings;
        let work = move |writer: &mut Writer| {
            writer.set_maxdirent(settings.maxdirent());
            Poll::Ready(Ok(()))
        };
        self.rounds.task(work, |_, _, _| {});
        self.schedule_checkpoint(cx);
    }

    fn schedule_checkpoint(&mut self, cx: &mut Cx) {
        if let Some(timer) = self.life.checkpoint_timer.take() {
            cx.cancel(timer);
        }
        let Some(period) = self.life.settings.checkpoint_period.and_then(Fsd::limit) else {
            return;
        };
        let then = |kvs: &mut Kvs, result: Result<(), Error>, cx: &mut Cx| {
            log_failed_checkpoint(result, cx);
            kvs.schedule_checkpoint(cx);
        };
        let timer = cx.after(period, move |kvs, _| {
            kvs.rounds.task(|writer| Poll::Ready(writer.checkpoint()), then)
        });
        self.life.checkpoint_timer = Some(timer);
    }

    /// Begins to stop. The attribute is read now, since `flux shutdown` may have set it.
    pub(super) fn close(&mut self, cx: &mut Cx) {
        self.life.settings.checkpoint_period = None;
        self.schedule_checkpoint(cx);
        cx.call(
            AttrGet {
                name: DUMP_ATTRIBUTE.into(),
            },
            |kvs, dump, _| {
                kvs.life.ending = StopStage::Draining(dump.ok().map(|dump| dump.value));
            },
        );
    }

    /// Finishes the stop with a checkpoint and the dump, once the writer is idle and no garbage is being collected.
    pub(super) fn end_if_closed(&mut self, cx: &mut Cx) {
        let StopStage::Draining(dump) = &mut self.life.ending else {
            return;
        };
        if self.maintenance.is_collecting {
            return;
        }
        let Some(mut writer) = self.rounds.retire() else { return };
        let (dump, dumps, now) = (dump.take(), self.life.dumps.clone(), cx.wall_time());
        self.life.ending = StopStage::Closing;
        if dump.is_none() && !writer.is_durable() {
            return cx.done();
        }
        let work = move || {
            let checkpoint = if writer.is_durable() {
                writer.checkpoint()
            } else {
                Ok(())
            };
            (
                checkpoint,
                dump.map_or(Ok(Vec::new()), |name| dumps::save(&writer, &name, &dumps, now)),
            )
        };
        cx.offload(work, |_, (checkpoint, dumped), cx| {
            log_failed_checkpoint(checkpoint, cx);
            match dumped {
                Ok(left_out) => {
                    for key in left_out {
                        cx.log(Level::Error, format_args!("the dump lacks {key}"));
                    }
                    cx.done();
                }
                Err(error) => cx.fail(error.context(DUMP_ATTRIBUTE)),
            }
        });
    }
}
