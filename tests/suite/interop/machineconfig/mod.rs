//! Machine configs, judged by talosctl 1.12.6.

pub mod differential;
mod generation;
pub mod patch_maker;
pub mod verdicts;

use std::fs;
use std::process::Command;

use chrono::Utc;
use kedge_base::yaml;
use kedge_machineconfig::{Bundle, Inputs, ServiceAccountKey};
use tempfile::TempDir;

use crate::support::configs::parsed;
use crate::support::programs::{Ran, Run, program};

/// talosctl, in a directory of its own that holds `secrets.yaml`.
pub struct Talosctl {
    home: TempDir,
}

impl Talosctl {
    pub fn with_secrets(secrets: &str) -> Self {
        let talosctl = Self {
            home: tempfile::tempdir().unwrap(),
        };
        talosctl.write("secrets.yaml", secrets);
        talosctl
    }

    pub fn with_new_secrets() -> Self {
        Self::with_secrets(&yaml::to_text(&[Bundle::generate(
            Utc::now(),
            ServiceAccountKey::P256,
        )
        .to_node()]))
    }

    pub fn bundle(&self) -> Bundle {
        Bundle::parse(
            &parsed(&fs::read_to_string(self.home.path().join("secrets.yaml")).unwrap())[0],
        )
        .unwrap()
    }

    pub fn write(&self, name: &str, content: &str) {
        fs::write(self.home.path().join(name), content).unwrap();
    }

    /// The arguments are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = program("talosctl", self.home.path());
        command.args(arguments.split_whitespace());
        command
    }

    pub fn generate(&self, inputs: &Inputs) -> Command {
        let Inputs {
            cluster_name,
            endpoint,
            contract,
            kubernetes,
            install_disk,
            installer_image,
            role,
            ..
        } = inputs;
        self.command(&format!(
            "gen config {cluster_name} {endpoint} --with-secrets secrets.yaml --talos-version {contract} \
             --kubernetes-version {kubernetes} --install-disk {install_disk} --install-image {installer_image} \
             --with-docs=false --with-examples=false --output-types {role} --output -"
        ))
    }

    pub fn validate(&self, config: &str) -> Ran {
        self.write("config.yaml", config);
        self.command("validate --mode metal --config config.yaml")
            .run()
    }
}
