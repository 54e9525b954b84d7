//! A repository made by real git, and a source that fetches it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kedge::source::{Source, SourceConfig};
use kedge_base::problem::Problem;
use serde_json::Value;

use crate::support::programs::{Run, program};

pub struct GitSite(tempfile::TempDir);

impl GitSite {
    pub fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        site.program("git")
            .args(["init", "-q", "-b", "main", "site"])
            .succeed();
        site.write(
            ".gitconfig",
            "[user]\nname = test\nemail = test@localhost\n",
        );
        site
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = program(name, self.root());
        command.env("GIT_CONFIG_NOSYSTEM", "1");
        command
    }

    pub fn git(&self, arguments: &[&str]) -> String {
        self.program("git")
            .args(["-C", "site"])
            .args(arguments)
            .succeed()
            .trim()
            .to_owned()
    }

    /// `settings` are git's, as `name=value`.
    pub fn commit(&self, message: &str, settings: &[&str]) -> String {
        self.write("site/kedge.yaml", message);
        self.git(&["add", "-A"]);
        let settings = settings.iter().flat_map(|setting| ["-c", setting]);
        self.git(
            &settings
                .chain(["commit", "-qm", message])
                .collect::<Vec<_>>(),
        );
        self.git(&["rev-parse", "HEAD"])
    }

    /// Makes a key without a passphrase, and gives its public half.
    pub fn ssh_key(&self, name: &str, kind: &str) -> String {
        self.program("ssh-keygen")
            .args(["-q", "-N", "", "-C", "", "-t", kind, "-f", name])
            .succeed();
        self.read(&format!("{name}.pub")).trim().to_owned()
    }

    pub fn source(&self, settings: &Value) -> Source {
        let mut config: SourceConfig = serde_json::from_value(settings.clone()).unwrap();
        config.resolve_paths(self.root());
        Source::with_program(
            config,
            &self.path("state"),
            env!("CARGO_BIN_EXE_kedge").as_ref(),
        )
        .unwrap()
    }

    pub async fn head(&self, settings: &Value) -> Result<String, Problem> {
        Ok(self
            .source(settings)
            .fetch()
            .await
            .map_err(|failure| failure.problem)?
            .commit)
    }

    pub async fn assert_refused(&self, settings: &Value, cause: &str) {
        let problem = self.head(settings).await.expect_err(cause).to_string();
        assert!(
            problem.contains(cause) && !problem.contains("hunter2"),
            "expected `{cause}`: {problem}"
        );
    }
}
