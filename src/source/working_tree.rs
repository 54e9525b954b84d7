//! A directory as it is on disk, committed or not.

use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::path::Path;

use super::cannot;
use super::files::{Files, MAX_FILE_BYTES};
use kedge_base::problem::Problem;
use kedge_model::Tree;

/// Every file under `root` but those in `.git`: at most 50,000, of 16 MiB each and 256 MiB in all.
pub fn working_tree(root: &Path) -> Result<Tree, Problem> {
    let list = |folder: &Path| fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>();
    let mut files = Files::default();
    let mut folders = vec![(
        String::new(),
        list(root).map_err(|error| cannot("read", root, error))?,
    )];
    while let Some((folder, entries)) = folders.pop() {
        for entry in entries.iter().filter(|entry| entry.file_name() != ".git") {
            let path = files.enter(&folder, &entry.file_name().to_string_lossy())?;
            let outcome = match entry.metadata() {
                Ok(kind) if kind.is_dir() => {
                    list(&entry.path()).map(|entries| folders.push((path.clone(), entries)))
                }
                Ok(kind) if kind.is_symlink() => fs::read_link(entry.path())
                    .map(|target| files.link(&path, &target.to_string_lossy())),
                Ok(kind) if !kind.is_file() => Err(io::Error::other("it is not a regular file")),
                Ok(kind) if files.admits(&path, kind.len())? => {
                    read(entry).map(|content| files.file(&path, content))
                }
                other => other.map(drop),
            };
            if let Err(error) = outcome {
                files.refuse(&path, format!("cannot be read: {error}"));
            }
        }
    }
    files.finish()
}

fn read(entry: &DirEntry) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    File::open(entry.path())?
        .take(MAX_FILE_BYTES)
        .read_to_end(&mut content)?;
    Ok(content)
}
