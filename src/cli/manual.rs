//! `kedge completions` and `kedge man`

use std::path::Path;
use std::process::ExitCode;

use super::{Outcome, command, output};
use kedge_base::problem::Problem;

pub fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "kedge", &mut script);
    output::print(script);
    Ok(ExitCode::SUCCESS)
}

pub fn man_pages(folder: &Path) -> Outcome {
    let written =
        std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(command(), folder));
    written.map_err(|error| {
        Problem::new(format!("cannot be written: {error}")).in_file(folder.display())
    })?;
    Ok(ExitCode::SUCCESS)
}
