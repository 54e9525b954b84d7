//! The one integration-test binary. Tests under `interop` need real programs, and run with `.ci/interop`.

mod interop;
mod support;
mod yaml;
