// SPDX-License-Identifier: MPL-2.0
//! The `kvs`, `kvs-watch` and `content-backing` services (RFC 9, 10 and 11): the store, as messages.
//!
//! The module runs on rank 0, and requests from other ranks are routed up to it. So every rank sees a commit from the
//! moment that it is answered, and no rank is told of commits that it does not ask about.
//!
//! Reads are answered in the broker's loop, from a view of the durable state. Everything else waits its turn for the
//! store's one writer; see [`rounds`].

mod admin;
mod classic;
mod dumps;
mod guests;
mod interest;
mod life;
mod maintenance;
mod output_quota;
mod plain;
mod rounds;
#[cfg(test)]
mod tests;
mod waiting;
mod watch;

use ferroflux_service::{Config, Context, Methods, ModuleSpec, PhaseStatus, Service};
use ferroflux_store::{StoreTransaction, View, Writer};
use ferroflux_wire::{Error, Json, Sender};
use serde_json::json;

pub(crate) use self::life::HASH_ATTRIBUTE;
pub use self::life::build_on;

type Cx = Context<Kvs>;

pub const MODULE: ModuleSpec = ModuleSpec {
    permanent: true,
    tables: &["kvs"],
    attributes: &[HASH_ATTRIBUTE, life::DUMP_ATTRIBUTE, life::RESTORE_ATTRIBUTE],
    live_attributes: &[life::DUMP_ATTRIBUTE],
    check: |config| life::KvsSettings::read(config).map(drop),
    ..ModuleSpec::new("kvs", life::build)
};

struct Kvs {
    /// The committed, durable state.
    view: View,
    rounds: rounds::Rounds,
    waiting: waiting::WaitingRequests,
    admin: admin::Admin,
    maintenance: maintenance::Maintenance,
    life: life::StoreLifecycle,
    quotas: guests::WriteQuotas,
    output_quota: output_quota::OutputQuota,
}

impl Kvs {
    fn new(writer: Writer, life: life::StoreLifecycle) -> Kvs {
        Kvs {
            view: writer.view().clone(),
            output_quota: output_quota::OutputQuota::new(life.owner, writer.disk(), writer.view()),
            life,
            rounds: rounds::Rounds::new(writer),
            waiting: waiting::WaitingRequests::default(),
            admin: admin::Admin::default(),
            maintenance: maintenance::Maintenance::default(),
            quotas: guests::WriteQuotas::default(),
        }
    }

    /// Commits a transaction, unless it would take a guest past a quota. `then` gets the new version.
    fn commit_within_quotas(
        &mut self,
        mut transaction: StoreTransaction,
        then: impl FnOnce(&mut Kvs, Result<u64, Error>, &mut Cx) + Send + 'static,
    ) -> Result<(), Error> {
        self.quotas.charge(&transaction, &self.view)?;
        let charges = self.output_quota.charge(&mut transaction, &self.view)?;
        self.rounds.commit(transaction, move |kvs, version, cx| {
            if version.is_err() {
                kvs.output_quota.refund(charges);
            }
            then(kvs, version, cx);
        });
        Ok(())
    }
}

impl Service for Kvs {
    fn methods(methods: &mut Methods<Kvs>) {
        plain::methods(methods);
        classic::methods(methods);
        watch::methods(methods);
        admin::methods(methods);
        maintenance::methods(methods);
    }

    fn start(&mut self, cx: &mut Cx) -> PhaseStatus {
        self.announce(cx);
        self.schedule_audit(cx);
        PhaseStatus::Done
    }

    fn stop(&mut self, cx: &mut Cx) -> PhaseStatus {
        self.close(cx);
        PhaseStatus::Later
    }

    fn flush(&mut self, cx: &mut Cx) {
        self.run_rounds(cx);
    }

    fn disconnect(&mut self, sender: &Sender, _: &mut Cx) {
        self.waiting.remove_all_of(sender);
        self.release_all_of(sender);
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Cx) {
        self.quotas.configure(config);
        self.output_quota.configure(config);
        self.adopt(config, cx);
    }

    fn stats(&self) -> Json {
        let counts = &self.rounds.counts;
        json!({
            "namespaces": self.view.namespaces().len(),
            "watchers": self.waiting.count(),
            "commits": counts.commits,
            "failed-commits": counts.failures,
            "writes": counts.writes,
            "log-size": self.rounds.log_size,
        })
    }

    fn clear_stats(&mut self) {
        self.rounds.counts = rounds::CommitCounts::default();
    }
}
