// SPDX-License-Identifier: MPL-2.0
//! The small text formats.

use ferroflux_client::{Locator, Table, Uri};
use ferroflux_format::{Count, Hostlist, Idset, JobId, Taskmap, duration, size, text};
use ferroflux_jobspec::Dependency;

use crate::{Target, parse, texts};

pub const IDSET: Target = Target {
    name: "idset",
    run: idsets,
    seeds: || texts(&["0-3,7 [2,9-4294967295]", "5", "1-9 3-4"]),
};

/// One set, or two with a blank between them.
fn idsets(input: &[u8]) -> bool {
    let mut sets = input.splitn(2, |&byte| byte == b' ').map(parse::<Idset>);
    let (Some(one), other) = (sets.next().flatten(), sets.next().flatten().unwrap_or_default()) else {
        return false;
    };
    assert_eq!(one.to_string().parse().as_ref(), Ok(&one));
    assert_eq!(one.difference(&other).union(&one.intersection(&other)), one);
    assert_eq!(one.is_disjoint(&other), one.intersection(&other).is_empty());
    assert_eq!(one.last().and_then(|last| one.position(last)), one.len().checked_sub(1));
    true
}

pub const TABLE: Target = Target {
    name: "table",
    run: table,
    seeds: || {
        texts(&[
            "name,rate\n\"a, b\",1\n",
            "\u{feff}Name;Rate\r\na;1\r\n",
            "{\"name\":\"a\",\"rate\":0.10}\n",
        ])
    },
};

/// Every row has a cell in each column.
fn table(input: &[u8]) -> bool {
    let Ok(table) = Table::parse(input) else { return false };
    for row in 0..table.row_count() {
        for column in 0..table.names().len() {
            std::hint::black_box(table.cell(row, column));
        }
    }
    true
}

pub const HOSTLIST: Target = Target {
    name: "hostlist",
    run: hostlist,
    seeds: || texts(&["node[1-4,07],login", "a[0-1]b[08-10].x c", "n9,n10,n011", "[0-2]"]),
};

fn hostlist(input: &[u8]) -> bool {
    let parsed = str::from_utf8(input)
        .ok()
        .and_then(|text| Hostlist::parse_within(text, 1000).ok());
    let Some(hosts) = parsed else { return false };
    // Names that suffixes made longer than any host's are refused when they are written out.
    if hosts.len() <= 1000 && hosts.iter().all(|host| host.len() <= 255) {
        assert_eq!(hosts.to_string().parse().as_ref(), Ok(&hosts));
        assert!(
            hosts
                .iter()
                .take(20)
                .all(|host| hosts.position(&host).and_then(|at| hosts.get(at)) == Some(host))
        );
        assert_eq!(hosts.sorted().len(), hosts.len());
    }
    true
}

pub const TASKMAP: Target = Target {
    name: "taskmap",
    run: taskmap,
    seeds: || {
        texts(&[
            "[[0,4,2,1],[1,2,1,3]]",
            r#"{"version":1,"map":[[0,1,1,1]]}"#,
            "(vector,(0,2,2))",
            "0,2;1,3-4",
        ])
    },
};

fn taskmap(input: &[u8]) -> bool {
    let Some(map) = parse::<Taskmap>(input) else {
        return false;
    };
    assert_eq!(map.to_string().parse().as_ref(), Ok(&map));
    if map.task_count().max(map.node_count()) <= 1000 {
        assert_eq!(map.counts().iter().sum::<u32>(), map.task_count());
        let nodes = ferroflux_pmi::mapping::nodes(&map.to_pmi(), map.task_count()).unwrap_or_default();
        assert!((0..map.task_count()).all(|task| map.node_of(task) == Some(nodes[task as usize])));
    }
    true
}

pub const SCALAR: Target = Target {
    name: "scalar",
    run: scalar,
    seeds: || {
        texts(&[
            "2-16:2:*",
            "4,9",
            "3+",
            "1.5h",
            "inf",
            "4GiB",
            "ƒuZZybuNNy",
            "0017.e9fb.8df1.6c2e",
            "0x17e9",
            "afterok:ƒ2?a=b",
        ])
    },
};

/// Counts, durations, sizes, job ids and dependencies, as a user's file has them.
fn scalar(input: &[u8]) -> bool {
    let Ok(word) = text::decode(input) else { return false };
    assert!(!text::escape(&word).contains(text::is_unsafe));
    let count = word.parse::<Count>();
    if let Ok(count) = &count {
        let again = count.to_string().parse::<Count>().unwrap();
        assert!(count.accepts(count.min()) && (again.min(), again.max()) == (count.min(), count.max()));
    }
    let id = word.parse::<JobId>();
    if let Ok(id) = &id {
        assert_eq!(id.to_string().parse::<JobId>().ok(), Some(*id));
    }
    let (seconds, bytes) = (
        duration::parse(&word).map(duration::format),
        size::parse(&word).map(size::format),
    );
    [
        count.is_ok(),
        id.is_ok(),
        seconds.is_ok(),
        bytes.is_ok(),
        word.parse::<Dependency>().is_ok(),
    ]
    .contains(&true)
}

pub const ADDRESS: Target = Target {
    name: "address",
    run: address,
    seeds: || {
        texts(&[
            "local:///tmp/local-0",
            "ssh://me@n1:22/tmp/local-0",
            "jobid:/ƒ2/../7?local&wait",
            "slurm:1_2",
        ])
    },
};

/// Parses an argument of `flux uri`. Nothing is resolved or opened.
fn address(input: &[u8]) -> bool {
    if let Some(uri) = parse::<Uri>(input) {
        assert!(!uri.to_string().contains(text::is_unsafe));
        assert_eq!(uri.to_string().parse().ok(), Some(uri));
    }
    parse::<Locator>(input).is_some()
}
