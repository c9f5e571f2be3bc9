// SPDX-License-Identifier: MPL-2.0
//! The name service behind `MPI_Publish_name` and `MPI_Lookup_name`. One table serves a whole program.

use std::collections::BTreeMap;

use crate::{Code, PmiLimits};

/// Bounds the memory that a program can take.
const MAX_NAMES: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NameRequest {
    Publish { service: String, port: String },
    Unpublish { service: String },
    Lookup { service: String },
}

/// The port that the service has, or had until it was unpublished.
pub type NameResult = Result<String, Code>;

/// The published names, each with its port.
#[derive(Debug, Default)]
pub struct Names(pub BTreeMap<String, String>);

impl Names {
    pub fn apply(&mut self, request: NameRequest) -> NameResult {
        match request {
            NameRequest::Publish { service, port } => self.publish(service, port),
            NameRequest::Unpublish { service } => self.0.remove(&service).ok_or(Code::FAIL),
            NameRequest::Lookup { service } => self.0.get(&service).cloned().ok_or(Code::FAIL),
        }
    }

    fn publish(&mut self, service: String, port: String) -> NameResult {
        if service.len().max(port.len()) >= PmiLimits::SERVED.value {
            Err(Code::INVALID_ARG)
        } else if self.0.contains_key(&service) {
            Err(Code::FAIL)
        } else if self.0.len() >= MAX_NAMES {
            Err(Code::NO_MEMORY)
        } else {
            self.0.insert(service, port.clone());
            Ok(port)
        }
    }
}
