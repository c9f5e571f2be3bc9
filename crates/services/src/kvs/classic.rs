// SPDX-License-Identifier: MPL-2.0
//! flux-core's topics, whose payloads are tree objects and blobs. Most must wait for the writer to hash something.

use std::task::Poll;

use ferroflux_format::UserId;
use ferroflux_service::{Access, Caller, Methods};
use ferroflux_store::{Namespace, ObjectKind, ObjectQuery, StoreTransaction, TreeEntry, View, Writer};
use ferroflux_wire::proto::content::{BackingLoad, BackingStore, Blobref};
use ferroflux_wire::proto::kvs::{
    ClassicCommit, ClassicLookup, Committed, CreateNamespace, DropCache, Found, GetRoot, Key, ListNamespaces,
    LookupFlags, NamespaceInfo, Namespaces, Op, RemoveNamespace, Root, TreeObject, WaitVersion,
};
use ferroflux_wire::{Cred, Empty, Error, Raw, Rpc};

use super::plain::{self, VersionCaller, WaitingVersion};
use super::rounds::Rounds;
use super::waiting::{WaitingRequest, WakeCause};
use super::{Cx, Kvs, guests};

pub(super) fn methods(methods: &mut Methods<Kvs>) {
    methods.defer(Access::Anyone, commit);
    methods.defer(Access::Anyone, lookup);
    methods.defer(Access::Anyone, |kvs, GetRoot { namespace }, caller, _| {
        let (caller, owner) = (caller.clone(), kvs.life.owner);
        hash_root(
            &mut kvs.rounds,
            namespace.clone(),
            None,
            caller.cred(),
            move |root, cx| {
                let root = root.map(|(found, rootref)| Root {
                    info: info(&namespace, &found, owner),
                    rootref,
                    rootseq: found.version,
                });
                cx.respond(&caller, root);
            },
        );
        Ok(())
    });
    methods.defer(Access::Anyone, |kvs, WaitVersion { namespace, rootseq }, caller, cx| {
        let request = WaitingVersion {
            namespace,
            at_least: rootseq,
            caller: VersionCaller::Classic(caller.clone()),
        };
        kvs.serve(
            caller.key().clone(),
            WaitingRequest::Version(request),
            WakeCause::default(),
            cx,
        );
        Ok(())
    });
    methods.defer(Access::Owner, create_namespace);
    methods.defer(Access::Owner, |kvs, RemoveNamespace { namespace }, caller, _| {
        kvs.change(vec![Op::RemoveNamespace(namespace)], caller);
        Ok(())
    });
    methods.answer(Access::Owner, |kvs, ListNamespaces, _, _| {
        let all = kvs
            .view
            .namespaces()
            .map(|(name, namespace)| info(name, namespace, kvs.life.owner));
        Ok(Namespaces {
            namespaces: all.collect(),
        })
    });
    methods.answer(Access::Owner, |kvs, DropCache, _, _| {
        kvs.view.reader.drop_cache();
        Ok(Empty)
    });
    methods.defer(Access::Owner, |kvs, BackingLoad(blobref), caller, _| {
        kvs.answer_with(caller, move |writer| writer.load_blob(blobref).map_ok(Raw));
        Ok(())
    });
    methods.defer(Access::Owner, |kvs, BackingStore(bytes), caller, _| {
        kvs.answer_with(caller, move |writer| Poll::Ready(writer.store_blob(&bytes)));
        Ok(())
    });
}

impl Kvs {
    /// Answers a request with the result of a task.
    fn answer_with<R: Rpc>(
        &mut self,
        caller: &Caller<R>,
        work: impl FnMut(&mut Writer) -> Poll<Result<R::Reply, Error>> + Send + 'static,
    ) {
        let caller = caller.clone();
        self.rounds.task(work, move |_, result, cx| cx.respond(&caller, result));
    }

    /// Answers a request once a transaction is committed.
    fn change<R: Rpc<Reply = Empty>>(&mut self, ops: Vec<Op>, caller: &Caller<R>) {
        let (transaction, caller) = (StoreTransaction::new(ops, caller.cred()), caller.clone());
        self.rounds.commit(transaction, move |_, result, cx| {
            cx.respond(&caller, result.map(|_| Empty))
        });
    }
}

fn info(name: &str, namespace: &Namespace, instance_owner: UserId) -> NamespaceInfo {
    let owner = if namespace.owner == UserId::UNKNOWN {
        instance_owner
    } else {
        namespace.owner
    };
    NamespaceInfo {
        namespace: name.to_owned(),
        owner,
        flags: 0,
    }
}

pub(super) fn committed((namespace, rootref): (Namespace, Blobref)) -> Committed {
    Committed {
        rootref,
        rootseq: namespace.version,
    }
}

