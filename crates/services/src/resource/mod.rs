// SPDX-License-Identifier: MPL-2.0
//! The `resource` service: the inventory of the instance, and which of its nodes may be allocated (RFC 28, 44).
//!
//! It starts by asking the enclosing instance, if any, and then reads back the drains and properties. The
//! inventory may be defined later than that, because discovery waits for the other brokers.

mod absence;
mod acquire;
mod admin_state;
mod batch_job;
mod discovery;
mod drain;
mod enforcement;
mod inventory;
mod journal;
mod monitor;
mod nested;
mod privacy;
mod property;
mod reconfigure;
mod restore;
mod settings;
mod status;
mod targets;
#[cfg(test)]
mod tests;
mod time_limit;
mod topology;

use std::sync::Arc;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{Hostlist, Idset, JobId, Timestamp};
use ferroflux_service::{
    Access, Caller, Config, Context, Gate, Hosted, Methods, Module, ModuleSpec, PhaseStatus, Service, Setup,
};
use ferroflux_wire::proto::broker::{BATCH_JOB, BATCH_JOB_END, RECOVERY_MODE, TIME_LIMIT};
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::proto::module::CatchUp;
use ferroflux_wire::proto::resource::{
    AcquireCancel, AcquireMute, Acquired, ExpirationUpdate, JournalCancel, ReloadResources,
};
use ferroflux_wire::{Empty, Errno, Error, Json, Sender};
use serde_json::json;

use absence::Absences;
use acquire::Acquirer;
use admin_state::AdminState;
use discovery::Discovery;
use inventory::InstanceInventory;
use journal::ResourceJournal;
use monitor::BrokerMonitor;
use settings::ResourceSettings;
use time_limit::TimeLimit;

use crate::common::unless_zero;

pub use topology::MODULE as TOPOLOGY;

/// The module.
pub const MODULE: ModuleSpec = ModuleSpec {
    arguments: &[settings::NOVERIFY, settings::FORCE_UP],
    tables: &["resource", "fake-resources"],
    attributes: &[RECOVERY_MODE, TIME_LIMIT, BATCH_JOB, BATCH_JOB_END],
    check: |config| ResourceSettings::read(config).map(drop),
    ..ModuleSpec::new("resource", build)
};

/// Where the KVS holds the inventory, without its graph.
const INVENTORY_KEY: &str = "resource.R";
/// The inventory that this service last put there. If the two differ, the owner has supplied another.
const RECORDED_KEY: &str = "resource.R-recorded";

type Cx = Context<ResourceService>;

struct ResourceService {
    settings: ResourceSettings,
    /// The host of each broker.
    hosts: Arc<Hostlist>,
    enclosing_job: Option<JobId>,
    time_limit: TimeLimit,
    /// While there is a `discovery`, this may have only the ranks and their hosts.
    inventory: InstanceInventory,
    /// The inventory as it was read from files, if it was, by which a change to those is noticed.
    as_read: Option<InstanceInventory>,
    discovery: Option<Discovery>,
    /// Whether `excluded` and `admin_state` are known.
    restored: bool,
    is_in_recovery: bool,
    excluded: Idset,
    admin_state: AdminState,
    monitor: BrokerMonitor,
    absences: Absences,
    journal: ResourceJournal,
    acquirer: Option<Acquirer>,
    /// The requests that wait for [`ResourceService::is_settled`].
    until_settled: Gate<ResourceService>,
    /// The requests that wait for the journal to be committed.
    until_committed: Gate<ResourceService>,
}

fn build(setup: &Setup) -> Result<Box<dyn Module>, Error> {
    Ok(Hosted::boxed(ResourceService::new(setup)?))
}

