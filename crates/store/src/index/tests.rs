// SPDX-License-Identifier: MPL-2.0
//! The index on disk, against the one in memory and through the life of its file.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn job(id: u64, ended: u64, user: u32, result: JobResult) -> JobInfo {
    let t_inactive = Some(Timestamp::from_secs(ended));
    JobInfo {
        id: JobId(id),
        userid: UserId(user),
        t_inactive,
        result: Some(result),
        ..JobInfo::default()
    }
}

fn surveyed(index: &mut dyn JobIndex) -> Result<Vec<(JobId, JobResult)>, IndexError> {
    let mut jobs = Vec::new();
    index.for_each_result(&mut |id, _, result| jobs.push((id, result)))?;
    jobs.sort();
    Ok(jobs)
}

fn ids() -> impl Strategy<Value = u64> {
    prop_oneof![0..20u64, u64::MAX - 3..u64::MAX]
}

prop_compose! {
    fn jobs()(id in ids(), ended in 1..6u64, user in 0..2u32, result in 0..4usize) -> JobInfo {
        job(id, ended, user, JobResult::ALL[result])
    }
}

prop_compose! {
    fn queries()(
        ended in 0..8u64, id in ids(), since in 0..3u64, user in proptest::option::of(0..2u32),
        results in 1..16u32, limit in 1..20usize,
    ) -> IndexQuery {
        let before = IndexPosition { ended: Timestamp::from_secs(ended), id: JobId(id) };
        let before = if ended == 7 { IndexPosition::END } else { before };
        IndexQuery { before, since: Timestamp::from_secs(since), userid: user.map(UserId), results: ResultSet(results), limit }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(43), ..Default::default() })]

    #[test]
    fn both_kinds_give_the_same_answers(
        jobs in prop::collection::vec(jobs(), 0..40),
        removed in prop::collection::vec(ids().prop_map(JobId), 0..5),
        queries in prop::collection::vec(queries(), 8),
    ) {
        let directory = tempfile::tempdir()?;
        let open = || SqliteIndex::new(directory.path().join("index"), false);
        let mut memory = MemoryIndex::default();
        for index in [&mut memory as &mut dyn JobIndex, &mut open()] {
            index.insert(&mut jobs.iter())?;
            index.remove(&removed)?;
        }
        let mut reopened = open();
        prop_assert_eq!(surveyed(&mut reopened)?, surveyed(&mut memory)?);
        for query in &queries {
            prop_assert_eq!(reopened.latest(query)?, memory.latest(query)?);
            prop_assert_eq!(reopened.get(query.before.id)?, memory.get(query.before.id)?);
        }
    }
}

#[test]
fn the_file_is_made_by_the_first_job_and_shrinks_when_jobs_go() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("index");
    let open = || SqliteIndex::new(path.clone(), true);
    assert_eq!(open().get(JobId(1)).unwrap(), None);
    assert!(!path.exists());

    let jobs: Vec<_> = (0..5000).map(|id| job(id, id, 0, JobResult::Completed)).collect();
    open().insert(&mut jobs.iter()).unwrap();
    let full = fs::metadata(&path).unwrap().len();
    open().remove(&(0..4900).map(JobId).collect::<Vec<_>>()).unwrap();
    assert!(fs::metadata(&path).unwrap().len() < full / 5);
}

#[test]
fn a_damaged_file_says_so_and_can_be_cleared() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("index");
    fs::write(&path, [b'x'; 8192]).unwrap();
    let mut index = SqliteIndex::new(path, true);
    assert!(matches!(surveyed(&mut index), Err(IndexError::Damaged(_))));
    index.clear().unwrap();
    index.insert(&mut [job(1, 1, 0, JobResult::Timeout)].iter()).unwrap();
    assert_eq!(surveyed(&mut index).unwrap(), [(JobId(1), JobResult::Timeout)]);
}

#[test]
fn the_file_is_for_its_owner_alone() {
    use std::os::unix::fs::PermissionsExt;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("index");
    fs::write(&path, "").unwrap();
    SqliteIndex::new(path.clone(), false).get(JobId(1)).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
