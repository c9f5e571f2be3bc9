// SPDX-License-Identifier: MPL-2.0
//! Registers an instance that runs as a job with the enclosing one: its address, and the nodes that it cannot lose.

use ferroflux_format::{Idset, JobId};
use ferroflux_service::{Context, Hosted, Level, Methods, ModuleSpec, PhaseStatus, Service, Setup};
use ferroflux_wire::proto::exec::CriticalRanks;
use ferroflux_wire::proto::job_manager::Memo;
use ferroflux_wire::{Empty, Errno, Error};

/// The module.
pub const MODULE: ModuleSpec = ModuleSpec::new("nest", |setup| Ok(Hosted::boxed(Nest::new(setup)?)));

struct Nest {
    job: Option<JobId>,
    uri: String,
    critical_ranks: Idset,
}

impl Nest {
    fn new(setup: &Setup) -> Result<Nest, Error> {
        let attribute = |name| setup.attributes.get(name).map_or("", String::as_str);
        let socket = attribute("local-uri").trim_start_matches("local://");
        let host = ferroflux_sys::hostname();
        let critical_ranks = attribute("broker.critical-ranks").parse().map_err(Error::invalid)?;
        Ok(Nest {
            job: setup.enclosing_job,
            uri: format!("ssh://{host}{socket}"),
            critical_ranks,
        })
    }
}

impl Service for Nest {
    fn methods(_: &mut Methods<Self>) {}

    /// The instance starts even if the enclosing one refuses.
    fn start(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        let Some(id) = self.job else { return PhaseStatus::Done };
        self.register(id, cx);
        PhaseStatus::Later
    }
}

impl Nest {
    /// Sends both requests in turn, and starts over if the enclosing instance is restarted meanwhile.
    fn register(&self, id: JobId, cx: &mut Context<Self>) {
        let memo = Memo {
            id,
            volatile: false,
            memo: [("uri".into(), self.uri.clone().into())].into_iter().collect(),
        };
        cx.enclosing().call(
            CriticalRanks {
                id,
                ranks: self.critical_ranks.clone(),
            },
            move |nest, result, cx| {
                if !is_answer(
                    "cannot tell the enclosing instance which nodes are critical",
                    result,
                    cx,
                ) {
                    return nest.register(id, cx);
                }
                cx.enclosing().call(memo, move |nest, result, cx| {
                    if is_answer("cannot give the enclosing instance this one's address", result, cx) {
                        cx.done();
                    } else {
                        nest.register(id, cx);
                    }
                });
            },
        );
    }
}

/// Tells whether the enclosing instance has answered, and warns if it has refused.
fn is_answer(doing: &str, result: Result<Empty, Error>, cx: &mut Context<Nest>) -> bool {
    match result {
        Err(error) if error.errno == Errno::ECONNRESET => return false,
        Err(error) => cx.log(Level::Warning, error.context(doing)),
        Ok(Empty) => {}
    }
    true
}