/// Hashes a version of a namespace: the one that is given, or else the latest when the writer gets to it.
pub(super) fn hash_root(
    rounds: &mut Rounds,
    name: String,
    mut version: Option<Namespace>,
    cred: Cred,
    then: impl FnOnce(Result<(Namespace, Blobref), Error>, &mut Cx) + Send + 'static,
) {
    let work = move |writer: &mut Writer| {
        let namespace = version
            .take()
            .map_or_else(|| writer.view().namespace(&name, cred).cloned(), Ok)?;
        let namespace = version.insert(namespace);
        writer
            .hash_directory(&namespace.root)
            .map_ok(|rootref| (namespace.clone(), rootref))
    };
    rounds.task(work, |_, result, cx| then(result, cx));
}

fn commit(
    kvs: &mut Kvs,
    ClassicCommit { namespace, flags, ops }: ClassicCommit,
    caller: &Caller<ClassicCommit>,
    _: &mut Cx,
) -> Result<(), Error> {
    if flags & !(ClassicCommit::NO_MERGE | ClassicCommit::COMPACT | ClassicCommit::SYNC) != 0 {
        return Err(Error::invalid(format_args!(
            "unknown commit flags {flags}: expected a sum of 1, 2 and 4"
        )));
    }
    let ops = ops
        .into_iter()
        .map(|op| op.into_op(&namespace))
        .collect::<Result<_, _>>()?;
    let (cred, caller) = (caller.cred(), caller.clone());
    kvs.rounds.keeps_versions = true;
    kvs.commit_within_quotas(StoreTransaction::new(ops, cred), move |kvs, result, cx| {
        match result.and_then(|_| kvs.view.namespace(&namespace, cred).cloned()) {
            Ok(version) => hash_root(&mut kvs.rounds, namespace, Some(version), cred, move |root, cx| {
                let unhashed = |error: Error| error.context("the commit was made, but its root cannot be hashed");
                cx.respond(&caller, root.map(committed).map_err(unhashed));
            }),
            Err(error) => cx.reject(&caller, error),
        }
    })
}

fn lookup(
    kvs: &mut Kvs,
    ClassicLookup {
        key,
        namespace,
        flags,
        rootdir,
    }: ClassicLookup,
    caller: &Caller<ClassicLookup>,
    cx: &mut Cx,
) -> Result<(), Error> {
    if flags.0 & !(LookupFlags::READDIR.0 | LookupFlags::READLINK.0 | LookupFlags::TREEOBJ.0) != 0 {
        return Err(Error::invalid(format_args!(
            "unknown lookup flags {}: expected 0, 1, 2 or 16",
            flags.0
        )));
    }
    let (wanted, cred) = (ObjectKind::from(flags), caller.cred());
    let key = match (namespace, &rootdir) {
        (Some(namespace), None) => Key::new(namespace, key),
        (_, Some(_)) => Key::from(key),
        (None, None) => return Err(Error::protocol("a lookup needs a namespace or a rootdir")),
    };
    if rootdir.is_none()
        && let Some(object) = answer_at_once(
            &kvs.view,
            &kvs.view.find(&key, wanted.last_link(), cred)?,
            &key,
            wanted,
            cred,
        )?
    {
        cx.reply(caller, Found { val: Some(object) });
        return Ok(());
    }
    let mut query = ObjectQuery::new(key, rootdir, wanted, cred);
    kvs.answer_with(caller, move |writer| {
        writer.look_up(&mut query).map_ok(|object| Found { val: Some(object) })
    });
    Ok(())
}

/// The tree object for an entry, unless that takes hashing.
pub(super) fn answer_at_once(
    view: &View,
    entry: &TreeEntry,
    key: &Key,
    wanted: ObjectKind,
    cred: Cred,
) -> Result<Option<TreeObject>, Error> {
    if let (ObjectKind::Value, TreeEntry::Value(value)) = (wanted, entry) {
        plain::check_size(key, value.size(), guests::max_answer_for(cred))?;
    }
    wanted.answer(entry, key, &view.reader)
}

fn create_namespace(
    kvs: &mut Kvs,
    request: CreateNamespace,
    caller: &Caller<CreateNamespace>,
    _: &mut Cx,
) -> Result<(), Error> {
    let CreateNamespace {
        namespace,
        owner,
        rootref,
        flags,
    } = request;
    if flags != 0 {
        return Err(Error::invalid(format_args!(
            "unknown namespace flags {flags}: expected 0"
        )));
    }
    let root = rootref
        .into_iter()
        .flat_map(|rootref| Op::set_root(&namespace, rootref));
    kvs.change(
        [Op::CreateNamespace(namespace.clone(), owner)]
            .into_iter()
            .chain(root)
            .collect(),
        caller,
    );
    Ok(())
}
