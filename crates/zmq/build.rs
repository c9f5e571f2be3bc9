// SPDX-License-Identifier: MPL-2.0
//! Builds libzmq from source and links it statically, or finds the distribution's shared library.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, fs};

/// What libzmq's own configure step finds on any Linux, and `zeromq-src` does not define. Without these, descriptors
/// are not closed on exec atomically, and an interface cannot be bound by its name.
const PLATFORM: &[&str] = &[
    "HAVE_ACCEPT4",
    "HAVE_CLOCK_GETTIME",
    "HAVE_IF_NAMETOINDEX",
    "HAVE_MKDTEMP",
    "ZMQ_HAVE_EVENTFD",
    "ZMQ_HAVE_EVENTFD_CLOEXEC",
    "ZMQ_HAVE_IFADDRS",
    "ZMQ_HAVE_O_CLOEXEC",
    "ZMQ_HAVE_SOCK_CLOEXEC",
    "ZMQ_IOTHREAD_POLLER_USE_EPOLL_CLOEXEC",
];

/// The standard headers that most of libzmq's files include.
const COMMON_HEADERS: &[&str] = &[
    "algorithm",
    "atomic",
    "condition_variable",
    "deque",
    "map",
    "memory",
    "mutex",
    "set",
    "sstream",
    "string",
    "vector",
];
const PRECOMPILED: &str = "ferroflux-common.hpp";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=FERROFLUX_SYSTEM_ZMQ");
    if env::var_os("FERROFLUX_SYSTEM_ZMQ").is_some_and(|value| value == "1") {
        link_system();
    } else {
        build_vendored();
    }
}

fn link_system() {
    if let Err(error) = pkg_config::Config::new().atleast_version("4.3").probe("libzmq") {
        println!("cargo::error=the system's libzmq (4.3 or later) was not found: install its development package");
        eprintln!("{error}");
    }
}

#[allow(unsafe_code)]
fn build_vendored() {
    let sodium = |name| env::var(name).expect("libsodium-sys-stable says where it put the library");
    let mut flags = env::var("CXXFLAGS").unwrap_or_default();
    flags.extend(PLATFORM.iter().map(|name| format!(" -D{name}=1")));
    let header_path = precompile_headers();
    if header_path.is_some() {
        flags += &format!(" -include {PRECOMPILED}");
    }
    // SAFETY: this program has only one thread so far.
    unsafe {
        env::set_var("CXXFLAGS", flags);
        // CXXFLAGS is split at blanks, so it could not name every directory.
        if let Some(path) = header_path {
            env::set_var("CPLUS_INCLUDE_PATH", path);
        }
        // A shared libstdc++ would add 0.7 ms to the start of every command.
        env::set_var("CXXSTDLIB", "");
    }
    let location = zeromq_src::LibLocation::new(sodium("DEP_SODIUM_LIB"), sodium("DEP_SODIUM_INCLUDE"));
    zeromq_src::Build::new().with_libsodium(Some(location)).build();
    println!("cargo::rustc-link-lib=static:-bundle=stdc++");
}

/// Has GCC parse the common headers once, and not for each of 119 files, which saves a third of libzmq's build. GCC
/// reads the plain header if the compiled one does not fit. Gives the search path that leads to both.
fn precompile_headers() -> Option<OsString> {
    let compiler = cc::Build::new().cpp(true).std("c++11").get_compiler();
    if !compiler.is_like_gnu() {
        return None;
    }
    let directory = PathBuf::from(env::var_os("OUT_DIR")?).join("precompiled");
    let header = directory.join(PRECOMPILED);
    let text: String = COMMON_HEADERS
        .iter()
        .map(|name| format!("#include <{name}>\n"))
        .collect();
    fs::create_dir_all(&directory)
        .and_then(|()| fs::write(&header, text))
        .expect("OUT_DIR can be written");
    let status = compiler.to_command().args(["-x", "c++-header"]).arg(&header).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "the C++ compiler cannot compile its standard headers"
    );

    let mut directories = vec![directory];
    if let Some(inherited) = env::var_os("CPLUS_INCLUDE_PATH") {
        directories.extend(env::split_paths(&inherited));
    }
    env::join_paths(directories).ok()
}
