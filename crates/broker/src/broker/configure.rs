// SPDX-License-Identifier: MPL-2.0
//! The `config` service. A new configuration is checked on rank 0, and then passed down the tree.

use std::sync::Arc;

use ferroflux_wire::proto::broker::{ConfigGet, ConfigLoad, ConfigReload};
use ferroflux_wire::proto::overlay::ConfigUpdate;
use ferroflux_wire::{Empty, Error, Rpc};

use super::{Broker, Cx};
use crate::settings::{self, Timing};
use crate::{Access, Caller, Config, Methods};

pub(super) fn methods(methods: &mut Methods<Broker>) {
    methods.answer(Access::Anyone, |broker, ConfigGet, _, _| Ok(broker.config.to_json()));
    methods.defer(Access::Owner, |broker, ConfigLoad(table), caller, cx| {
        broker.require_leader("the configuration is changed")?;
        broker.replace_config(Config::from_json(table)?, caller, cx)
    });
    methods.defer(Access::Owner, |broker, ConfigReload, caller, cx| {
        broker.require_leader("the configuration is changed")?;
        match broker.config_source.reread()? {
            Some(config) => broker.replace_config(config, caller, cx)?,
            None => cx.reply(caller, Empty),
        }
        Ok(())
    });
    methods.defer(Access::Owner, |broker, ConfigUpdate(table), caller, cx| {
        broker.replace_config(Config::from_json(table)?, caller, cx)
    });
}

impl Broker {
    /// Takes a configuration if it passes every check.
    pub(super) fn adopt_config(&mut self, config: Config, cx: &mut Cx) -> Result<(), Error> {
        settings::check(&config, &self.attributes, self.specs)?;
        self.overlay.timing = Timing::new(&config, &self.attributes)?;
        self.config = Arc::new(config);
        self.adopt_access(cx);
        self.reconfigure_modules(cx);
        Ok(())
    }

    /// The caller is answered once every broker below has the configuration or is lost.
    fn replace_config<R: Rpc<Reply = Empty>>(
        &mut self,
        config: Config,
        caller: &Caller<R>,
        cx: &mut Cx,
    ) -> Result<(), Error> {
        if config != *self.config {
            self.adopt_config(config, cx)?;
        }
        let caller = caller.clone();
        let all_answered = super::when_all(move |_, cx| cx.reply(&caller, Empty));
        for child in self.overlay.joined_children() {
            let all_answered = all_answered.clone();
            cx.to(child).call(ConfigUpdate(self.config.to_json()), |broker, _, cx| all_answered.arrive(broker, cx));
        }
        all_answered.arrive(self, cx);
        Ok(())
    }
}
