//! Writing and showing the new files of `init` and `adopt`.

use std::process::ExitCode;

use serde_json::json;

use super::{Global, Outcome, output};
use crate::onboard::{Finished, Scaffold};
use crate::source::{self, Checkout, SecretFile};
use kedge_base::problem::{Problem, Problems};
use kedge_model::Tree;
use kedge_sops::Keys;
use kedge_spec::renovate::{self, Versions};
use kedge_sys::clock::Clock;

/// Seals and checks the files, and adds Renovate's config where there is none.
pub fn finish(
    scaffold: Scaffold,
    tree: &Tree,
    keys: &Keys,
    global: &Global,
) -> Result<Finished, Problems> {
    let rule = |path: &str| SecretFile::new(&global.directory, path.as_ref())?.rule();
    let mut finished = scaffold.finish(tree, keys, rule, Clock::System.now())?;
    let checkout = Checkout::around(&global.directory)?;
    finished
        .notes
        .extend(checkout.ignored(&finished.desired.files));
    let versions = Versions {
        pins: &finished.desired.pins,
        folder: &checkout.folder,
    };
    if checkout.renovate_config()?.is_none() && checkout.folder.is_empty() {
        finished.files.insert(
            renovate::FILES[0].into(),
            renovate::text(&renovate::updated(None, versions)),
        );
    } else if !versions.pins.is_empty() {
        finished.notes.push(
            Problem::new("Renovate may not see the new versions").hint("run `kedge renovate`"),
        );
    }
    Ok(finished)
}

pub fn write(finished: Finished, next: &str, global: &Global) -> Outcome {
    let Finished { files, notes, .. } = finished;
    let mut new = files.clone();
    // Values that nothing names yet do no harm if the rest then fails.
    if let Some((path, text)) = finished.amended.and_then(|path| new.remove_entry(&path)) {
        source::replace_file(&global.directory.join(path), &text)?;
    }
    source::create_files(&global.directory, &new)?;
    if global.json {
        output::json(&json!({"files": Vec::from_iter(files.keys()), "notes": notes}));
    } else {
        for path in files.keys() {
            output::print(format!("Wrote {path}\n"));
        }
        for note in notes.iter() {
            output::note(note);
        }
        output::print(format!("\nNext, {next}.\n"));
    }
    Ok(ExitCode::SUCCESS)
}
