// SPDX-License-Identifier: MPL-2.0
//! The `config` service. A change is applied on every rank, or it is refused and nothing changes.
//!
//! Any rank takes the request and passes it to rank 0, where one request at a time goes through these steps:
//!
//! 1. The new configuration is checked by itself, and then against what the broker and its modules are running with.
//! 2. It is spread. On each rank the modules that are programs get it first, since they may refuse it; then the broker
//!    and its built-in modules take it, and then the children. After a refusal the old one is spread again.
//! 3. The modules that can apply it in no other way are reloaded.
//! 4. The caller is answered once the modules have caught up with each other.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_wire::proto::broker::{ConfigGet, ConfigLoad, ConfigReload};
use ferroflux_wire::proto::module::{ConfigCheck, ConfigVerdict};
use ferroflux_wire::proto::overlay::ConfigUpdate;
use ferroflux_wire::{Empty, Errno, Error, Json, Rpc, json_body, rpc};
use serde::{Deserialize, Serialize};

use super::modules::{CALL_TIMEOUT, OnResult, call_each};
use super::{Broker, Cx};
use crate::settings::{self, Timing};
use crate::{Access, Caller, Config, Level, Methods};

/// How long a module that is a program has to refuse a configuration. It need not answer at all.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(5);

/// Gives a new configuration to a module that is a program (RFC 5).
#[derive(Clone, Serialize, Deserialize)]
struct ProgramConfig(Json);
json_body!(ProgramConfig);
rpc!(ProgramConfig => Empty, "*.config-reload");

/// A request to change the configuration.
struct ConfigChange {
    /// `None` keeps the present one.
    config: Option<Config>,
    /// Whether the files that the configuration names count as part of it.
    reread: bool,
    then: OnResult,
}

/// The requests that rank 0 has taken. They take turns, since each is checked against the result of the last, and
/// all nodes of a cluster may be told to reload at the same moment.
#[derive(Default)]
pub(super) struct ConfigChanges {
    waiting: VecDeque<ConfigChange>,
    is_under_way: bool,
}

pub(super) fn methods(methods: &mut Methods<Broker>) {
    methods.answer(Access::Anyone, |broker, ConfigGet, _, _| Ok(broker.config.to_json()));
    methods.defer(Access::Owner, |broker, request: ConfigLoad, caller, cx| {
        if broker.rank != Rank::LEADER {
            let caller = caller.clone();
            cx.to(Rank::LEADER)
                .call(request, move |_, result, cx| cx.respond(&caller, result));
            return Ok(());
        }
        let config = Some(Config::from_json(request.0).map_err(unchanged)?);
        let change = ConfigChange {
            config,
            reread: false,
            then: respond_to(caller),
        };
        broker.queue_change(change, cx);
        Ok(())
    });
    methods.defer(Access::Owner, |broker, ConfigReload, caller, cx| {
        let own = broker.config_source.reread().map_err(unchanged)?;
        if broker.rank == Rank::LEADER {
            let change = ConfigChange {
                config: own,
                reread: true,
                then: respond_to(caller),
            };
            broker.queue_change(change, cx);
            return Ok(());
        }
        let respond = respond_to(caller);
        cx.to(Rank::LEADER).call(ConfigReload, move |broker, result, cx| {
            let result = result.and_then(|Empty| broker.check_own_files(own));
            respond(broker, result, cx);
        });
        Ok(())
    });
    methods.defer(Access::Owner, |broker, ConfigUpdate(table), caller, cx| {
        let config = Config::from_json(table)?;
        settings::check(&config, &broker.attributes, broker.specs)?;
        broker.spread_config(Arc::new(config), respond_to(caller), cx);
        Ok(())
    });
}

fn respond_to<R: Rpc<Reply = Empty>>(caller: &Caller<R>) -> OnResult {
    let caller = caller.clone();
    Box::new(move |_, result, cx| cx.respond(&caller, result.map(|()| Empty)))
}

fn unchanged(error: Error) -> Error {
    error.context("nothing was changed")
}

impl Broker {
    /// Takes the configuration that the parent sends as this broker joins.
    pub(super) fn adopt_config(&mut self, config: Config, cx: &mut Cx) -> Result<(), Error> {
        settings::check(&config, &self.attributes, self.specs)?;
        self.use_config(Arc::new(config), cx)
    }

    fn use_config(&mut self, config: Arc<Config>, cx: &mut Cx) -> Result<(), Error> {
        self.set_timing(Timing::new(&config, &self.attributes)?, cx);
        self.config = config;
        self.adopt_access(cx);
        self.reconfigure_modules(cx);
        Ok(())
    }

    fn queue_change(&mut self, change: ConfigChange, cx: &mut Cx) {
        self.config_changes.waiting.push_back(change);
        if !self.config_changes.is_under_way {
            self.begin_next_change(cx);
        }
    }

    fn begin_next_change(&mut self, cx: &mut Cx) {
        let next = self.config_changes.waiting.pop_front();
        self.config_changes.is_under_way = next.is_some();
        let Some(ConfigChange { config, reread, then }) = next else {
            return;
        };
        let finish = |broker: &mut Broker, result: Result<(), Error>, cx: &mut Cx| {
            then(broker, result, cx);
            // A direct call would recurse once for each waiting request that is refused at once.
            cx.soon(Broker::begin_next_change);
        };
        let config = config.unwrap_or_else(|| Config::clone(&self.config));
        self.change_config(config, reread, Box::new(finish), cx);
    }

