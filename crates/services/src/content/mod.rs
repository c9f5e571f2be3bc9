// SPDX-License-Identifier: MPL-2.0
//! The `content` service (RFC 10): a cache of blobs on every rank.
//!
//! A load that misses goes to the parent, and on rank 0 to the store. A store is written through, so no entry is ever
//! dirty. Only the owner may use it.

mod cache;

use std::collections::BTreeMap;

use ferroflux_format::Rank;
use ferroflux_service::{Access, Caller, Context, Dispatch, Hosted, Methods, ModuleSpec, PhaseStatus, Ranks, Service};
use ferroflux_wire::proto::broker::{AttrGet, AttrSet};
use ferroflux_wire::proto::content::{
    Blobref, Checkpoint, Checkpoints, DropCache, Flush, GetCheckpoints, Load, PutCheckpoint, Store,
};
use ferroflux_wire::proto::kvs::{Apply, GetRoot, Op, PRIMARY};
use ferroflux_wire::proto::module::Ping;
use ferroflux_wire::{Empty, Errno, Error, Json, Raw, Target};
use serde_json::json;

use self::cache::Cache;
use crate::kvs::HASH_ATTRIBUTE;

type Cx = Context<ContentService>;

pub const MODULE: ModuleSpec = ModuleSpec {
    ranks: Ranks::All,
    ..ModuleSpec::new("content", |setup| Ok(Hosted::boxed(ContentService::new(setup.rank))))
};

struct ContentService {
    rank: Rank,
    cache: Cache,
    /// The callers that wait for each blob that has been requested from upstream.
    loading: BTreeMap<Blobref, Vec<Caller<Load>>>,
    /// How many stores are on their way upstream.
    storing: usize,
    flushing: Vec<Caller<Flush>>,
}

impl ContentService {
    fn new(rank: Rank) -> ContentService {
        ContentService {
            rank,
            cache: Cache::default(),
            loading: BTreeMap::new(),
            storing: 0,
            flushing: Vec::new(),
        }
    }

    fn upstream<'a>(&self, cx: &'a mut Cx) -> Dispatch<'a, ContentService> {
        if self.rank == Rank::LEADER {
            cx.to(Target::Any).service("content-backing")
        } else {
            cx.to(Target::Upstream(self.rank))
        }
    }

    fn load(&mut self, Load(blobref): Load, caller: &Caller<Load>, cx: &mut Cx) -> Result<(), Error> {
        if let Some(bytes) = self.cache.get(blobref) {
            cx.reply(caller, Raw(bytes));
            return Ok(());
        }
        if !self.loading.contains_key(&blobref) {
            self.upstream(cx).call(Load(blobref), move |content, loaded, cx| {
                if let Ok(Raw(bytes)) = &loaded {
                    content.cache.insert(blobref, bytes);
                }
                for caller in content.loading.remove(&blobref).unwrap_or_default() {
                    cx.respond(&caller, loaded.clone());
                }
            });
        }
        self.loading.entry(blobref).or_default().push(caller.clone());
        Ok(())
    }

    fn store(&mut self, request: Store, caller: &Caller<Store>, cx: &mut Cx) -> Result<(), Error> {
        let caller = caller.clone();
        self.storing += 1;
        self.upstream(cx).call(request, move |content, stored, cx| {
            content.storing -= 1;
            cx.respond(&caller, stored);
        });
        Ok(())
    }
}

impl Service for ContentService {
    fn methods(methods: &mut Methods<ContentService>) {
        methods.defer(Access::Owner, ContentService::load);
        methods.defer(Access::Owner, ContentService::store);
        methods.defer(Access::Owner, |content, Flush, caller, _| {
            content.flushing.push(caller.clone());
            Ok(())
        });
        methods.answer(Access::Owner, |content, DropCache, _, _| {
            content.cache = Cache::default();
            Ok(Empty)
        });
        methods.defer(Access::Owner, get_checkpoints);
        methods.defer(Access::Owner, put_checkpoint);
    }

    /// Only the store knows its hash, so each rank learns the attribute from its parent.
    fn start(&mut self, cx: &mut Cx) -> PhaseStatus {
        if self.rank == Rank::LEADER {
            return PhaseStatus::Done;
        }
        cx.to(Target::Upstream(self.rank)).call(
            AttrGet {
                name: HASH_ATTRIBUTE.into(),
            },
            |_, hash, cx| {
                if let Ok(hash) = hash {
                    cx.send(AttrSet {
                        name: HASH_ATTRIBUTE.into(),
                        value: hash.value,
                        force: false,
                    });
                }
                cx.done();
            },
        );
        PhaseStatus::Later
    }

    fn flush(&mut self, cx: &mut Cx) {
        if self.storing == 0 {
            for caller in self.flushing.drain(..) {
                cx.reply(&caller, Empty);
            }
        }
    }

    fn stats(&self) -> Json {
        json!({"count": self.cache.count(), "size": self.cache.size(), "dirty": self.storing})
    }
}

fn get_checkpoints(
    _: &mut ContentService,
    _: GetCheckpoints,
    caller: &Caller<GetCheckpoints>,
    cx: &mut Cx,
) -> Result<(), Error> {
    let caller = caller.clone();
    cx.call(
        GetRoot {
            namespace: PRIMARY.into(),
        },
        move |_, root, cx| {
            let timestamp = cx.wall_time();
            let latest = root.map(|root| Checkpoint {
                version: 1,
                rootref: root.rootref,
                sequence: root.rootseq,
                timestamp,
            });
            cx.respond(&caller, latest.map(|latest| Checkpoints { value: vec![latest] }));
        },
    );
    Ok(())
}

/// Replaces the root of the KVS, but only while no job manager is loaded, since one would not notice that its jobs changed.
fn put_checkpoint(
    _: &mut ContentService,
    request: PutCheckpoint,
    caller: &Caller<PutCheckpoint>,
    cx: &mut Cx,
) -> Result<(), Error> {
    let caller = caller.clone();
    cx.to(Rank::LEADER)
        .service("job-manager")
        .call(Ping::default(), move |_, answer, cx| {
            if !answer.is_err_and(|error| error.errno == Errno::ENOSYS) {
                return cx.reject(&caller, PutCheckpoint::refusal());
            }
            let ops = Op::set_root(PRIMARY, request.value.rootref).into();
            cx.call(Apply { ops }, move |_, applied, cx| {
                cx.respond(&caller, applied.map(|_| Empty))
            });
        });
    Ok(())
}
