// SPDX-License-Identifier: MPL-2.0
//! The content store (RFC 10), and the tree as tree objects in it (RFC 11).
//!
//! Nothing is hashed until a reference is asked for. Hashing a large tree for the first time takes long, so the
//! methods that may hash do a bounded share of it and give [`Poll::Pending`]: call them again, and commit meanwhile.

mod hash;
mod import;
mod lookup;

use std::task::{Poll, ready};

use bytes::Bytes;
use ferroflux_wire::binary::Pack;
use ferroflux_wire::proto::content::{Blobref, HashAlgorithm, MAX_BLOB_SIZE};
use ferroflux_wire::proto::kvs::TreeObject;
use ferroflux_wire::{Errno, Error};
pub use lookup::{ObjectKind, ObjectQuery};
use sha1::Digest;

use crate::log::{self, Appender, RecordItem};
use crate::tree::{StoredValue, ValueContent, ValuePart};
use crate::{StoreTransaction, Writer, catalog, stage};

pub(crate) fn digest(algorithm: HashAlgorithm, bytes: &[u8]) -> Blobref {
    match algorithm {
        HashAlgorithm::Sha1 => Blobref::Sha1(sha1::Sha1::digest(bytes).into()),
        HashAlgorithm::Sha256 => Blobref::Sha256(sha2::Sha256::digest(bytes).into()),
    }
}

/// Notes in the log where the bytes of a blob are.
fn log_blob(appender: &mut Appender, blobref: Blobref, value: &StoredValue) -> Result<(), Error> {
    let mut item = Vec::new();
    item.pack_bytes(blobref.digest());
    item.extend(catalog::encode_parts(value)?);
    appender.add(RecordItem::Blob, &item);
    Ok(())
}

impl Writer {
    /// Keeps a blob until garbage is next collected, or for as long as a key refers to it.
    pub fn store_blob(&mut self, bytes: &[u8]) -> Result<Blobref, Error> {
        if bytes.len() > MAX_BLOB_SIZE {
            let cause = format_args!("the blob has {} bytes, and may have {MAX_BLOB_SIZE}", bytes.len());
            return Err(Error::new(Errno::EFBIG, cause));
        }
        let blobref = digest(self.hash(), bytes);
        if self.blob(blobref)?.is_none() {
            let value = StoredValue(stage::store(&mut self.appender, bytes).into_iter().collect());
            log_blob(&mut self.appender, blobref, &value)?;
            self.flush()?;
            self.catalog.blobs.insert(blobref, value);
            self.checkpoint_if_due();
        }
        Ok(blobref)
    }

    /// Reads a blob, and checks its hash.
    pub fn load_blob(&mut self, blobref: Blobref) -> Poll<Result<Bytes, Error>> {
        ready!(self.recover_blob(blobref))?;
        Poll::Ready(self.read_blob(blobref))
    }

    /// Every store has the empty directory, since flux-core's clients refer to it without storing it.
    fn blob(&self, blobref: Blobref) -> Result<Option<StoredValue>, Error> {
        let stored = self.catalog.blob(blobref)?;
        let text = TreeObject::EMPTY_DIRECTORY.as_bytes();
        let implied = || {
            StoredValue(
                [ValuePart::Bytes {
                    begins_write: true,
                    content: ValueContent::Inline(text.into()),
                }]
                .into(),
            )
        };
        Ok(stored.or_else(|| (digest(self.hash(), text) == blobref).then(implied)))
    }

    fn find_blob(&self, blobref: Blobref) -> Result<StoredValue, Error> {
        self.blob(blobref)?
            .ok_or_else(|| Error::not_found(format_args!("{blobref} is not in the content store")))
    }

    fn read_blob(&self, blobref: Blobref) -> Result<Bytes, Error> {
        let bytes = self.head.reader.read(&self.find_blob(blobref)?, 0, u64::MAX)?;
        if digest(blobref.algorithm(), &bytes) != blobref {
            return Err(log::damaged(format_args!("the blob {blobref} has another hash")));
        }
        Ok(bytes)
    }

    /// Reads the `dir` or `hdir` that a `dirref` refers to.
    fn read_directory(&self, blobref: Blobref) -> Result<TreeObject, Error> {
        match ferroflux_format::json::parse(&self.read_blob(blobref)?) {
            Ok(object @ (TreeObject::Dir(_) | TreeObject::Hdir(_))) => Ok(object),
            Ok(_) => Err(Error::invalid(format_args!("{blobref} is not a directory"))),
            Err(cause) => Err(Error::invalid(format_args!("{blobref} is not a directory: {cause}"))),
        }
    }

    /// If a blob is missing, hashes the trees that were live when garbage was collected, in case it is theirs.
    fn recover_blob(&mut self, blobref: Blobref) -> Poll<Result<(), Error>> {
        while let Some(root) = self.unhashed.last().cloned()
            && self.blob(blobref)?.is_none()
        {
            ready!(self.hash_directory(&root))?;
            self.unhashed.pop();
        }
        Poll::Ready(Ok(()))
    }

    /// Recovers every blob that the transactions refer to. Errors are ignored here, and reported when the transaction
    /// is staged.
    pub(crate) fn recover_blobs(&mut self, transactions: &[StoreTransaction]) {
        let owners = transactions.iter().filter(|transaction| transaction.cred.is_owner());
        let mut objects: Vec<_> = owners.flat_map(StoreTransaction::objects).collect();
        while let Some(object) = objects.pop() {
            let blobs = match object {
                TreeObject::Valref(blobs) => blobs,
                TreeObject::Dirref(blob) => std::slice::from_ref(blob),
                TreeObject::Dir(entries) => {
                    objects.extend(entries.values());
                    continue;
                }
                TreeObject::Val(_) | TreeObject::Hdir(_) | TreeObject::Symlink(_) => continue,
            };
            for &blob in blobs {
                while self.recover_blob(blob).is_pending() {}
            }
        }
    }
}
