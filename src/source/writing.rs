//! Writing plain files into a working tree.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use super::cannot;
use kedge_base::problem::Problem;

fn make_folder_of(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// All or none, and never over a file that exists.
pub fn create_files(root: &Path, files: &BTreeMap<String, String>) -> Result<(), Problem> {
    let mut created = Vec::new();
    let outcome = files.iter().try_for_each(|(name, text)| {
        let path = root.join(name);
        let file = make_folder_of(&path).and_then(|()| File::create_new(&path));
        if file.is_ok() {
            created.push(path);
        }
        let written = file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()));
        written.map_err(|error| cannot("written", name.as_ref(), error))
    });
    outcome.inspect_err(|_| {
        for path in created.iter() {
            let _ = fs::remove_file(path);
        }
    })
}

/// In one step, so that a failure leaves the old one.
pub fn replace_file(path: &Path, text: &str) -> Result<(), Problem> {
    let (path, scratch) = (path.canonicalize().unwrap_or(path.to_owned()), path.with_extension("kedge-new"));
    make_folder_of(&scratch)
        .and_then(|()| fs::write(&scratch, text))
        .and_then(|()| fs::rename(&scratch, &path))
        .map_err(|error| cannot("written", &path, error))
}