impl Service for ResourceService {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Owner, acquire::begin);
        methods.defer(Access::Owner, |service, AcquireCancel(cancel), caller, cx| {
            let key = caller.key_of(cancel.matchtag);
            if let Some(acquirer) = service.acquirer.take_if(|acquirer| *acquirer.caller.key() == key) {
                cx.reject(&acquirer.caller, Errno::ECANCELED);
            }
            Ok(())
        });
        methods.answer(Access::Owner, |service, AcquireMute, _, _| {
            service.mute();
            Ok(Empty)
        });
        methods.defer(Access::Anyone, |service, _, caller, cx| {
            service.journal.follow(caller, &service.inventory.resources, cx);
            Ok(())
        });
        methods.defer(Access::Anyone, |service, JournalCancel(cancel), caller, cx| {
            service.journal.cancel(&caller.key_of(cancel.matchtag), cx);
            Ok(())
        });
        methods.answer(Access::Owner, |service, ExpirationUpdate { expiration }, _, cx| {
            service.set_given_expiration(unless_zero(expiration), cx);
            Ok(Empty)
        });
        methods.defer(Access::Owner, monitor::wait_up);
        // These wait until their answers would not be out of date at once, and keep their order while they do.
        let mut gated = methods.gated(|service, _| {
            (!service.is_settled() || !service.until_settled.is_empty()).then_some(&mut service.until_settled)
        });
        gated.defer(Access::Owner, |service, CatchUp, caller, _| {
            let caller = caller.clone();
            service.until_committed.wait(move |_, _, cx| cx.reply(&caller, Empty));
            Ok(())
        });
        gated.defer(Access::Owner, reconfigure::check);
        gated.defer(Access::Owner, drain::drain);
        gated.defer(Access::Owner, drain::undrain);
        gated.defer(Access::Owner, property::add);
        gated.defer(Access::Owner, property::remove);
        gated.defer(Access::Owner, Self::reload);
        gated.defer(Access::Owner, status::inventory);
        gated.defer(Access::Anyone, status::nodes);
        gated.defer(Access::Anyone, status::allocations);
        gated.defer(Access::Anyone, status::graph);
    }

    fn start(&mut self, cx: &mut Cx) -> PhaseStatus {
        time_limit::begin(self, cx, |service, cx| match service.enclosing_job {
            Some(job) => nested::follow(job, cx),
            None => restore::begin(cx),
        });
        PhaseStatus::Later
    }

    /// Brokers are about to leave. A scheduler that heard of it would deny the jobs that wait for them.
    fn quiesce(&mut self, _: &mut Cx) -> PhaseStatus {
        self.mute();
        PhaseStatus::Done
    }

    fn flush(&mut self, cx: &mut Cx) {
        if self.is_settled() {
            std::mem::take(&mut self.until_settled).release(self, cx);
        }
        if self.journal.is_committed() {
            std::mem::take(&mut self.until_committed).release(self, cx);
        }
    }

    fn disconnect(&mut self, sender: &Sender, _: &mut Cx) {
        self.acquirer.take_if(|acquirer| acquirer.caller.sender() == sender);
        self.journal.disconnect(sender);
        self.monitor.disconnect(sender);
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Cx) {
        self.absences.configure(config);
        self.apply_config(config, cx);
    }

    fn clock_stepped(&mut self, step: ClockStep, cx: &mut Cx) {
        self.follow_clock_step(step, cx);
    }

    fn stats(&self) -> Json {
        json!({
            "nodes": self.inventory.resources.node_count(),
            "up": self.up().len(),
            "drained": self.admin_state.drained().len(),
            "acquired": self.acquirer.is_some(),
            "journal": self.journal.stats(),
        })
    }
}

