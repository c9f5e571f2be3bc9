// SPDX-License-Identifier: MPL-2.0
//! The side of a program that a broker has loaded as a module (RFC 5).

use std::env;

use ferroflux_wire::proto::module::{ModuleReport, ModuleStatus, Ping, Pong, Welcome};
use ferroflux_wire::{Empty, Errno, Error, Json, Message};

use crate::Client;

/// A program that `flux module load` has started. It serves the topics that begin with its name.
pub struct Module {
    /// Its connection to the broker.
    pub client: Client,
    /// Its name and arguments, and the broker's attributes and configuration.
    pub welcome: Welcome,
}

impl Module {
    /// Takes the connection that the broker has passed in `FLUX_MODULE_URI`.
    pub fn connect() -> Result<Module, Error> {
        let descriptor = env::var("FLUX_MODULE_URI")
            .ok()
            .and_then(|uri| uri.strip_prefix("fd://")?.parse().ok());
        let descriptor =
            descriptor.ok_or_else(|| Error::invalid("this is a module: start it with `flux module load`"))?;
        let mut client = Client::over(ferroflux_sys::inherited::claim(descriptor)?.into(), None);
        let welcome = client
            .recv_matching(|message| message.topic == "welcome")?
            .into_result()?;
        Ok(Module { client, welcome })
    }

    /// Tells the broker that the module has started, which ends `flux module load`.
    pub fn started(&mut self) -> Result<(), Error> {
        self.client
            .call(&ModuleReport {
                status: ModuleStatus::Running,
                errnum: 0,
            })
            .map(drop)
    }

    /// Waits for the next request; `None` once the module is asked to stop. Pass the requests that the module does
    /// not know to [`Module::answer_otherwise`].
    pub fn next_request(&mut self) -> Result<Option<Message>, Error> {
        let request = self.client.next_request()?;
        Ok((request.topic != format!("{}.shutdown", self.welcome.name)).then_some(request))
    }

    /// Answers the methods that every module has, and refuses any other.
    pub fn answer_otherwise(&mut self, request: &Message) -> Result<(), Error> {
        match request.method() {
            "ping" => {
                let rank = self
                    .welcome
                    .attrs
                    .get("rank")
                    .and_then(|rank| rank.parse().ok())
                    .unwrap_or_default();
                let sender = ferroflux_wire::Sender(request.route.clone());
                let pong = request
                    .clone()
                    .into_result()
                    .map(|ping: Ping| Pong::new(ping, &sender, request.cred, rank));
                self.client.respond(request, pong)
            }
            "stats-get" => self.client.respond(request, Ok(Json::Object(Default::default()))),
            "config-reload" => {
                self.welcome.conf = request.clone().into_result()?;
                self.client.respond(request, Ok(Empty))
            }
            "stats-clear" | "disconnect" => self.client.respond(request, Ok(Empty)),
            _ => {
                let error = Error::new(Errno::ENOSYS, format_args!("there is no method {}", request.topic));
                self.client.respond(request, Err::<Empty, _>(error))
            }
        }
    }
}
