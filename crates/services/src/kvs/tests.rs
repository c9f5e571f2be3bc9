// SPDX-License-Identifier: MPL-2.0
//! The KVS service alone, on a disk in memory.

use std::sync::Arc;

use ferroflux_format::UserId;
use ferroflux_service::testkit::{OWNER, Rig};
use ferroflux_store::StoreOptions;
use ferroflux_store::disk::MemoryDisk;
use ferroflux_wire::proto::broker::AttrSet;
use ferroflux_wire::proto::kvs::{Apply, Key, Op};
use ferroflux_wire::{Errno, Rpc};

use super::*;

const GUEST: UserId = UserId(2000);

fn start(config: &str) -> Rig<Kvs> {
    let writer = Writer::open(Arc::new(MemoryDisk::default()), StoreOptions::default()).unwrap();
    let life = life::StoreLifecycle::new(&writer, Default::default(), OWNER, "/nonexistent".into());
    let mut kvs = Kvs::new(writer, life);
    kvs.output_quota.configure(&Config::from_text(config).unwrap());
    let mut rig = Rig::started(kvs);
    rig.ignore(AttrSet::TOPIC);
    rig
}

/// Runs one attempt of the guest's job, which writes this many KiB of output.
fn run_attempt(rig: &mut Rig<Kvs>, kibibytes: usize) -> Result<(), Errno> {
    rig.call(Apply {
        ops: vec![Op::CreateNamespace("job-1".into(), GUEST)],
    })
    .unwrap();
    let written = rig.call(Apply {
        ops: vec![Op::append(Key::new("job-1", "output"), vec![0; kibibytes << 10])],
    });
    rig.call(Apply {
        ops: vec![Op::Freeze("job-1".into(), "job.1.guest".into())],
    })
    .unwrap();
    written.map(drop).map_err(|error| error.errno)
}

#[test]
fn a_purge_refunds_the_output_of_every_attempt() {
    let mut rig = start("[access]\nallow-guest-user = true\nlimits.stored-output = '100K'");
    assert_eq!(
        [40, 40, 40].map(|size| run_attempt(&mut rig, size)),
        [Ok(()), Ok(()), Err(Errno::EDQUOT)]
    );
    rig.call(Apply {
        ops: vec![Op::Prune("job.1".into())],
    })
    .unwrap();
    assert_eq!(run_attempt(&mut rig, 90), Ok(()));
}
