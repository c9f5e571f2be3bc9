// SPDX-License-Identifier: MPL-2.0
//! The `module` service (RFC 5).

use std::path::{Path, PathBuf};

use ferroflux_format::Rank;
use ferroflux_wire::proto::module::{
    Debug, DebugFlags, DebugOp, List, ListTopics, LoadModule, ModuleEntry, ModuleList, ModuleReport, ReloadModule,
    Remove, Topics,
};
use ferroflux_wire::{Empty, Errno, Error, Rpc};

use super::{ModuleId, ModuleSlot, OnResult, Runner, outside};
use crate::broker::{Broker, Cx};
use crate::{Access, Caller, Methods, ModuleSpec, Ranks};

/// The code that a load request names.
enum ModuleSource {
    BuiltIn(&'static ModuleSpec),
    Program(PathBuf),
}

/// A reload that has passed its checks.
struct PreparedReload {
    id: ModuleId,
    name: String,
    source: ModuleSource,
    request: LoadModule,
    /// The services whose requests are held until the module is back.
    services: Vec<String>,
}

pub(in crate::broker) fn methods(methods: &mut Methods<Broker>) {
    methods.defer(Access::Owner, |broker, request: LoadModule, caller, cx| {
        let (name, source) = broker.resolve(&request)?;
        broker.load(&name, source, request, respond_to(caller, &name), cx);
        Ok(())
    });
    methods.defer(Access::Owner, |broker, Remove { name, cancel }, caller, cx| {
        broker.require_steady()?;
        let id = broker.removable(&name)?.id;
        if cancel {
            broker.kill_process(id);
        }
        broker.unload(id, respond_to(caller, &name), cx);
        Ok(())
    });
    methods.defer(Access::Owner, |broker, ReloadModule(request), caller, cx| {
        let prepared = broker.prepare_reload(request)?;
        let respond = respond_to(caller, &prepared.name);
        broker.reload(prepared, respond, cx);
        Ok(())
    });
    methods.answer(Access::Owner, |broker, report: ModuleReport, caller, cx| {
        let (client, _) = broker.connection_of(caller)?;
        broker.on_report(client, report, cx).map(|()| Empty)
    });
    methods.answer(Access::Anyone, |broker, List, _, cx| {
        Ok(ModuleList {
            mods: broker.modules.slots.iter().map(|slot| broker.entry(slot, cx)).collect(),
        })
    });
    methods.answer(Access::Owner, |broker, ListTopics, _, _| {
        let names = |topics: &[(&str, Access)]| topics.iter().map(|(topic, _)| (*topic).to_owned()).collect();
        let loaded = broker
            .modules
            .slots
            .iter()
            .map(|slot| (slot.name.to_string(), names(&slot.topics)));
        Ok(Topics {
            modules: loaded
                .chain([("broker".into(), names(&broker.modules.own_topics))])
                .collect(),
        })
    });
    methods.answer(Access::Owner, |broker, Debug { name, op, flags }, _, _| {
        let own = &mut broker.named(&name)?.debug_flags;
        *own = match op {
            DebugOp::Setbit => *own | flags,
            DebugOp::Clrbit => *own & !flags,
            DebugOp::Set => flags,
            DebugOp::Clr => 0,
        };
        Ok(DebugFlags { flags: *own })
    });
}

/// Answers a request once the other modules have acted on the change too.
fn respond_to<R: Rpc<Reply = Empty>>(caller: &Caller<R>, name: &str) -> OnResult {
    let (caller, name) = (caller.clone(), name.to_owned());
    Box::new(move |broker, result, cx| match result {
        Ok(()) => broker.catch_up(
            Box::new(move |_, result, cx| cx.respond(&caller, result.map(|()| Empty))),
            cx,
        ),
        Err(error) => cx.reject(&caller, error.context(name)),
    })
}

impl Broker {
    fn named(&mut self, name: &str) -> Result<&mut ModuleSlot, Error> {
        let missing = || Error::not_found(format_args!("no module named {name} is loaded"));
        let slots = &mut self.modules.slots;
        let by_alias = || {
            slots
                .iter()
                .position(|slot| slot.spec().is_some_and(|spec| spec.aliases.contains(&name)))
        };
        let index = slots
            .iter()
            .position(|slot| *slot.name == *name)
            .or_else(by_alias)
            .ok_or_else(missing)?;
        Ok(&mut slots[index])
    }

    fn removable(&mut self, name: &str) -> Result<&mut ModuleSlot, Error> {
        match self.named(name)? {
            slot if slot.spec().is_some_and(|spec| spec.permanent) => Err(Error::new(
                Errno::EBUSY,
                format_args!("{name} stays loaded as long as its broker runs"),
            )),
            slot => Ok(slot),
        }
    }

