// SPDX-License-Identifier: MPL-2.0
//! The memory that a bad payload takes. This has a process of its own, so that no other test adds to the peak.

use std::collections::BTreeMap;

use ferroflux_format::json;
use serde::de::IgnoredAny;

fn peak_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

#[test]
fn finding_the_fault_of_a_payload_takes_less_memory_than_the_payload() {
    let payload = format!(r#"{{"large": [{}0], "bad": 1}}"#, "0,".repeat(1 << 20));
    let before = peak_bytes();
    let error = json::parse_payload::<BTreeMap<String, Vec<IgnoredAny>>>(payload.as_bytes()).unwrap_err();
    assert_eq!(error.path, "bad");
    assert!(peak_bytes().saturating_sub(before) < payload.len());
}
