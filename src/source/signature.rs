//! Commit signatures, verified by the system's `ssh-keygen` and `gpgv`, as git does.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use git2::{ErrorCode, Oid, Repository};

use super::config::AllowedSigners;
use super::mirror::Failure;
use super::{cannot, read, read_text};
use kedge_base::problem::Problem;

/// A private folder with the files that the programs read. None is secret.
struct VerifyDir(tempfile::TempDir);

pub fn check(clone: &Repository, id: Oid, signers: &AllowedSigners) -> Result<(), Failure> {
    let refused = |why: &str| {
        let hint = "push a commit signed by a key in `source.allowedSigners`";
        Failure::from(Problem::new(format!("commit {id:.10} is refused: {why}")).hint(hint))
    };
    let (signature, payload) = match clone.extract_signature(&id, None) {
        Err(error) if error.code() == ErrorCode::NotFound => {
            return Err(refused("it is not signed"));
        }
        found => found?,
    };
    let dir = VerifyDir::new(&signature, &payload)?;
    let (good, file) = match signers {
        AllowedSigners {
            ssh: Some(file), ..
        } if signature.starts_with(b"-----BEGIN SSH SIGNATURE-----") => {
            (dir.signed_by_ssh_key(file)?, file)
        }
        AllowedSigners {
            openpgp: Some(file),
            ..
        } if signature.starts_with(b"-----BEGIN PGP SIGNATURE-----") => {
            (dir.signed_by_openpgp_key(file)?, file)
        }
        _ => return Err(refused("no signers are listed for its kind of signature")),
    };
    if good {
        Ok(())
    } else {
        Err(refused(&format!(
            "it has no good signature by a current key in {}",
            file.display()
        )))
    }
}

impl VerifyDir {
    fn new(signature: &[u8], payload: &[u8]) -> Result<Self, Problem> {
        let dir = Self(
            tempfile::tempdir().map_err(|error| cannot("written", &std::env::temp_dir(), error))?,
        );
        dir.write("signature", signature)?;
        dir.write("payload", payload)?;
        Ok(dir)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: &[u8]) -> Result<(), Problem> {
        fs::write(self.path(name), content)
            .map_err(|error| cannot("written", &self.path(name), error))
    }

    /// The output of a run that succeeded.
    fn run(&self, program: &str, arguments: &[&str]) -> Result<Option<String>, Problem> {
        let run = |payload| {
            Command::new(program)
                .args(arguments)
                .current_dir(self.0.path())
                .stdin(payload)
                .output()
        };
        let output = File::open(self.path("payload"))
            .and_then(run)
            .map_err(|error| {
                Problem::new(format!(
                    "cannot run {program} to check a signature: {error}"
                ))
                .hint(format!("install {program}"))
            })?;
        Ok(output
            .status
            .success()
            .then(|| String::from_utf8_lossy(&output.stdout).into_owned()))
    }

    fn signed_by_ssh_key(&self, signers: &Path) -> Result<bool, Problem> {
        self.write(
            "signers",
            read_text(signers)?.replace("\r\n", "\n").as_bytes(),
        )?;
        let ssh_keygen = |rest: &[&str]| {
            self.run(
                "ssh-keygen",
                &[&["-f", "signers", "-s", "signature", "-Y"], rest].concat(),
            )
        };
        for principal in ssh_keygen(&["find-principals"])?
            .unwrap_or_default()
            .lines()
        {
            if ssh_keygen(&["verify", "-n", "git", "-I", principal])?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn signed_by_openpgp_key(&self, keys: &Path) -> Result<bool, Problem> {
        let keyring = dearmor(read(keys)?)
            .ok_or_else(|| Problem::new("holds a damaged key").in_file(keys.display()))?;
        self.write("keys.gpg", &keyring)?;
        let status = self.run(
            "gpgv",
            &[
                "--homedir",
                ".",
                "--keyring",
                "./keys.gpg",
                "--status-fd",
                "1",
                "signature",
                "-",
            ],
        )?;
        // gpgv also succeeds for an expired or revoked key, and tells those apart only here.
        Ok(status.is_some_and(|status| {
            status
                .lines()
                .any(|line| line.starts_with("[GNUPG:] GOODSIG "))
        }))
    }
}

/// gpgv reads only binary keys, and forges publish armoured ones.
fn dearmor(keys: Vec<u8>) -> Option<Vec<u8>> {
    let Ok(text) = str::from_utf8(&keys) else {
        return Some(keys);
    };
    let decode = |block: &str| {
        let lines = block
            .lines()
            .map(str::trim)
            .filter(|line| !line.contains(':'));
        BASE64_STANDARD
            .decode(
                lines
                    .take_while(|line| !line.starts_with(['=', '-']))
                    .collect::<String>(),
            )
            .ok()
    };
    Some(
        text.split("-----BEGIN PGP PUBLIC KEY BLOCK-----")
            .skip(1)
            .map(decode)
            .collect::<Option<Vec<_>>>()?
            .concat(),
    )
}
