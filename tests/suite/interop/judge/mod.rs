//! kedge and its simulator, judged by Talos's own Go library through the program in `tests/judge`.

mod configs;
mod patches;
mod resources;
mod schema;
mod simulator;
mod versions;
mod wire;

use std::io::{BufRead, BufReader, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Stdio};

use chrono::Utc;
use kedge_base::yaml;
use kedge_machineconfig::{Bundle, Inputs, ServiceAccountKey};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::programs::program;
pub use configs::assert_renders_are_valid;

/// The Talos minors that have a judge.
pub const MINORS: RangeInclusive<u64> = 10..=14;
pub const NEWEST: u64 = *MINORS.end();

/// The library of one Talos minor, with a secrets bundle.
pub struct Judge {
    pub bundle: Bundle,
    home: TempDir,
    process: Child,
    replies: BufReader<ChildStdout>,
}

impl Judge {
    pub fn of(minor: u64) -> Self {
        Self::with_bundle(minor, Bundle::generate(Utc::now(), ServiceAccountKey::P256))
    }

    pub fn with_bundle(minor: u64, bundle: Bundle) -> Self {
        let home = tempfile::tempdir().unwrap();
        let name = format!("talos-judge-1.{minor}");
        let mut process = program(&name, home.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
        let judge = Self {
            replies: BufReader::new(process.stdout.take().unwrap()),
            bundle,
            home,
            process,
        };
        std::fs::write(judge.secrets(), yaml::to_text(&[judge.bundle.to_node()])).unwrap();
        judge
    }

    fn secrets(&self) -> PathBuf {
        self.home.path().join("secrets.yaml")
    }

    /// An error is the library's refusal.
    fn ask<T: DeserializeOwned>(&mut self, question: &str, arguments: Value) -> Result<T, String> {
        let request = json!({"question": question, "arguments": arguments});
        let requests = self.process.stdin.as_mut().unwrap();
        requests
            .write_all(format!("{request}\n").as_bytes())
            .unwrap();
        let mut line = String::new();
        self.replies.read_line(&mut line).unwrap();
        let mut reply: Value = serde_json::from_str(&line).expect("the judge has ended");
        match reply["refusal"].as_str() {
            Some(refusal) => Err(refusal.to_owned()),
            None => Ok(serde_json::from_value(reply["answer"].take()).unwrap()),
        }
    }

    pub fn generate(&mut self, inputs: &Inputs) -> String {
        let arguments = json!({
            "secrets": self.secrets(),
            "cluster": inputs.cluster_name,
            "endpoint": inputs.endpoint,
            "contract": inputs.contract,
            "kubernetes": inputs.kubernetes.to_string().trim_start_matches('v'),
            "role": inputs.role,
            "installDisk": inputs.install_disk,
            "installImage": inputs.installer_image,
        });
        self.ask("generate", arguments).unwrap()
    }

    pub fn patch(&mut self, base: &str, patches: &[String]) -> Result<String, String> {
        self.ask("patch", json!({"base": base, "patches": patches}))
    }

    /// Gives the warnings of a valid config.
    pub fn validate(&mut self, config: &str) -> Result<Vec<String>, String> {
        self.ask("validate", json!(config))
    }
}

impl Drop for Judge {
    fn drop(&mut self) {
        // Waiting closes its input, at which it ends.
        let _ = self.process.wait();
    }
}

/// The folders of the cases that were recorded from talosctl.
fn patch_cases() -> Vec<PathBuf> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/patch-cases");
    let entries = std::fs::read_dir(folder).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let cases = Vec::from_iter(paths.filter(|path| path.is_dir()));
    assert!(cases.len() > 20);
    cases
}

#[track_caller]
fn assert_none(disagreements: &[String]) {
    assert!(
        disagreements.is_empty(),
        "{} disagreements:\n{}",
        disagreements.len(),
        disagreements.join("\n")
    );
}
