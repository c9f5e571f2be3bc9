// SPDX-License-Identifier: MPL-2.0
//! The connection to the instance that this one is a job of. That instance may be restarted while this one runs on,
//! and the requests for it wait meanwhile.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferroflux_client::Uri;
use ferroflux_wire::Error;
use ferroflux_wire::proto::broker::ENCLOSING_SERVICE;

use super::{Broker, Cx, clients};
use crate::directories;

const REDIAL_DELAY: Duration = Duration::from_millis(250);

impl Broker {
    /// Connects for the first time. An instance that is down is waited for only if its jobs outlive it.
    pub(super) fn reach_enclosing(&mut self, path: &Path) -> Result<(), Error> {
        let job_directory = env::var_os("FLUX_JOB_TMPDIR").map(PathBuf::from);
        match clients::connect(path, None).and_then(|socket| self.add_enclosing(socket)) {
            Err(_)
                if job_directory
                    .as_deref()
                    .and_then(Path::parent)
                    .is_some_and(directories::is_kept) =>
            {
                Ok(())
            }
            result => result.map_err(|error| error.context("cannot reach the enclosing instance")),
        }
    }

    /// Holds the requests for the enclosing instance until it is connected, if it is not.
    pub(super) fn await_enclosing(&mut self, cx: &mut Cx) {
        let uri = self
            .attributes
            .get("parent-uri")
            .and_then(|uri| uri.parse::<Uri>().ok());
        if let Some(uri) = uri.filter(|_| self.routes.provider(ENCLOSING_SERVICE).is_none()) {
            self.routes.hold(&[ENCLOSING_SERVICE.to_owned()]);
            redial(uri.path().into(), cx);
        }
    }
}

fn redial(path: PathBuf, cx: &mut Cx) {
    cx.after(REDIAL_DELAY, |broker, cx| {
        match clients::connect(&path, Some(REDIAL_DELAY)).and_then(|socket| broker.add_enclosing(socket)) {
            Ok(()) => broker.release(&[ENCLOSING_SERVICE.to_owned()]),
            Err(_) => redial(path, cx),
        }
    });
}
