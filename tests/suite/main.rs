//! The one integration-test binary. Tests under `interop` need real programs, and run with
//! `.ci/interop`.

mod certificates;
mod fuzz;
mod guests;
mod interop;
mod journal;
mod machineconfig;
mod names;
mod process;
mod proxmox_replies;
mod reference;
mod scenario;
mod schedule;
mod secret;
mod sim_proxmox;
mod sops;
mod source;
mod stored;
mod support;
mod yaml;

/// With the system's, the scenarios spend a fifth of their time allocating. The `kedge` that tests
/// start is unaffected.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
