// SPDX-License-Identifier: MPL-2.0
//! Runs a [`Service`] as a [`Module`], and adds the methods that every module has (RFC 5).

use std::time::Instant;

use ferroflux_format::clock::ClockOffset;
use ferroflux_format::{Rank, Timestamp};
use ferroflux_wire::proto::module::{Disconnect, Ping, Pong, Rusage, StatsClear, StatsGet, Who};
use ferroflux_wire::{Empty, Errno, Error, Json, Kind, Matchtag, Message, Roles};

use super::shares::{Admission, ChargedRequest, Shares};
use super::{Access, Context, Effect, Input, Interface, Methods, Module, Phase, PhaseStatus, Service};

/// A service with its methods and its context.
pub struct Hosted<S> {
    /// The service's own state.
    pub service: S,
    methods: Methods<S>,
    cx: Context<S>,
    shares: Shares,
}

impl<S: Service> Hosted<S> {
    /// Hosts a service.
    pub fn new(service: S) -> Self {
        let mut methods = Methods::new();
        add_common_methods(&mut methods);
        S::methods(&mut methods);
        Hosted {
            service,
            methods,
            cx: Context::new(),
            shares: Shares::default(),
        }
    }

    /// Hosts a service, as [`super::ModuleSpec::build`] returns it.
    pub fn boxed(service: S) -> Box<dyn Module> {
        Box::new(Hosted::new(service))
    }

    /// Runs a function as if it were one of the service's handlers.
    pub fn with<T>(
        &mut self,
        now: Timestamp,
        effects: &mut Vec<Effect>,
        work: impl FnOnce(&mut S, &mut Context<S>) -> T,
    ) -> T {
        self.advance_clock(now);
        let result = work(&mut self.service, &mut self.cx);
        effects.append(&mut self.cx.effects);
        result
    }

    /// Advances the service's clock. If the wall clock has jumped, the service is told before it sees the new time.
    fn advance_clock(&mut self, now: Timestamp) {
        self.cx.now = self.cx.now.max(now);
        let offset = ClockOffset::last_measured();
        if let Some(step) = offset.step_since(self.cx.clock_offset) {
            self.cx.clock_offset = offset;
            self.service.clock_stepped(step, &mut self.cx);
        }
    }

    fn on_guest_request(&mut self, request: Message) {
        match self.shares.admit(request, self.cx.now) {
            Admission::Now(request) => self.serve_guest(request),
            Admission::Later => {}
            Admission::Refused(request, error) => self.cx.effects.extend(request.answer(Err(error)).map(Effect::Send)),
        }
    }

    /// Serves a guest's request, and charges the guest for the time that it took. Services never see this real clock.
    fn serve_guest(&mut self, (request, charge): ChargedRequest) {
        let (user, began) = (request.cred.userid, Instant::now());
        self.cx.charge = charge;
        self.deliver(request);
        self.cx.charge = None;
        self.shares.spend(user, began.elapsed(), self.cx.now);
    }

    /// Serves the throttled requests of guests that are due at `now`, or all of them if `now` is `None`.
    fn serve_guests(&mut self, now: Option<Timestamp>) {
        while let Some(request) = self.shares.next(now) {
            self.serve_guest(request);
        }
    }

    fn deliver(&mut self, message: Message) {
        let Hosted {
            service, methods, cx, ..
        } = self;
        match message.kind {
            Kind::Request { .. } => {
                let common = || {
                    methods
                        .requests
                        .get(format!("*.{}", message.topic.rsplit('.').next()?).as_str())
                };
                if let Some((_, handler)) = methods.requests.get(&*message.topic).or_else(common) {
                    return handler(service, message, cx);
                }
                let error = Error::new(Errno::ENOSYS, format_args!("there is no method {}", message.topic));
                cx.effects.extend(message.answer(Err(error)).map(Effect::Send));
            }
            Kind::Response {
                tag: Matchtag::NONE, ..
            } => {
                if let Some(handler) = methods.keyed.get(message.method()) {
                    handler(service, message, cx);
                }
            }
            Kind::Response { .. } => cx.resume(service, message),
            Kind::Event { .. } => {
                if let Some(handler) = methods.events.get(&*message.topic) {
                    handler(service, message, cx);
                }
            }
            Kind::Control { .. } => {}
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.serve_guests(None);
        let Hosted { service, cx, .. } = self;
        cx.phase = Some(phase);
        let step = match phase {
            Phase::Start => service.start(cx),
            Phase::Quiesce => service.quiesce(cx),
            Phase::Stop => service.stop(cx),
        };
        if step == PhaseStatus::Done {
            cx.done();
        }
    }
}

impl<S: Service> Module for Hosted<S> {
    fn attach(&mut self, rank: Rank) -> Interface {
        self.cx.rank = rank;
        self.methods.interface()
    }

    fn check_invariants(&self) -> Result<(), String> {
        self.service.check_invariants()
    }

    fn handle(&mut self, input: Input, now: Timestamp, effects: &mut Vec<Effect>) {
        self.advance_clock(now);
        match input {
            Input::Message(
                request @ Message {
                    kind: Kind::Request { .. },
                    ..
                },
            ) if request.cred.roles.contains(Roles::USER) => self.on_guest_request(request),
            Input::Message(message) => self.deliver(message),
            Input::Phase(phase) => self.enter(phase),
            Input::Config(config) => self.service.reconfigure(&config, &mut self.cx),
            Input::Worked(result) => self.cx.collect(&mut self.service, result),
        }
        effects.append(&mut self.cx.effects);
    }

    fn flush(&mut self, now: Timestamp, effects: &mut Vec<Effect>) {
        self.advance_clock(now);
        self.serve_guests(Some(self.cx.now));
        self.with(now, effects, |service, cx| {
            cx.run_timers(service);
            service.flush(cx);
        });
    }

    fn deadline(&self) -> Option<Timestamp> {
        self.cx.deadline().into_iter().chain(self.shares.deadline()).min()
    }
}

/// Registers the methods that every module has. Their topics begin with `*`, which stands for the service's name.
fn add_common_methods<S: Service>(methods: &mut Methods<S>) {
    methods.answer(Access::Anyone, |_, ping: Ping, caller, cx| {
        Ok(Pong::new(ping, caller.sender(), caller.cred(), cx.rank))
    });
    methods.answer(
        Access::Unconfined,
        |service: &mut S, StatsGet, _, _| Ok(service.stats()),
    );
    methods.answer(Access::Owner, |_, Rusage { who }, _, _| usage(who));
    methods.answer(Access::Owner, |service: &mut S, StatsClear, _, _| {
        service.clear_stats();
        Ok(Empty)
    });
    methods.answer(Access::Anyone, |service: &mut S, Disconnect, caller, cx| {
        cx.close_all_of(caller.sender());
        service.disconnect(caller.sender(), cx);
        Ok(Empty)
    });
}

fn usage(who: Who) -> Result<Json, Error> {
    let usage = ferroflux_sys::process::usage(match who {
        Who::Process => libc::RUSAGE_SELF,
        Who::Children => libc::RUSAGE_CHILDREN,
        Who::Thread => libc::RUSAGE_THREAD,
    })?;
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok(serde_json::json!({
        "utime": seconds(usage.ru_utime), "stime": seconds(usage.ru_stime), "maxrss": usage.ru_maxrss,
        "minflt": usage.ru_minflt, "majflt": usage.ru_majflt, "inblock": usage.ru_inblock,
        "oublock": usage.ru_oublock, "nvcsw": usage.ru_nvcsw, "nivcsw": usage.ru_nivcsw,
    }))
}