impl ResourceService {
    fn new(setup: &Setup) -> Result<Self, Error> {
        let settings = ResourceSettings {
            arguments: setup.arguments.clone(),
            ..ResourceSettings::read(&setup.config)?
        };
        let brokers = Idset::below(setup.tree.size());
        let configured = InstanceInventory::configured(&settings, &setup.hosts)?;
        let discovery = configured.is_none().then(Discovery::default);
        // The brokers of a new run take over the jobs that a state directory has kept.
        let restartable = setup.statedir.is_some() && setup.enclosing_job.is_none();
        let brokers_return = settings.listed_brokers || settings.has_inventory() || restartable;
        Ok(Self {
            as_read: settings.file_keys().and_then(|_| configured.clone()),
            inventory: configured.map_or_else(|| InstanceInventory::of_brokers(&setup.hosts), Ok)?,
            monitor: BrokerMonitor::new(brokers, brokers_return),
            absences: Absences::new(setup),
            journal: ResourceJournal::new(settings.table.journal_max),
            hosts: setup.hosts.clone(),
            enclosing_job: setup.enclosing_job,
            time_limit: TimeLimit::new(setup)?,
            restored: false,
            is_in_recovery: setup.is_in_recovery(),
            excluded: Idset::new(),
            admin_state: AdminState::default(),
            acquirer: None,
            until_settled: Gate::default(),
            until_committed: Gate::default(),
            discovery,
            settings,
        })
    }

    /// Whether the start is over, and no broker that has just joined is still being examined.
    fn is_settled(&self) -> bool {
        self.restored && self.monitor.is_settled()
    }

    /// The ranks that may be allocated.
    fn up(&self) -> Idset {
        if self.is_in_recovery {
            return Idset::new();
        }
        let withheld = self
            .admin_state
            .drained()
            .union(&self.excluded)
            .union(self.monitor.lost());
        let ranks = self.inventory.resources.ranks().difference(&withheld);
        if self.settings.is_all_online() {
            ranks
        } else {
            ranks.intersection(&self.monitor.usable())
        }
    }

    /// Makes `inventory` that of the instance, for as long as the instance has.
    fn define(&mut self, mut inventory: InstanceInventory, cx: &mut Cx, then: impl journal::OnCommit) {
        let resources = Arc::make_mut(&mut inventory.resources);
        resources.expiration = self.inventory.resources.expiration.or(resources.expiration);
        self.admin_state.apply_properties(resources);
        self.inventory = inventory;
        self.discovery = None;
        self.record_inventory("resource-define", &json!({"method": self.inventory.method}), cx, then);
        self.announce(cx);
    }

    fn set_expiration(&mut self, expiration: Option<Timestamp>, cx: &mut Cx) {
        Arc::make_mut(&mut self.inventory.resources).expiration = expiration;
        let expiration = expiration.unwrap_or_default();
        let change = Acquired {
            expiration: Some(expiration),
            ..Acquired::default()
        };
        self.announce_change(change, cx);
        if self.discovery.is_none() {
            self.record_inventory(
                "resource-update",
                &json!({"expiration": expiration}),
                cx,
                journal::log_failure,
            );
        }
    }

    /// Logs an event together with the inventory that it led to.
    fn record_inventory(&mut self, event: &str, context: &Json, cx: &mut Cx, then: impl journal::OnCommit) {
        let resources = &self.inventory.resources;
        let text = json!(resources.without_scheduling()).to_string();
        let entry = self.journal.post(event, context, resources, cx);
        // The machine on which an instance is recovered says nothing of the one that it ran on.
        let keys = [INVENTORY_KEY, RECORDED_KEY]
            .into_iter()
            .filter(|_| !self.is_in_recovery);
        self.journal
            .commit(&entry, keys.map(|key| Op::put(key, text.clone())), cx, then);
    }

    fn reload(&mut self, request: ReloadResources, caller: &Caller<ReloadResources>, cx: &mut Cx) -> Result<(), Error> {
        if self.acquirer.is_some() {
            return Err(Error::new(
                Errno::EBUSY,
                "a scheduler holds the resources: remove its module first",
            ));
        }
        let inventory = InstanceInventory::reloaded(&request, &self.hosts)?;
        self.define(inventory, cx, journal::answer(caller));
        Ok(())
    }
}
