// SPDX-License-Identifier: MPL-2.0
//! `libpmi.so`: the C interface of RFC 13. `include/pmi.h` declares it, with the terms that callers must keep.
#![allow(unsafe_code)]

mod session;

use std::ffi::{c_char, c_int};

use ferroflux_pmi::Code;
use session::{Out, Text, call, copy_out, set, status, unsupported};

/// `PMI_Lookup_name` is not told the size of its buffer. This is the smallest `MPI_MAX_PORT_NAME` in use, MPICH's.
const PORT_SIZE: c_int = 256;

#[unsafe(no_mangle)]
extern "C" fn PMI_Init(spawned: Out<c_int>) -> c_int {
    status(|| {
        let spawned = spawned.ok_or(Code::INVALID_ARG)?;
        session::init()?;
        session::with(|session| set(Some(spawned), session.spawned))
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Initialized(initialized: Out<c_int>) -> c_int {
    status(|| set(initialized, session::is_initialized()))
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Finalize() -> c_int {
    status(session::finalize)
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Abort(exit_code: c_int, message: Text) -> c_int {
    session::abort(exit_code, message.get(Code::FAIL).unwrap_or_default())
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Get_size(size: Out<c_int>) -> c_int {
    call(|session| set(size, session.size))
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Get_rank(rank: Out<c_int>) -> c_int {
    call(|session| set(rank, session.rank))
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Get_universe_size(size: Out<c_int>) -> c_int {
    call(|session| set(size, session.client.universe_size()?))
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Get_appnum(appnum: Out<c_int>) -> c_int {
    call(|session| set(appnum, session.client.appnum()?))
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Get_clique_size(size: Out<c_int>) -> c_int {
    call(|session| set(size, session.clique()?.len()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI_Get_clique_ranks(ranks: *mut c_int, length: c_int) -> c_int {
    call(|session| {
        let clique = session.clique()?;
        if ranks.is_null() {
            return Err(Code::INVALID_ARG);
        } else if !usize::try_from(length).is_ok_and(|length| clique.len() <= length) {
            return Err(Code::INVALID_LENGTH);
        }
        // SAFETY: the caller has room for `length` ranks. Each is below `PMI_SIZE`, so it reads the same as an `int`.
        unsafe { ranks.copy_from_nonoverlapping(clique.as_ptr().cast(), clique.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMI_KVS_Get_name_length_max(length: Out<c_int>) -> c_int {
    call(|session| set(length, session.client.limits().kvs_name))
}

#[unsafe(no_mangle)]
extern "C" fn PMI_KVS_Get_key_length_max(length: Out<c_int>) -> c_int {
    call(|session| set(length, session.client.limits().key))
}

#[unsafe(no_mangle)]
extern "C" fn PMI_KVS_Get_value_length_max(length: Out<c_int>) -> c_int {
    call(|session| set(length, session.client.limits().value))
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Get_id_length_max(length: Out<c_int>) -> c_int {
    PMI_KVS_Get_name_length_max(length)
}

/// Defines the function that gives the name of the key-value space, under each of its names.
macro_rules! kvs_name {
    ($($function:ident),+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $function(name: *mut c_char, length: c_int) -> c_int {
            // SAFETY: the caller's buffer has `length` bytes.
            call(|session| unsafe { copy_out(session.client.kvs_name(), name, length) })
        }
    )+};
}
kvs_name!(PMI_KVS_Get_my_name, PMI_Get_kvs_domain_id, PMI_Get_id);

#[unsafe(no_mangle)]
extern "C" fn PMI_KVS_Put(kvs: Text, key: Text, value: Text) -> c_int {
    call(|session| {
        kvs.get(Code::INVALID_ARG)?;
        Ok(session
            .client
            .put(key.get(Code::INVALID_KEY)?, value.get(Code::INVALID_VALUE)?)?)
    })
}

/// A put is sent at once, so nothing is left to commit.
#[unsafe(no_mangle)]
extern "C" fn PMI_KVS_Commit(kvs: Text) -> c_int {
    call(|_| kvs.get(Code::INVALID_ARG).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI_KVS_Get(kvs: Text, key: Text, value: *mut c_char, length: c_int) -> c_int {
    call(|session| {
        kvs.get(Code::INVALID_ARG)?;
        let found = session
            .client
            .get(key.get(Code::INVALID_KEY)?)?
            .ok_or(Code::INVALID_KEY)?;
        // SAFETY: the caller's buffer has `length` bytes.
        unsafe { copy_out(&found, value, length) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Barrier() -> c_int {
    call(|session| Ok(session.client.barrier()?))
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Publish_name(service: Text, port: Text) -> c_int {
    call(|session| {
        Ok(session
            .client
            .publish(service.get(Code::INVALID_ARG)?, port.get(Code::INVALID_ARG)?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Unpublish_name(service: Text) -> c_int {
    call(|session| Ok(session.client.unpublish(service.get(Code::INVALID_ARG)?)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI_Lookup_name(service: Text, port: *mut c_char) -> c_int {
    call(|session| {
        let found = session.client.lookup(service.get(Code::INVALID_ARG)?)?;
        // SAFETY: the header asks for a buffer of this size.
        unsafe { copy_out(&found, port, PORT_SIZE) }
    })
}

unsupported!(
    PMI_KVS_Create,
    PMI_KVS_Destroy,
    PMI_KVS_Iter_first,
    PMI_KVS_Iter_next,
    PMI_Spawn_multiple
);
unsupported!(PMI_Parse_option, PMI_Args_to_keyval, PMI_Free_keyvals, PMI_Get_options);