    /// The name that a module will have, and where it comes from.
    fn resolve(&self, request: &LoadModule) -> Result<(String, ModuleSource), Error> {
        let LoadModule { path, name, args, exec } = request;
        let is_alias = |spec: &ModuleSpec| spec.aliases.contains(&path.as_str()) && outside::find(path).is_none();
        let Some(spec) = self.specs.iter().find(|spec| spec.name == path || is_alias(spec)) else {
            let program = outside::find(path).ok_or_else(|| self.no_such_module(path))?;
            let stem = || {
                Path::new(path)
                    .file_stem()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into_owned()
            };
            let name = name.clone().unwrap_or_else(stem);
            if name.is_empty() || name.contains(['.', ' ']) {
                return Err(Error::invalid(format_args!(
                    "{name:?} cannot name a module: expected one word, no dot"
                )));
            }
            return Ok((name, ModuleSource::Program(program)));
        };
        let unknown = args
            .iter()
            .find(|argument| !spec.arguments.contains(&argument.as_str()));
        let fault = if unknown.is_some() && spec.arguments.is_empty() {
            "takes no arguments: its settings are in the configuration"
        } else if let Some(unknown) = unknown {
            &format!("has no argument {unknown:?}: it takes {}", spec.arguments.join(" and "))
        } else if *exec || name.as_ref().is_some_and(|name| name != path) {
            "runs in the broker, under its own name"
        } else if spec.ranks == Ranks::Leader && self.rank != Rank::LEADER {
            "runs only on rank 0"
        } else {
            return Ok((spec.name.to_owned(), ModuleSource::BuiltIn(spec)));
        };
        Err(Error::invalid(format_args!("the built-in module {path} {fault}")))
    }

    fn no_such_module(&self, name: &str) -> Error {
        let names = self.specs.iter().map(|spec| spec.name).collect::<Vec<_>>().join(", ");
        Error::not_found(format_args!(
            "no module is named {name}: expected the path of a program, or one of {names}"
        ))
    }

    fn load(&mut self, name: &str, source: ModuleSource, request: LoadModule, then: OnResult, cx: &mut Cx) {
        if let Err(error) = self.require_steady() {
            return then(self, Err(error), cx);
        }
        if self.modules.slots.iter().any(|slot| *slot.name == *name) {
            return then(self, Err(Error::new(Errno::EEXIST, "it is loaded already")), cx);
        }
        match source {
            ModuleSource::BuiltIn(spec) => self.load_with_arguments(spec, request.args, then, cx),
            ModuleSource::Program(path) => self.load_program(name, &path, request, then, cx),
        }
    }

    /// Reloads built-in modules one after another, each with the arguments that it has, and lets the others catch up.
    pub(in crate::broker) fn reload_each(&mut self, mut names: Vec<String>, then: OnResult, cx: &mut Cx) {
        let Some(name) = names.pop() else {
            return self.catch_up(then, cx);
        };
        let args = self.named(&name).map(|slot| slot.arguments.clone()).unwrap_or_default();
        let prepared = self.prepare_reload(LoadModule {
            path: name.clone(),
            name: None,
            args,
            exec: false,
        });
        let next = move |broker: &mut Broker, result: Result<(), Error>, cx: &mut Cx| match result {
            Ok(()) => broker.reload_each(names, then, cx),
            Err(error) => then(broker, Err(error.context(format_args!("module {name}"))), cx),
        };
        match prepared {
            Ok(prepared) => self.reload(prepared, Box::new(next), cx),
            Err(error) => next(self, Err(error), cx),
        }
    }

    /// Checks that a module can be reloaded. From then on its requests wait, so callers notice nothing of the reload.
    fn prepare_reload(&mut self, mut request: LoadModule) -> Result<PreparedReload, Error> {
        self.require_steady()?;
        if let Ok(ModuleSlot {
            runner: Runner::Process(process),
            ..
        }) = self.named(&request.path)
        {
            let args = if request.args.is_empty() {
                process.request.args.clone()
            } else {
                request.args
            };
            request = LoadModule {
                name: Some(request.path),
                args,
                ..process.request.clone()
            };
        }
        let (name, source) = self.resolve(&request)?;
        let (id, provider) = self.removable(&name).map(|slot| (slot.id, slot.provider()))?;
        let services = self.routes.services_of(provider);
        if services.is_empty() || !self.routes.hold(&services) {
            return Err(Error::new(
                Errno::EBUSY,
                format_args!("{name} is being loaded or removed"),
            ));
        }
        Ok(PreparedReload {
            id,
            name,
            source,
            request,
            services,
        })
    }

    fn reload(&mut self, prepared: PreparedReload, then: OnResult, cx: &mut Cx) {
        let PreparedReload {
            id,
            name,
            source,
            request,
            services,
        } = prepared;
        let finish: OnResult = Box::new(move |broker, result, cx| {
            broker.release(&services);
            then(broker, result, cx);
        });
        let load_again = move |broker: &mut Broker, result: Result<(), Error>, cx: &mut Cx| match result {
            Ok(()) => broker.load(&name, source, request, finish, cx),
            Err(error) => finish(broker, Err(error), cx),
        };
        self.unload(id, Box::new(load_again), cx);
    }

    fn entry(&self, slot: &ModuleSlot, cx: &Cx) -> ModuleEntry {
        let (path, connection) = match &slot.runner {
            Runner::Process(process) => (process.request.path.clone(), self.clients.get(process.client)),
            Runner::Loop(..) | Runner::Thread(..) => ("builtin".into(), None),
        };
        let mut services = self.routes.services_of(slot.provider());
        services.retain(|service| *service != *slot.name);
        ModuleEntry {
            name: slot.name.to_string(),
            path,
            idle: cx
                .now()
                .since(connection.map_or(slot.last_input, |connection| connection.last_heard))
                .as_secs(),
            status: slot.status,
            services,
            sendqueue: 0,
            recvqueue: connection.map_or(0, |connection| connection.open_requests()),
        }
    }
}
