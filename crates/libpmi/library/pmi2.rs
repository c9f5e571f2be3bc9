// SPDX-License-Identifier: MPL-2.0
//! `libpmi2.so`: the C interface of PMI-2, over the PMI-1 wire protocol, for MPI libraries that were linked with
//! Slurm's. `include/pmi2.h` declares it, with the terms that callers must keep.
#![allow(unsafe_code)]

mod session;

use std::ffi::{c_char, c_int, c_void};
use std::thread;
use std::time::Duration;

use ferroflux_pmi::{Code, NODE_KEY_PREFIX, mapping};
use session::{Out, Status, Text, call, copy_out, set, status, unsupported};

/// The longest pause between two looks for a node attribute. PMI-1 has no way to wait for a key.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[unsafe(no_mangle)]
extern "C" fn PMI2_Init(spawned: Out<c_int>, size: Out<c_int>, rank: Out<c_int>, appnum: Out<c_int>) -> c_int {
    status(|| {
        session::init()?;
        session::with(|session| {
            let values = [
                session.spawned.into(),
                session.size.cast_signed(),
                session.rank.cast_signed(),
            ];
            let values = values.into_iter().chain([session.client.appnum()?]);
            for (out, value) in [spawned, size, rank, appnum].into_iter().zip(values) {
                // Callers pass null for what they don't want.
                let _ = set(out, value);
            }
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_Initialized() -> c_int {
    session::is_initialized().into()
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_Finalize() -> c_int {
    status(session::finalize)
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_Abort(whole_job: c_int, message: Text) -> c_int {
    let message = message.get(Code::FAIL).unwrap_or_default();
    if whole_job == 0 {
        session::complain(message);
        std::process::exit(1);
    }
    session::abort(1, message)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI2_Job_GetId(id: *mut c_char, length: c_int) -> c_int {
    // SAFETY: the caller's buffer has `length` bytes.
    call(|session| unsafe { copy_out(session.client.kvs_name(), id, length) })
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_Job_GetRank(rank: Out<c_int>) -> c_int {
    call(|session| set(rank, session.rank))
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_Info_GetSize(size: Out<c_int>) -> c_int {
    call(|session| set(size, session.clique()?.len()))
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_KVS_Put(key: Text, value: Text) -> c_int {
    call(|session| {
        Ok(session
            .client
            .put(key.get(Code::INVALID_KEY)?, value.get(Code::INVALID_VALUE)?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_KVS_Fence() -> c_int {
    call(|session| Ok(session.client.barrier()?))
}

/// A value that does not fit is cut, and `value_length` is then minus its length.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMI2_KVS_Get(
    _job: Text,
    _source: c_int,
    key: Text,
    value: *mut c_char,
    length: c_int,
    value_length: Out<c_int>,
) -> c_int {
    call(|session| {
        let found = session
            .client
            .get(key.get(Code::INVALID_KEY)?)?
            .ok_or(Code::INVALID_KEY)?;
        let part = &found[..found.floor_char_boundary(usize::try_from(length).unwrap_or(0).saturating_sub(1))];
        // SAFETY: the caller's buffer has `length` bytes.
        unsafe { copy_out(part, value, length) }?;
        set(
            value_length,
            found.len().cast_signed() * if part.len() < found.len() { -1 } else { 1 },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_Info_PutNodeAttr(name: Text, value: Text) -> c_int {
    call(|session| Ok(session.client.put(&node_key(&name)?, value.get(Code::INVALID_VALUE)?)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI2_Info_GetNodeAttr(
    name: Text,
    value: *mut c_char,
    length: c_int,
    found: Out<c_int>,
    wait: c_int,
) -> c_int {
    status(|| {
        let (key, mut pause) = (node_key(&name)?, Duration::from_micros(100));
        loop {
            let attribute = session::with(|session| Ok(session.client.get(&key)?))?;
            if attribute.is_some() || wait == 0 {
                // SAFETY: the caller's buffer has `length` bytes.
                return unsafe { give_attribute(attribute, value, length, found) };
            }
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI2_Info_GetJobAttr(name: Text, value: *mut c_char, length: c_int, found: Out<c_int>) -> c_int {
    call(|session| {
        let attribute = match name.get(Code::INVALID_KEY)? {
            "universeSize" => Some(session.client.universe_size()?.to_string()),
            mapping::KEY => session.client.get(mapping::KEY)?,
            _ => None,
        };
        // SAFETY: the caller's buffer has `length` bytes.
        unsafe { give_attribute(attribute, value, length, found) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_Nameserv_publish(service: Text, _info: *const c_void, port: Text) -> c_int {
    call(|session| {
        Ok(session
            .client
            .publish(service.get(Code::INVALID_ARG)?, port.get(Code::INVALID_ARG)?)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI2_Nameserv_lookup(
    service: Text,
    _info: *const c_void,
    port: *mut c_char,
    length: c_int,
) -> c_int {
    call(|session| {
        let found = session.client.lookup(service.get(Code::INVALID_ARG)?)?;
        // SAFETY: the caller's buffer has `length` bytes.
        unsafe { copy_out(&found, port, length) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMI2_Nameserv_unpublish(service: Text, _info: *const c_void) -> c_int {
    call(|session| Ok(session.client.unpublish(service.get(Code::INVALID_ARG)?)?))
}

unsupported!(PMI2_Job_Spawn, PMI2_Job_Connect, PMI2_Job_Disconnect);
unsupported!(PMI2_Info_GetNodeAttrIntArray, PMI2_Info_GetJobAttrIntArray);

fn node_key(name: &Text) -> Status<String> {
    Ok(format!("{NODE_KEY_PREFIX}{}", name.get(Code::INVALID_KEY)?))
}

/// An attribute that is not set is an error only for a caller that gave no flag to say so.
///
/// # Safety
/// `value` is null or has room for `length` bytes.
unsafe fn give_attribute(attribute: Option<String>, value: *mut c_char, length: c_int, found: Out<c_int>) -> Status {
    let told = set(found, attribute.is_some());
    match attribute {
        // SAFETY: as the caller promises.
        Some(text) => unsafe { copy_out(&text, value, length) },
        None => told.map_err(|_| Code::INVALID_KEY),
    }
}
