//! Finds the keys that decrypt the site.

use std::env;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};
use zeroize::Zeroizing;

use super::{cannot, read_text};
use kedge_base::problem::Problem;
use kedge_sops::Keys;

/// Every key in the places where sops looks, and in the systemd credential `age-key`.
///
/// A file that was named must be usable. One that merely lies in a usual place may be meant for
/// something else.
pub fn find_keys() -> Result<Keys, Problem> {
    let credential = path("CREDENTIALS_DIRECTORY")
        .map(|folder| folder.join("age-key"))
        .filter(|file| file.exists());
    let mut keys = Keys::default();
    for file in [
        path("SOPS_AGE_KEY_FILE"),
        path("SOPS_AGE_SSH_PRIVATE_KEY_FILE"),
    ]
    .iter()
    .flatten()
    {
        keys.extend(keys_from(file)?);
    }
    if let Ok(text) = env::var("SOPS_AGE_KEY").map(Zeroizing::new) {
        keys.extend(Keys::parse(&text).map_err(|problem| problem.in_file("SOPS_AGE_KEY"))?);
    }
    // The unit hands over an empty one if the file is missing.
    match credential.map(|file| keys_from(&file)) {
        Some(Ok(found)) => keys.extend(found),
        Some(Err(problem)) if keys.is_empty() => {
            return Err(problem
                .hint("put the age key in /etc/kedge/age.key, and run `systemctl restart kedge`"));
        }
        _ => {}
    }
    match usual_file()
        .filter(|file| file.exists())
        .map(|file| keys_from(&file))
    {
        Some(Ok(found)) => keys.extend(found),
        Some(Err(problem)) if keys.is_empty() => return Err(problem),
        _ => {}
    }
    for file in [home(".ssh/id_ed25519"), home(".ssh/id_rsa")]
        .iter()
        .flatten()
    {
        keys.extend(keys_from(file).unwrap_or_default());
    }
    Ok(keys)
}

fn path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn home(file: &str) -> Option<PathBuf> {
    path("HOME").map(|home| home.join(file))
}

fn usual_file() -> Option<PathBuf> {
    path("XDG_CONFIG_HOME")
        .or_else(|| home(".config"))
        .map(|folder| folder.join("sops/age/keys.txt"))
}

/// Where a new age key belongs. None if there is one; an SSH key that merely lies around does not
/// count.
pub fn place_for_first_key() -> Result<Option<PathBuf>, Problem> {
    let named = path("SOPS_AGE_KEY_FILE");
    if let Some(file) = named
        .as_ref()
        .filter(|file| !file.exists() && !file.to_string_lossy().contains("AGE-SECRET-KEY-"))
    {
        return Ok(Some(file.clone()));
    }
    let has_own = find_keys()?
        .recipients()
        .iter()
        .any(|recipient| recipient.starts_with("age1"));
    if has_own || named.or(path("SOPS_AGE_SSH_PRIVATE_KEY_FILE")).is_some() {
        return Ok(None);
    }
    usual_file()
        .map(Some)
        .ok_or_else(|| Problem::new("there is no home directory").hint("set SOPS_AGE_KEY_FILE"))
}

/// Never over a file that exists.
pub fn store_key(file: &Path, key: &SecretString) -> Result<(), Problem> {
    let store = || {
        file.parent().map_or(Ok(()), |folder| {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)
        })?;
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(file)?;
        file.write_all(key.expose_secret().as_bytes())
            .and_then(|()| file.sync_all())
    };
    store().map_err(|error| cannot("written", file, error))
}

pub fn keys_from(file: &Path) -> Result<Keys, Problem> {
    if file.to_string_lossy().contains("AGE-SECRET-KEY-") {
        let problem = Problem::new("an age key was given where the path of a key file is needed");
        return Err(problem.hint("put the key itself in SOPS_AGE_KEY"));
    }
    let keys = Keys::parse(&read_text(file)?).map_err(|problem| problem.in_file(file.display()))?;
    if keys.is_empty() {
        Err(Problem::new("holds no key").in_file(file.display()))
    } else {
        Ok(keys)
    }
}
