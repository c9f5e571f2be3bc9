// SPDX-License-Identifier: MPL-2.0
//! The life cycle of a module: loading, starting, quiescing, stopping and failing.

use std::sync::Arc;

use ferroflux_wire::proto::broker::Stage;
use ferroflux_wire::proto::module::ModuleStatus;
use ferroflux_wire::{Errno, Error};

use super::{ModuleId, ModuleSlot, OnResult, Runner};
use crate::broker::route::Provider;
use crate::broker::{Broker, Cx};
use crate::{Input, Interface, Join, Level, ModuleSpec, Phase, Placement, Setup};

impl ModuleSlot {
    pub(super) fn provider(&self) -> Provider {
        if let Runner::Process(process) = &self.runner {
            Provider::Client(process.client)
        } else {
            Provider::Module(self.id)
        }
    }
}

impl Broker {
    /// Builds and starts a built-in module. `then` runs when it has started, or has failed to.
    pub(in crate::broker) fn load_built_in(&mut self, spec: &'static ModuleSpec, then: OnResult, cx: &mut Cx) {
        self.load_with_arguments(spec, Vec::new(), then, cx);
    }

    pub(super) fn load_with_arguments(
        &mut self,
        spec: &'static ModuleSpec,
        arguments: Vec<String>,
        then: OnResult,
        cx: &mut Cx,
    ) {
        let (id, setup) = (self.next_module_id(), self.setup(arguments.clone()));
        let mut interface = None;
        let runner = match spec.placement {
            Placement::Loop => (spec.build)(&setup).map(|mut module| {
                interface = Some(module.attach(self.rank));
                Runner::Loop(spec, module)
            }),
            Placement::Thread => self
                .modules
                .threads
                .spawn(id, spec, setup)
                .map(|thread| Runner::Thread(spec, thread)),
        };
        match runner {
            Ok(runner) => self.add_slot(id, spec.name, runner, then, cx),
            Err(error) => return then(self, Err(error), cx),
        }
        if let Some(slot) = self.modules.get(id) {
            slot.arguments = arguments;
        }
        if let Some(interface) = interface {
            self.attach(id, Ok(interface), cx);
        }
    }

    pub(super) fn next_module_id(&mut self) -> ModuleId {
        self.modules.last_id.0 += 1;
        self.modules.last_id
    }

    fn setup(&self, arguments: Vec<String>) -> Setup {
        Setup {
            rank: self.rank,
            tree: self.place.tree.clone(),
            hosts: self.place.hosts.clone(),
            owner: self.owner,
            rundir: self.directories.run().into(),
            statedir: self.directories.state().map(Into::into),
            enclosing_job: self.place.enclosing_job,
            attributes: Arc::new(self.attributes.all().clone()),
            config: self.config.clone(),
            arguments,
        }
    }

    /// Built-in modules keep the order of their table, however often they are reloaded, and outside ones follow.
    pub(super) fn add_slot(&mut self, id: ModuleId, name: &str, runner: Runner, then: OnResult, cx: &Cx) {
        let slot = ModuleSlot {
            id,
            name: name.into(),
            runner,
            arguments: Vec::new(),
            status: ModuleStatus::Init,
            topics: Vec::new(),
            events: Vec::new(),
            callees: Default::default(),
            dirty: false,
            last_input: cx.now(),
            debug_flags: 0,
            waiters: vec![(Phase::Start, then)],
        };
        let order = |slot: &ModuleSlot| {
            let is_it = |spec: &ModuleSpec| slot.spec().is_some_and(|own| own.name == spec.name);
            self.specs.iter().position(is_it).unwrap_or(usize::MAX)
        };
        let index = self.modules.slots.partition_point(|other| order(other) <= order(&slot));
        self.modules.slots.insert(index, slot);
    }

    /// Gives a module that has been built its services, and starts it.
    pub(super) fn attach(&mut self, id: ModuleId, interface: Result<Interface, Error>, cx: &mut Cx) {
        let Some(slot) = self.modules.get(id) else { return };
        let registered = interface.and_then(|interface| {
            for service in interface.services().chain([&*slot.name]) {
                self.routes.add(service, Provider::Module(id))?;
            }
            slot.topics = interface.topics;
            slot.events = interface.events;
            Ok(())
        });
        match registered {
            Ok(()) => self.give(id, Input::Phase(Phase::Start), cx),
            Err(error) => self.lose_module(id, error, cx),
        }
    }

