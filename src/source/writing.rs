//! Writing plain files into a working tree.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::cannot;
use kedge_base::problem::Problem;

fn make_folder_of(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// All or none, and never over a file that exists.
pub fn create_files(root: &Path, files: &BTreeMap<String, String>) -> Result<(), Problem> {
    let mut created = Vec::new();
    for (name, text) in files {
        if let Err(error) = create_file(root.join(name), text, &mut created) {
            for path in created {
                let _ = fs::remove_file(path);
            }
            return Err(cannot("written", name.as_ref(), error));
        }
    }
    Ok(())
}

/// Adds the file to `created` as soon as it exists, even if writing it then fails.
fn create_file(path: PathBuf, text: &str, created: &mut Vec<PathBuf>) -> std::io::Result<()> {
    make_folder_of(&path)?;
    let mut file = File::create_new(&path)?;
    created.push(path);
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

/// In one step, so that a failure leaves the old one.
pub fn replace_file(path: &Path, text: &str) -> Result<(), Problem> {
    let scratch = path.with_extension("kedge-new");
    let path = path.canonicalize().unwrap_or(path.to_owned());
    make_folder_of(&scratch)
        .and_then(|()| fs::write(&scratch, text))
        .and_then(|()| File::open(&scratch)?.sync_all())
        .and_then(|()| fs::rename(&scratch, &path))
        .map_err(|error| cannot("written", &path, error))
}
