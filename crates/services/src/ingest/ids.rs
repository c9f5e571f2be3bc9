// SPDX-License-Identifier: MPL-2.0
//! Starting a rank's generator of job ids (RFC 19).
//!
//! Its ids must be above every id that the instance has recorded, and should keep pace with those of the other ranks,
//! so that ids sort by time. Rank 0 asks the job manager, and the others ask rank 0 when they first need an id.

use ferroflux_format::jobid::Generator;
use ferroflux_format::{JobId, Rank};
use ferroflux_service::{Caller, Context};
use ferroflux_wire::proto::ingest::{Clock, GetClock};
use ferroflux_wire::proto::job_manager::GetInfo;
use ferroflux_wire::{Errno, Error};

use super::Ingest;

/// The state of a rank's generator.
pub enum IdSource {
    Unknown,
    Asked,
    Ready(Generator),
}

impl Ingest {
    /// Asks where ids begin, unless that has been done. If it fails, so do the waiting submissions.
    pub(super) fn start_ids(&mut self, cx: &mut Context<Self>) {
        if !matches!(self.ids, IdSource::Unknown) {
            return;
        }
        self.ids = IdSource::Asked;
        if self.rank == Rank::LEADER {
            cx.call(GetInfo, |ingest, info, cx| {
                ingest.begin_above(info.map(|info| info.max_jobid), cx)
            });
        } else {
            cx.to(Rank::LEADER).call(GetClock, |ingest, clock, cx| {
                ingest.begin_above(clock.map(|clock| Generator::first_id_at(clock.timestamp)), cx);
            });
        }
    }

    fn begin_above(&mut self, highest: Result<JobId, Error>, cx: &mut Context<Self>) {
        let too_high = || {
            Error::new(
                Errno::ERANGE,
                format_args!("submit to a rank below {}", Generator::LIMIT),
            )
        };
        match highest.and_then(|highest| Generator::new(self.rank.0, highest, cx.now()).ok_or_else(too_high)) {
            Ok(generator) => self.ids = IdSource::Ready(generator),
            Err(error) => {
                self.ids = IdSource::Unknown;
                let error = error.context("cannot make job ids");
                let admitted = self
                    .queue
                    .drain(..)
                    .map(|submission| submission.refuse(&error))
                    .collect();
                self.answer(admitted, |_| None, cx);
            }
        }
    }

    /// Answers with a time that no id has passed. Another rank's clock may have run ahead, so the job manager is asked.
    pub(super) fn get_clock(
        &mut self,
        _: GetClock,
        caller: &Caller<GetClock>,
        cx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let caller = caller.clone();
        cx.to(Rank::LEADER).call(GetInfo, move |ingest, info, cx| {
            let own = match &ingest.ids {
                IdSource::Ready(generator) => generator.millisecond(cx.now()),
                _ => 0,
            };
            let clock = info.map(|info| Clock {
                timestamp: own.max(Generator::millisecond_of(info.max_jobid)),
            });
            cx.respond(&caller, clock);
        });
        Ok(())
    }
}
