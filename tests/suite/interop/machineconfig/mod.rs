//! Machine configs, judged by talosctl 1.12.6 and by upstream's recorded output.

mod differential;
mod generation;
mod patch_maker;
mod public_patches;
mod verdicts;

use std::fs;
use std::process::Command;

use kedge_machineconfig::{Bundle, Inputs};
use tempfile::TempDir;

use crate::support::configs::parsed;
use crate::support::programs::{Ran, Run, program, shared};

/// talosctl, in a directory of its own that holds `secrets.yaml`.
struct Talosctl {
    home: TempDir,
}

impl Talosctl {
    fn with_secrets(secrets: &str) -> Self {
        let talosctl = Self { home: tempfile::tempdir().unwrap() };
        talosctl.write("secrets.yaml", secrets);
        talosctl
    }

    fn with_test_secrets() -> Self {
        Self::with_secrets(&data("golden/stability/secrets.yaml"))
    }

    fn bundle(&self) -> Bundle {
        Bundle::parse(&parsed(&fs::read_to_string(self.home.path().join("secrets.yaml")).unwrap())[0]).unwrap()
    }

    fn write(&self, name: &str, content: &str) {
        fs::write(self.home.path().join(name), content).unwrap();
    }

    /// The arguments are split at spaces.
    fn command(&self, arguments: &str) -> Command {
        let mut command = program("talosctl", self.home.path());
        command.args(arguments.split_whitespace());
        command
    }

    fn generate(&self, inputs: &Inputs) -> Command {
        let Inputs { cluster_name, endpoint, contract, kubernetes, install_disk, installer_image, role, .. } = inputs;
        self.command(&format!(
            "gen config {cluster_name} {endpoint} --with-secrets secrets.yaml --talos-version {contract} \
             --kubernetes-version {kubernetes} --install-disk {install_disk} --install-image {installer_image} \
             --with-docs=false --with-examples=false --output-types {role} --output -"
        ))
    }

    fn validate(&self, config: &str) -> Ran {
        self.write("config.yaml", config);
        self.command("validate --mode metal --config config.yaml").run()
    }
}

fn data(path: &str) -> String {
    fs::read_to_string(shared(&format!("data/talos/{path}"))).unwrap()
}
