//! Tests on other projects' data, which is not in this repository.
//!
//! Only this module can read that data, so `.ci/interop` knows by a test's path that it cannot run
//! without it.

mod adoption;
mod factory;
mod generation;
mod golden_guests;
mod public_patches;
pub mod pve_schema;

use std::path::{Path, PathBuf};

use super::machineconfig::Talosctl;

/// The data's folder, if there is one. `.ci/upstream-data` follows the same rule.
fn folder() -> Option<PathBuf> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR"));
    let Some(named) = std::env::var_os("KEDGE_UPSTREAM_DATA") else {
        let default = checkout.join("../shared");
        return default.is_dir().then_some(default);
    };
    let folder = checkout.join(&named);
    assert!(
        !named.is_empty() && folder.is_dir(),
        "KEDGE_UPSTREAM_DATA is {named:?}, which is not a directory"
    );
    Some(folder)
}

fn read(path: &str) -> String {
    let folder = folder()
        .expect("this needs upstream's data, in ../shared or where KEDGE_UPSTREAM_DATA says");
    let path = folder.join(path);
    std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

fn talos_data(path: &str) -> String {
    read(&format!("data/talos/{path}"))
}

/// talosctl with the secrets that upstream's golden files were made with.
fn talosctl_with_golden_secrets() -> Talosctl {
    Talosctl::with_secrets(&talos_data("golden/stability/secrets.yaml"))
}
