//! The one integration-test binary. Tests under `interop` need real programs, and run with `.ci/interop`.

mod interop;
mod secret;
mod sops;
mod source;
mod support;
mod yaml;
