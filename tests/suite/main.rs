//! The one integration-test binary. Tests under `interop` need real programs, and run with `.ci/interop`.

mod guests;
mod interop;
mod sim_proxmox;
mod machineconfig;
mod secret;
mod sops;
mod source;
mod support;
mod yaml;