    /// Step 1.
    fn change_config(&mut self, config: Config, reread: bool, then: OnResult, cx: &mut Cx) {
        let checked = settings::check(&config, &self.attributes, self.specs);
        if let Err(error) = checked.and_then(|()| settings::check_change(&self.config, &config)) {
            return then(self, Err(unchanged(error)), cx);
        }
        let modules = self.modules_offering(ConfigCheck::TOPIC);
        let request = ConfigCheck {
            config: config.to_json(),
            reread,
        };
        call_each(modules, request, CALL_TIMEOUT, cx, move |broker, verdicts, cx| {
            let mut to_reload = Vec::new();
            for ((_, name), verdict) in verdicts {
                match verdict {
                    Ok(ConfigVerdict { needs_reload: true }) => to_reload.push(name),
                    Ok(ConfigVerdict { needs_reload: false }) => {}
                    Err(error) => return then(broker, Err(unchanged(error)), cx),
                }
            }
            if to_reload.is_empty() && config == *broker.config {
                // Every node of a cluster may ask for the same reload, and only the first needs to reach them all.
                return broker.catch_up(then, cx);
            }
            broker.apply_config(Arc::new(config), to_reload, then, cx);
        });
    }

    /// Steps 2 to 4, on rank 0. A timeout is not a refusal: the silent broker may have applied the change, so it stays.
    fn apply_config(&mut self, config: Arc<Config>, to_reload: Vec<String>, then: OnResult, cx: &mut Cx) {
        let old = self.config.clone();
        let after_spreading = move |broker: &mut Broker, result: Result<(), Error>, cx: &mut Cx| match result {
            Err(refusal) if refusal.errno != Errno::ETIMEDOUT => {
                broker.spread_config(
                    old,
                    Box::new(|broker, _, cx| then(broker, Err(unchanged(refusal)), cx)),
                    cx,
                );
            }
            spread => {
                let finish = |broker: &mut Broker, result: Result<(), Error>, cx: &mut Cx| {
                    let result = result
                        .and(spread)
                        .map_err(|error| error.context("the configuration was changed, but"));
                    then(broker, result, cx);
                };
                broker.reload_each(to_reload, Box::new(finish), cx);
            }
        };
        self.spread_config(config, Box::new(after_spreading), cx);
    }

    /// Step 2, on any rank. `ETIMEDOUT` says that a broker below is silent, and any other error is a refusal.
    fn spread_config(&mut self, config: Arc<Config>, then: OnResult, cx: &mut Cx) {
        let (programs, request) = (self.program_modules(), ProgramConfig(config.to_json()));
        call_each(programs, request, PROGRAM_TIMEOUT, cx, move |broker, answers, cx| {
            for ((_, name), answer) in answers {
                match answer {
                    Err(error) if error.errno == Errno::ETIMEDOUT => {
                        cx.log(
                            Level::Warning,
                            format_args!("module {name} did not answer the new configuration"),
                        );
                    }
                    Err(error) if error.errno != Errno::ENOSYS => {
                        return then(broker, Err(error.context(format_args!("module {name}"))), cx);
                    }
                    _ => {}
                }
            }
            match broker.use_config(config, cx) {
                Ok(()) => broker.send_config_down(then, cx),
                Err(error) => then(broker, Err(error), cx),
            }
        });
    }

    fn send_config_down(&mut self, then: OnResult, cx: &mut Cx) {
        let children = self
            .overlay
            .joined_children()
            .map(|child| (child, "config".to_owned()))
            .collect();
        call_each(
            children,
            ConfigUpdate(self.config.to_json()),
            CALL_TIMEOUT,
            cx,
            |broker, answers, cx| {
                let mut result = Ok(());
                for ((child, _), answer) in answers {
                    // A broker that is lost gets the configuration when it joins again.
                    let Some(error) = answer.err().filter(|error| error.errno != Errno::EHOSTUNREACH) else {
                        continue;
                    };
                    let is_refusal = error.errno != Errno::ETIMEDOUT;
                    result = Err(error.context(broker.place.describe(&[child].into_iter().collect())));
                    if is_refusal {
                        break;
                    }
                }
                then(broker, result, cx);
            },
        );
    }

    /// Checks a reload that was requested on a rank other than 0. It fails if that rank's files were edited and those of
    /// rank 0 were not, since such an edit has no effect. Differences that were there at the start are no error.
    fn check_own_files(&mut self, own: Option<Config>) -> Result<(), Error> {
        let Some(own) = own else { return Ok(()) };
        let mut keys = self.config_source.last_read.changed_keys(&own);
        keys.retain(|key| own.get(key) != self.config.get(key));
        if keys.is_empty() {
            self.config_source.last_read = own;
            return Ok(());
        }
        let (keys, head) = (
            keys.join(", "),
            self.place.describe(&[Rank::LEADER].into_iter().collect()),
        );
        Err(Error::invalid(format_args!(
            "{keys}: this node's change has no effect: every broker uses the files of {head}, so make it there too"
        )))
    }
}
