// SPDX-License-Identifier: MPL-2.0
//! Builds libzmq from source and links it statically, or finds the distribution's shared library.

use std::env;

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
    // SAFETY: this program has only one thread so far.
    unsafe {
        env::set_var("CXXFLAGS", flags);
        // A shared libstdc++ would add 0.7 ms to the start of every command.
        env::set_var("CXXSTDLIB", "");
    }
    let location = zeromq_src::LibLocation::new(sodium("DEP_SODIUM_LIB"), sodium("DEP_SODIUM_INCLUDE"));
    zeromq_src::Build::new().with_libsodium(Some(location)).build();
    println!("cargo::rustc-link-lib=static:-bundle=stdc++");
}
