//! A scratch site with an age key, for running `kedge secret` and sops on the same files.

use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use kedge_sops::Keys;
use secrecy::ExposeSecret;
use serde_json::Value;

use super::programs::{Ran, Run, kedge, program};

pub const SECRETS: &str = "secrets/secrets.sops.yaml";

pub struct Vault {
    dir: tempfile::TempDir,
    pub recipient: String,
    pub keys: Keys,
}

/// A file of the cases that real sops wrote.
pub fn case(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data/sops-cases")
        .join(path)
}

/// Standard input that holds `text`.
pub fn input(text: impl AsRef<[u8]>) -> fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(text.as_ref()).unwrap();
    file.rewind().unwrap();
    file
}

impl Vault {
    /// Holds the cases' key, and a `.sops.yaml` that encrypts everything to it.
    pub fn new() -> Self {
        let key = fs::read_to_string(case("test-key.txt")).unwrap();
        let keys = Keys::parse(&key).unwrap();
        let vault = Self {
            dir: tempfile::tempdir().unwrap(),
            recipient: keys.recipients().remove(0),
            keys,
        };
        vault.write("age.key", key);
        vault.rule("");
        vault
    }

    /// Adds `settings`, in flow style, to the one creation rule.
    pub fn rule(&self, settings: &str) {
        self.write(
            ".sops.yaml",
            format!(
                "creation_rules: [{{age: {}, {settings}}}]\n",
                self.recipient
            ),
        );
    }

    /// Writes a new key file, and gives its recipient.
    pub fn new_key(&self, name: &str) -> String {
        let (key, recipient) = kedge_sops::generate_key();
        self.write(name, key.expose_secret());
        recipient
    }

    pub fn root(&self) -> &Path {
        self.dir.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn secret(&self, arguments: &[&str]) -> Command {
        let mut command = kedge(self.root());
        command
            .env("SOPS_AGE_KEY_FILE", self.path("age.key"))
            .arg("secret")
            .args(arguments);
        command
    }

    pub fn sops(&self, arguments: &[&str]) -> Command {
        let mut command = program("sops", self.root());
        command
            .env("SOPS_AGE_KEY_FILE", self.path("age.key"))
            .args(arguments);
        command
    }

    pub fn set(&self, file: &str, key: &str, value: &str) -> Ran {
        self.secret(&["set", key, "--file", file])
            .stdin(input(value))
            .run()
    }

    #[track_caller]
    pub fn show(&self, file: &str) -> Value {
        serde_json::from_str(&self.secret(&["show", "--json", file]).succeed()).unwrap()
    }
}

#[track_caller]
pub fn assert_refused(ran: &Ran, cause: &str) {
    assert!(
        ran.code == Some(1) && ran.stderr.contains(cause),
        "expected `{cause}`: {ran:#?}"
    );
    assert_eq!(ran.stdout, "");
}

/// YAML, encrypted to these keys.
pub fn sealed(text: &str, keys: &kedge_sops::Keys) -> String {
    let documents = kedge_base::yaml::documents(text).unwrap();
    kedge_sops::encrypt_yaml(
        &documents,
        &keys.recipients(),
        kedge_sys::clock::Clock::System.now(),
    )
    .unwrap()
}
