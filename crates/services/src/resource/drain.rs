// SPDX-License-Identifier: MPL-2.0
//! Draining and undraining. A request that is refused changes nothing; one that is granted is answered once durable.

use ferroflux_format::Idset;
use ferroflux_service::{Caller, Level};
use ferroflux_wire::proto::module::Ping;
use ferroflux_wire::proto::resource::{Drain, DrainEvent, DrainMode, Undrain};
use ferroflux_wire::{Empty, Errno, Error, Target};

use super::{Cx, ResourceService, journal};

pub fn drain(service: &mut ResourceService, request: Drain, caller: &Caller<Drain>, cx: &mut Cx) -> Result<(), Error> {
    let event = service.drain_event(&request)?;
    service.refuse(
        &event.idset.intersection(&service.excluded),
        Errno::EINVAL,
        "excluded by the configuration",
    )?;
    if request.mode.is_none() {
        // A drain that has no reason may be given one.
        let drains = service.admin_state.drains();
        let settled = drains
            .iter()
            .filter(|(_, old)| !old.reason.is_empty() || event.reason.is_none());
        let again = event
            .idset
            .intersection(&settled.flat_map(|(ranks, _)| ranks.ranges()).collect());
        service.refuse(
            &again,
            Errno::EEXIST,
            "already drained; --force replaces the reason, --update keeps it",
        )?;
    }
    let (answer, has_scheduler) = (journal::answer(caller), service.has_built_in_scheduler());
    service.apply_drain(&event, cx, move |result: Result<Empty, Error>, cx: &mut Cx| {
        if !has_scheduler {
            return answer(result, cx);
        }
        // The scheduler's thread may be giving these nodes away. Once it has answered, it has heard of the drain.
        cx.to(Target::Any)
            .service("sched")
            .call(Ping::default(), |_, _, cx| answer(result, cx));
    });
    Ok(())
}

pub fn undrain(
    service: &mut ResourceService,
    Undrain(request): Undrain,
    caller: &Caller<Undrain>,
    cx: &mut Cx,
) -> Result<(), Error> {
    let event = service.drain_event(&request)?;
    if request.mode.is_none() {
        let idle = event.idset.difference(&service.admin_state.drained());
        service.refuse(&idle, Errno::EINVAL, "not drained; --force undrains the rest")?;
    }
    service.apply_undrain(&event, cx, journal::answer(caller));
    Ok(())
}

impl ResourceService {
    fn drain_event(&self, request: &Drain) -> Result<DrainEvent, Error> {
        let idset = self.inventory.resolve(&request.targets)?;
        let overwrite = match request.mode {
            None | Some(DrainMode::Update) => 0,
            Some(DrainMode::Overwrite) => 1,
            Some(DrainMode::ForceOverwrite) => 2,
        };
        let reason = request.reason.clone().filter(|reason| !reason.is_empty());
        Ok(DrainEvent {
            nodelist: self.inventory.resources.hosts_of(&idset),
            idset,
            reason,
            overwrite,
        })
    }

    /// Fails if there are any `ranks`, saying that they are in `state`.
    fn refuse(&self, ranks: &Idset, errno: Errno, state: &str) -> Result<(), Error> {
        if ranks.is_empty() {
            return Ok(());
        }
        Err(Error::new(
            errno,
            format_args!("{} (rank {ranks}): {state}", self.inventory.resources.hosts_of(ranks)),
        ))
    }

    /// An excluded node can't be drained, and so could never be undrained.
    pub(super) fn undrain_excluded(&mut self, cx: &mut Cx) {
        let idset = self.admin_state.drained().intersection(&self.excluded);
        if !idset.is_empty() {
            let nodelist = self.inventory.resources.hosts_of(&idset);
            let event = DrainEvent {
                idset,
                nodelist,
                reason: Some("excluded".into()),
                overwrite: 0,
            };
            self.apply_undrain(&event, cx, journal::log_failure);
        }
    }

    pub(super) fn apply_drain(&mut self, event: &DrainEvent, cx: &mut Cx, then: impl journal::OnCommit) {
        let entry = self.journal.post("drain", event, &self.inventory.resources, cx);
        log("drained", event, cx);
        self.admin_state.drain(&event.idset, event, entry.timestamp);
        self.announce(cx);
        self.journal.commit(&entry, None, cx, then);
    }

    pub(super) fn apply_undrain(&mut self, event: &DrainEvent, cx: &mut Cx, then: impl journal::OnCommit) {
        let entry = self.journal.post("undrain", event, &self.inventory.resources, cx);
        log("undrained", event, cx);
        self.admin_state.undrain(&event.idset);
        self.announce(cx);
        self.journal.commit(&entry, None, cx, then);
    }
}

fn log(done: &str, event: &DrainEvent, cx: &mut Cx) {
    let reason = event.reason.as_deref().unwrap_or("no reason given");
    cx.log(
        Level::Info,
        format_args!("{done} {} (rank {}): {reason}", event.nodelist, event.idset),
    );
}
