// SPDX-License-Identifier: MPL-2.0
//! A module from outside: it hands out numbers, from the one that it is given.
//!
//! ```text
//! cargo build --example counter
//! flux module load target/debug/examples/counter 100
//! flux module stats counter
//! ```

use ferroflux_client::{Error, Module};
use serde_json::json;

fn main() -> Result<(), Error> {
    let mut module = Module::connect()?;
    let first = module.welcome.args.first().map_or(Ok(0), |text| text.parse::<u64>());
    let mut next = first.map_err(|error| Error::invalid(format_args!("the first number: {error}")))?;
    module.started()?;
    while let Some(request) = module.next_request()? {
        match request.method() {
            "take" => {
                module.client.respond(&request, Ok(json!({"number": next})))?;
                next += 1;
            }
            "stats-get" => module.client.respond(&request, Ok(json!({"next": next})))?,
            _ => module.answer_otherwise(&request)?,
        }
    }
    Ok(())
}