    pub(super) fn finish_phase(&mut self, id: ModuleId, phase: Phase, cx: &mut Cx) {
        let Some(slot) = self.modules.get(id) else { return };
        if phase == Phase::Stop {
            return self.remove_slot(id, Ok(()), cx);
        }
        if slot.status == ModuleStatus::Init {
            slot.status = ModuleStatus::Running;
            cx.log(Level::Debug, format_args!("module {} has started", slot.name));
        }
        // The waiters run after the queued messages, so that this module's last requests arrive before the next starts.
        for (_, then) in slot.waiters.extract_if(.., |(awaited, _)| *awaited == phase) {
            cx.soon(|broker, cx| then(broker, Ok(()), cx));
        }
    }

    /// Quiesces every running module. They do it at the same time, since one may wait for another.
    pub(in crate::broker) fn quiesce_modules(&mut self, then: fn(&mut Broker, &mut Cx), cx: &mut Cx) {
        let join = Join::default();
        for id in self
            .modules
            .ids(|slot| slot.status == ModuleStatus::Running && slot.spec().is_some())
        {
            let Some(slot) = self.modules.get(id) else { continue };
            slot.waiters.push((Phase::Quiesce, Box::new(join.branch())));
            self.give(id, Input::Phase(Phase::Quiesce), cx);
        }
        join.wait(cx, move |broker, _, cx| then(broker, cx));
    }

    /// Stops every module, the last first.
    pub(in crate::broker) fn unload_modules(&mut self, then: fn(&mut Broker, &mut Cx), cx: &mut Cx) {
        let Some(&ModuleSlot { id, ref name, .. }) = self.modules.slots.last() else {
            return then(self, cx);
        };
        let name = name.clone();
        let next = move |broker: &mut Broker, result: Result<(), Error>, cx: &mut Cx| {
            if let Err(error) = result {
                broker.fail(error.context(name), cx);
            }
            broker.unload_modules(then, cx);
        };
        self.unload(id, Box::new(next), cx);
    }

    /// Stops a module, which gets no more requests. One that is still starting is dropped.
    pub(super) fn unload(&mut self, id: ModuleId, then: OnResult, cx: &mut Cx) {
        let Some(slot) = self.modules.get(id) else {
            return then(self, Ok(()), cx);
        };
        slot.waiters.push((Phase::Stop, then));
        self.routes.remove_all_of(slot.provider());
        match (
            std::mem::replace(&mut slot.status, ModuleStatus::Finalizing),
            &slot.runner,
        ) {
            (_, Runner::Process(_)) => self.stop_process(id, cx),
            (ModuleStatus::Init, _) => self.remove_slot(id, Ok(()), cx),
            (ModuleStatus::Running, _) => self.give(id, Input::Phase(Phase::Stop), cx),
            (ModuleStatus::Finalizing | ModuleStatus::Exited, _) => {}
        }
    }

    /// Handles a module that has failed. Losing a built-in one ends the broker, unless `broker.module-nopanic` is set.
    pub(super) fn lose_module(&mut self, id: ModuleId, cause: Error, cx: &mut Cx) {
        let Some(slot) = self.modules.get(id) else { return };
        let is_awaited = slot.is_awaited_in(Phase::Start) || slot.is_awaited_in(Phase::Stop);
        let is_vital = slot.spec().is_some() && self.attributes.get("broker.module-nopanic").is_none();
        let failure = cause.clone().context(&slot.name);
        self.remove_slot(id, Err(cause), cx);
        match (is_awaited, is_vital) {
            (true, _) => {}
            (false, true) => self.fail(failure, cx),
            (false, false) => cx.log(Level::Error, failure),
        }
    }

    /// The waiters run after the queued messages, so that the module's last messages and its disconnects go first.
    fn remove_slot(&mut self, id: ModuleId, result: Result<(), Error>, cx: &mut Cx) {
        let Some(index) = self.modules.slots.iter().position(|slot| slot.id == id) else {
            return;
        };
        let mut slot = self.modules.slots.remove(index);
        self.routes.remove_all_of(slot.provider());
        self.queue.extend(slot.callees.disconnects());
        cx.log(Level::Debug, format_args!("module {} has stopped", slot.name));
        for (phase, then) in slot.waiters {
            let result = match result.clone() {
                Ok(()) if phase == Phase::Start => Err(Error::new(Errno::ECANCELED, "it was stopped as it started")),
                other => other,
            };
            cx.soon(|broker, cx| then(broker, result, cx));
        }
    }

    /// Modules may be loaded and removed only while the broker is neither starting nor stopping.
    pub(super) fn require_steady(&self) -> Result<(), Error> {
        match self.life.stage {
            Stage::Quorum | Stage::Run => Ok(()),
            stage => Err(Error::new(
                Errno::EAGAIN,
                format_args!("the broker is in its {stage} stage"),
            )),
        }
    }
}
