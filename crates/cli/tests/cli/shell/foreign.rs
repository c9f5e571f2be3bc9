// SPDX-License-Identifier: MPL-2.0
//! The topics that only flux-core's programs call: its shell's barrier, and the terminal of its `flux job attach`.

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ferroflux_format::JobId;
use ferroflux_wire::Errno;
use ferroflux_wire::proto::exec::shell_service;
use serde_json::json;

use crate::harness::Instance;

fn running(instance: &Instance, arguments: &str) -> JobId {
    instance
        .run(&format!(
            "id=$(flux submit {arguments}); event -p exec $id shell.start; echo $id"
        ))
        .parse()
        .unwrap()
}

#[test]
fn the_barrier_opens_when_each_node_of_the_job_has_come() {
    let instance = Instance::start("-s2");
    let (id, mut flux) = (running(&instance, "-N2 sleep inf"), instance.client());
    let (topic, from) = ("job-exec.shell-barrier", |rank: u32| json!({"id": id, "rank": rank}));
    for _ in 0..2 {
        let first = flux.stream_json(topic, from(0)).unwrap();
        for twice_or_stranger in [0, 2] {
            assert_eq!(
                flux.call_json(topic, from(twice_or_stranger)).unwrap_err().errno,
                Errno::EINVAL
            );
        }
        assert!(!flux.has_buffered());
        flux.call_json(topic, from(1)).unwrap();
        flux.wait(&first).unwrap();
    }
}

#[test]
fn a_terminal_takes_keys_and_a_size_and_ends_with_the_status() {
    let instance = Instance::start("");
    let id = running(
        &instance,
        "-o pty.interactive sh -c 'read word; echo $word $(stty size); exit 3'",
    );
    let (topic, mut flux) = (format!("{}.terminal", shell_service(id)), instance.client());
    let attach = json!({"type": "attach", "winsize": {"rows": 23, "cols": 91}});
    assert_eq!(flux.call_json(&topic, attach.clone()).unwrap_err().errno, Errno::EPROTO);
    // The second viewer comes after the end, and sees the same.
    for keys in ["typed\n", ""] {
        let screen = flux.stream_json(&topic, attach.clone()).unwrap();
        assert_eq!(flux.next(&screen).unwrap().unwrap()["type"], "attach");
        flux.call_json(&topic, json!({"type": "data", "data": keys})).unwrap();
        let mut responses: Vec<_> = flux.responses(screen).map(Result::unwrap).collect();
        assert_eq!(responses.pop().unwrap()["status"], 3 << 8);
        let shown = responses
            .iter()
            .flat_map(|response| BASE64.decode(response["data"].as_str().unwrap()).unwrap());
        assert_eq!(String::from_utf8(shown.collect()).unwrap(), "typed\r\ntyped 23 91\r\n");
    }
}
