//! The one integration-test binary. Tests under `interop` need real programs, and run with `.ci/interop`.

mod interop;
mod machineconfig;
mod support;
mod yaml;
