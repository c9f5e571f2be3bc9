// SPDX-License-Identifier: MPL-2.0
//! The fields of a sweep and the tags of the job's shell. Neither parser is exported, so their source is included here.

#![allow(dead_code, reason = "only the commands and the shell use all of it")]

#[path = "../../crates/cli/src/submit/describe/template.rs"]
mod fields;
#[path = "../../crates/cli/src/submit/describe/inputs.rs"]
mod inputs;
#[path = "../../crates/shell/src/plan/template.rs"]
mod tags;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use ferroflux_format::{JobId, Rank};
use ferroflux_jobspec::ByteString;
use fields::{Fill, Template};
use inputs::{Definitions, InputList, InputRow, Inputs};
use tags::Tags;

use crate::{Target, texts};

pub const TEMPLATE: Target = Target {
    name: "template",
    run,
    seeds: || {
        texts(&[
            "{0./%}-{seq:03d}.{cc} ${HOME} {lbrace}",
            "{{id.dec}}/{{name}}.{{task.id}}{{node.resources}}",
        ])
    },
};

/// The text is a word of a command, and also the input that fills that word's fields.
fn run(text: &[u8]) -> bool {
    let tags = Tags {
        job: JobId(255),
        attempt: Default::default(),
        name: "{{id}}",
        node_count: 1,
        task_count: 1,
        node: 0,
        host: "n0",
        broker: Rank(0),
        children: &Default::default(),
        tmpdir: "/t".as_ref(),
        first_host: Some("n0"),
        port: Some(20000),
        task: (0, 0),
        task_cores: 1,
    };
    let list = InputList {
        inputs: vec![ByteString::from_bytes(text).into_string()],
        is_linked: false,
    };
    let inputs = Inputs::new(None, vec![list], Definitions::new()).expect("one input is a list");
    let row = inputs.rows().next().expect("one input makes a row");
    let expand = |word: &[u8]| {
        let word = Template::from(OsString::from(OsStr::from_bytes(word)));
        let filled = Fill::new(Some(&row), Some(7)).command(&[word]).ok()?;
        Some(tags.expand(filled[0].as_str()).into_owned())
    };
    assert_eq!(
        expand(b"{}").as_deref(),
        Some(text),
        "an input reaches the task as it is"
    );
    expand(text).is_some()
}
