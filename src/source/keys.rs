//! Finds the keys that decrypt the site.

use std::env;
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use super::read_text;
use crate::problem::Problem;
use crate::sops::Keys;

/// Every key in the places where sops looks, and in the systemd credential `age-key`.
///
/// A file that was named must be usable. One that merely lies in a usual place may be meant for something else.
pub fn find_keys() -> Result<Keys, Problem> {
    let path = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let credential = path("CREDENTIALS_DIRECTORY").map(|folder| folder.join("age-key")).filter(|file| file.exists());
    let mut keys = Keys::default();
    for file in [path("SOPS_AGE_KEY_FILE"), credential, path("SOPS_AGE_SSH_PRIVATE_KEY_FILE")].iter().flatten() {
        keys.extend(keys_from(file)?);
    }
    if let Ok(text) = env::var("SOPS_AGE_KEY").map(Zeroizing::new) {
        keys.extend(Keys::parse(&text).map_err(|problem| problem.in_file("SOPS_AGE_KEY"))?);
    }
    let home = |file: &str| path("HOME").map(|home| home.join(file));
    let usual = path("XDG_CONFIG_HOME").or_else(|| home(".config")).map(|folder| folder.join("sops/age/keys.txt"));
    match usual.filter(|file| file.exists()).map(|file| keys_from(&file)) {
        Some(Ok(found)) => keys.extend(found),
        Some(Err(problem)) if keys.is_empty() => return Err(problem),
        _ => {}
    }
    for file in [home(".ssh/id_ed25519"), home(".ssh/id_rsa")].iter().flatten() {
        keys.extend(keys_from(file).unwrap_or_default());
    }
    Ok(keys)
}

pub fn keys_from(file: &Path) -> Result<Keys, Problem> {
    if file.to_string_lossy().contains("AGE-SECRET-KEY-") {
        let problem = Problem::new("an age key was given where the path of a key file is needed");
        return Err(problem.hint("put the key itself in SOPS_AGE_KEY"));
    }
    let keys = Keys::parse(&read_text(file)?).map_err(|problem| problem.in_file(file.display()))?;
    if keys.is_empty() { Err(Problem::new("holds no key").in_file(file.display())) } else { Ok(keys) }
}
